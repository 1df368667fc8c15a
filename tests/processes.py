"""The command in real, separate processes. They fork from one that has made the slow imports."""

import atexit
import gc
import multiprocessing
import os
import socket
import sys
import time

import psutil

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("jaxfourier.api.sweeping", "jaxfourier.cli", "orbax.checkpoint", "tensorboardX"),
        *("gcsfs", "sklearn.cluster", "sklearn.linear_model", "sklearn.manifold"),
        "transformers.models.auto.tokenization_auto",
        "transformers.models.gpt2.configuration_gpt2",
    ]
)


class Command:
    """`before` is Python that the process runs first."""

    def __init__(self, folder, *arguments, devices=1, environment=None, before=""):
        folder.mkdir(exist_ok=True)
        self._log = folder / f"log-{time.monotonic_ns()}"
        for suffix in (".out", ".err"):
            self._log.with_suffix(suffix).touch()
        environment = {**os.environ, **(environment or {})}
        details = self._log, list(map(str, arguments)), devices, environment, before
        self._process = _CONTEXT.Process(target=_run, args=details, daemon=True)
        self._process.start()

    def signal(self, number):
        os.kill(self._process.pid, number)

    def is_stopped(self):
        return psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED

    def await_true(self, condition, seconds=180):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self._process.is_alive() or condition(), self.stderr
            assert time.monotonic() < deadline, self.stderr
            time.sleep(0.002)

    def wait(self, seconds=240):
        self._process.join(seconds)
        if self._process.is_alive():
            self._process.kill()
            raise AssertionError(f"Still running after {seconds} s:\n{self.stderr}")
        return self._process.exitcode

    def expect(self, status):
        assert self.wait() == status, self.stderr
        return self

    @property
    def stdout(self):
        return self._log.with_suffix(".out").read_text()

    @property
    def stderr(self):
        return self._log.with_suffix(".err").read_text()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _run(log, arguments, devices, environment, before):
    for descriptor, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(log.with_suffix(suffix), os.O_WRONLY), descriptor)
    gc.freeze()  # Or collections would walk, and so copy, all that was inherited.
    gc.set_threshold(200_000, 20, 100)
    os.chdir(log.parent)
    os.environ.clear()
    os.environ.update(environment)

    import jax

    from jaxfourier import cli

    jax.config.update("jax_num_cpu_devices", devices)
    sys.argv = ["jaxfourier", *arguments]
    exec(before, {})
    try:
        cli.main()
    finally:
        atexit._run_exitfuncs()  # A forked process would skip them.
        jax.distributed.shutdown()  # One of them, unless Python has dropped those it inherited.
