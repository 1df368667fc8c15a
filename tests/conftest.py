import gc
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import filelock
import fsspec.config
import jax
import pytest
from hypothesis import settings

import jaxfourier
from jaxfourier.report.html import page
from tests.answers.stand_in_endpoint import StandInEndpoint
from tests.circuits import TINY_GROKKING
from tests.storage_emulator import client_environment
from tests.support import save_tiny_gpt2, write_study

# The same on every machine, and no divisor of five seeds.
jax.config.update("jax_num_cpu_devices", 2)
# Most of the suite's time is LLVM optimising tiny programs. The wheel's trial runs optimised.
jax.config.update("jax_disable_most_optimizations", True)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
# Under pytest's deep stacks, a traceback for each operation is a large part of lowering.
jax.config.update("jax_traceback_in_locations_limit", 0)
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
# Each full collection walks all of PyTorch, transformers and JAX.
gc.set_threshold(200_000, 20, 100)
if jax.__version_info__[:2] == (0, 10):  # XLA aborts on a flag that it does not know.
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1 "
        "--xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE",
    )
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


# Workers take the files in order. A slow one that starts late leaves a core idle at the end.
SLOW_FILES = (
    "processes examples cloud_storage commands long_answers loop precision plan sharding "
    "optimizers tutorial how_to"
)


def pytest_collection_modifyitems(items):
    ranks = {f"test_{name}": rank for rank, name in enumerate(SLOW_FILES.split())}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


def pytest_collection_finish():
    gc.freeze()


def pytest_sessionfinish():
    gc.collect()
    gc.freeze()  # pytest collects five more times, and Python again as it exits.


class Forbidden(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(403)

    do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="session", autouse=True)
def no_real_cloud():
    """A stray gs:// path meets a server of ours that refuses it.

    At a closed port, the client would retry for a minute.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Forbidden) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        os.environ.update(client_environment(f"http://127.0.0.1:{server.server_port}"))
        fsspec.config.set_conf_env(fsspec.config.conf)
        yield
        server.shutdown()


@pytest.fixture(scope="session", autouse=True)
def own_compilation_cache(tmp_path_factory):
    """Not the user's. Tests and their child processes compile many programs alike."""
    folder = str(shared_root(tmp_path_factory) / "compiled")
    # No limit on its size: with one, JAX reads the whole folder again for every new entry.
    settings = {
        "jax_compilation_cache_dir": folder,
        "jax_persistent_cache_min_compile_time_secs": 0.0,
    }
    for name, value in settings.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Each flush takes milliseconds, and no test cuts the power. Child processes really flush."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.fixture(autouse=True)
def figures_unrendered(request, monkeypatch):
    """Rendering is most of a report's time. Figures are still built, and fixtures render theirs."""
    if not request.node.get_closest_marker("renders"):
        monkeypatch.setattr(page, "_saved", lambda *_: "")


def shared_root(tmp_path_factory):
    root = tmp_path_factory.getbasetemp()
    return root.parent if "PYTEST_XDIST_WORKER" in os.environ else root


def built_once(tmp_path_factory, name, build):
    """A folder that the first of pytest-xdist's workers builds for all."""
    root = shared_root(tmp_path_factory)
    folder, done = root / name, root / f"{name}.done"
    with filelock.FileLock(root / f"{name}.lock"):
        if not done.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            done.touch()
    return folder


@pytest.fixture(scope="session")
def tiny_gpt2(tmp_path_factory):
    return built_once(tmp_path_factory, "tiny-gpt2", save_tiny_gpt2)


@pytest.fixture(scope="session")
def finished(tmp_path_factory, tiny_gpt2):
    """A finished study with its report, as (study file, run folder). Copy it to change it."""

    def build(root):
        study = write_study(
            root / "study.toml",
            tiny_gpt2,
            description="<script>alert(1)</script> costs $5 & $6",
            seeds=[0, 1],
            arms={"tuned": {}, "scratch": {"model": {"weights": "random"}}},
        )
        jaxfourier.sweep(study, root / "out")

    # A copy, since a sweep locks its folder even when nothing is left to do.
    root = tmp_path_factory.mktemp("finished")
    shutil.copytree(built_once(tmp_path_factory, "study", build), root, dirs_exist_ok=True)
    return root / "study.toml", root / "out"


@pytest.fixture(scope="session")
def smoke(tmp_path_factory):
    """A run folder with one run that has learned to add, and no report."""
    one = {"overrides": {"seeds": [0]}, "arms": "scratch", "report": False}
    return built_once(tmp_path_factory, "smoke", lambda out: jaxfourier.sweep("smoke", out, **one))


@pytest.fixture(scope="session")
def grokked(tmp_path_factory):
    """A run folder with its report: two seeds that grok, and one that only memorises."""
    memorises = {
        "seeds": [0],
        "task": {"split": {"train": 0.3}},
        "train": {"epochs": 200, "weight_decay": 0.0},
    }
    changes = TINY_GROKKING | {"seeds": [0, 1], "arms": {"groks": {}, "memorises": memorises}}
    return built_once(
        tmp_path_factory,
        "grokked",
        lambda out: jaxfourier.sweep("grokking", out, overrides=changes),
    )


@pytest.fixture
def server(monkeypatch):
    """An endpoint on loopback for `ask`, which gets no key of the user's."""
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with StandInEndpoint() as server:
        yield server


BROWSERS = ("chromium", "chromium-browser", "google-chrome")
# Playwright adds the flags that keep Chromium off the network, and --no-sandbox.
BROWSER_FLAGS = ["--disable-gpu", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        pytest.skip(f"It needs one of {', '.join(BROWSERS)} on PATH.")
    with sync_playwright() as playwright:
        own_allocator = os.environ | {"LD_PRELOAD": ""}
        yield playwright.chromium.launch(
            executable_path=path, args=BROWSER_FLAGS, env=own_allocator
        )


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield
