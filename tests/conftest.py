import os
import socket

import fsspec.config
import jax
import pytest
from hypothesis import settings

import jaxfourier
from tests.storage_emulator import client_environment
from tests.support import save_tiny_gpt2, write_study

# The same on every machine, and no divisor of five seeds.
jax.config.update("jax_num_cpu_devices", 2)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def no_real_cloud():
    """A stray gs:// path meets a loopback port of ours that takes no connection."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        os.environ.update(client_environment(f"http://127.0.0.1:{closed.getsockname()[1]}"))
        fsspec.config.set_conf_env(fsspec.config.conf)
        yield


@pytest.fixture(scope="session", autouse=True)
def own_compilation_cache(tmp_path_factory):
    """Not the user's. Tests and their child processes compile many programs alike."""
    folder = str(tmp_path_factory.mktemp("compiled"))
    settings = {
        "jax_compilation_cache_dir": folder,
        "jax_persistent_cache_min_compile_time_secs": 0.0,
    }
    for name, value in settings.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


@pytest.fixture(scope="session")
def tiny_gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-gpt2")
    save_tiny_gpt2(folder)
    return folder


@pytest.fixture(scope="session")
def finished(tmp_path_factory, tiny_gpt2):
    """A finished study with its report, as (study file, run folder). Copy it to change it."""
    root = tmp_path_factory.mktemp("finished")
    study = write_study(
        root / "study.toml",
        tiny_gpt2,
        description="<script>alert(1)</script> costs $5 & $6",
        seeds=[0, 1],
        arms={"tuned": {}, "scratch": {"model": {"weights": "random"}}},
    )
    jaxfourier.sweep(study, root / "out")
    return study, root / "out"


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield
