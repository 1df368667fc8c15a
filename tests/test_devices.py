import os
import re
import stat
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from jaxfourier import distributed
from jaxfourier.devices import (
    compile_collectives,
    enable_compilation_cache,
    shard_map,
    switch_compilation_cache,
)
from tests.processes import Command, free_port
from tests.support import write_study

OPTION = "jax_compilation_cache_dir"
SIZE_OPTION = "jax_compilation_cache_max_size"


@pytest.fixture
def unset(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    chosen = jax.config.values[OPTION]
    jax.config.update(OPTION, None)
    yield tmp_path / "jaxfourier"
    jax.config.update(OPTION, chosen)
    jax.config.update(SIZE_OPTION, -1)


def test_the_cache_has_a_size_and_entries_from_without_one_go(unset):
    unset.mkdir(mode=0o700)
    (unset / "jit_train-0123-cache").touch()
    enable_compilation_cache()
    assert jax.config.values[SIZE_OPTION] == 2 * 2**30
    assert not list(unset.glob("*-cache"))


def test_a_cache_that_others_can_write_is_not_used(unset):
    unset.mkdir()
    unset.chmod(0o777)
    enable_compilation_cache()
    assert jax.config.values[OPTION] is None


def test_the_users_own_choice_stands(unset):
    jax.config.update(OPTION, "mine")
    enable_compilation_cache()
    assert jax.config.values[OPTION] == "mine"
    assert not unset.exists()


def sweep_twice(tmp_path, study, *flags, devices=1):
    """Return the logs of two sweeps with the default cache, which have JAX's events."""
    before = f"""
import jax
jax.config.update("{OPTION}", None)
jax.config.update("jax_log_compiles", {devices > 1})
jax.monitoring.register_event_listener(lambda event, **_: print(event, flush=True))
"""
    options = {"environment": {"XDG_CACHE_HOME": str(tmp_path)}, "before": before}
    arguments = "sweep", study, "--no-report", *flags
    return [
        Command(tmp_path, *arguments, "--out", out, devices=devices, **options).expect(0).stderr
        for out in "ab"
    ]


def test_a_second_process_compiles_nothing(tiny_gpt2, tmp_path):
    first, second = sweep_twice(tmp_path, write_study(tmp_path / "study.toml", tiny_gpt2))
    assert second.count("cache_hits") >= first.count("cache_misses") >= 2
    assert "cache_misses" not in second
    assert stat.S_IMODE(os.stat(tmp_path / "jaxfourier").st_mode) == 0o700


def test_cpu_devices_that_share_a_run_never_load_it_from_the_cache(tiny_gpt2, tmp_path):
    study = write_study(tmp_path / "study.toml", tiny_gpt2, seeds=[0])
    _, second = sweep_twice(tmp_path, study, "--set", "layout.data=2", devices=2)
    assert "XLA compilation of jit(train)" in second
    assert not re.search("cache hit for 'jit_(train|evaluate)'", second)


def test_the_cache_is_in_use_again_after_a_program_with_collectives():
    cache = Path(jax.config.values[OPTION])

    def with_collectives(values):
        return values + 1

    def without_collectives(values):
        return values + 2

    compile_collectives(jax.jit(with_collectives), 1.0)
    jax.jit(without_collectives)(1.0)
    assert not list(cache.glob("jit_with_collectives-*"))
    assert list(cache.glob("jit_without_collectives-*"))


@pytest.mark.parametrize(
    ("processes", "backend", "is_kept"), [(2, "cpu", False), (1, "cpu", True), (2, "tpu", True)]
)
def test_a_chosen_cache_goes_only_where_it_hangs(monkeypatch, processes, backend, is_kept):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(jax, "process_count", lambda: processes)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    try:
        distributed.join(None, None, None, "")
        assert jax.config.values["jax_enable_compilation_cache"] == is_kept
    finally:
        switch_compilation_cache(on=True)


def test_cpu_processes_run_a_program_a_second_time_with_a_cache(tmp_path):
    """Without the work-round, JAX 0.12 hangs here. The cache is in use before it is turned off."""
    script = """
import jax, numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxfourier import devices
from jaxfourier.distributed import joining

devices.enable_compilation_cache()
jax.distributed.initialize(
    "127.0.0.1:{port}", 2, {index},
    coordinator_bind_address="127.0.0.1:{port}", cluster_detection_method="deactivate",
)
jax.numpy.ones(1) + 1
joining.join(None, None, None, "")

mesh, split = Mesh(jax.devices(), "all"), PartitionSpec("all")
arrays = devices.placed([np.ones((4, size)) for size in range(1, 12)], mesh, split)
sums = lambda parts: [jax.lax.psum(jax.lax.all_gather(at, "all").sum(), "all") for at in parts]
program = jax.shard_map(sums, mesh=mesh, in_specs=split, out_specs=PartitionSpec())
assert [float(total) for total in jax.jit(program)(arrays)] == [16 * size for size in range(1, 12)]
jax.distributed.shutdown()
raise SystemExit
"""
    for _ in range(2):
        port = free_port()
        scripts = [script.format(port=port, index=index) for index in range(2)]
        for process in [Command(tmp_path, devices=2, before=each) for each in scripts]:
            assert process.wait(seconds=90) == 0, process.stderr


def test_an_empty_input_never_reaches_the_compiler():
    def total(empty, values):
        return values + jax.numpy.concatenate([empty, values], axis=1).sum()

    split, arrays = PartitionSpec("all"), (np.ones((2, 0)), np.array([[1.0], [2.0]]))
    program = jax.jit(shard_map(total, Mesh(jax.devices(), "all"), split, split))
    assert "tensor<2x0x" not in program.lower(*arrays).as_text()
    assert program(*arrays).tolist() == [[2.0], [4.0]]
