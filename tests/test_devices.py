import os
import stat

import jax
import pytest

from jaxfourier.devices import keep_compilations
from tests.processes import Command
from tests.support import write_study

OPTION = "jax_compilation_cache_dir"


@pytest.fixture
def unset(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    chosen = jax.config.values[OPTION]
    jax.config.update(OPTION, None)
    yield tmp_path / "jaxfourier"
    jax.config.update(OPTION, chosen)


def test_a_cache_that_others_can_write_is_not_used(unset):
    unset.mkdir()
    unset.chmod(0o777)
    keep_compilations()
    assert jax.config.values[OPTION] is None


def test_the_users_own_choice_stands(unset):
    jax.config.update(OPTION, "mine")
    keep_compilations()
    assert jax.config.values[OPTION] == "mine"
    assert not unset.exists()


def test_a_second_process_compiles_nothing(tiny_gpt2, tmp_path):
    study = write_study(tmp_path / "study.toml", tiny_gpt2)
    before = f"""
import jax
jax.config.update("{OPTION}", None)
jax.monitoring.register_event_listener(lambda event, **_: print(event, flush=True))
"""
    options = {"environment": {"XDG_CACHE_HOME": str(tmp_path)}, "before": before}
    first, second = (
        Command(tmp_path, "sweep", study, "--out", out, "--no-report", **options).expect(0).stderr
        for out in "ab"
    )
    assert second.count("cache_hits") >= first.count("cache_misses") >= 2
    assert "cache_misses" not in second
    assert stat.S_IMODE(os.stat(tmp_path / "jaxfourier").st_mode) == 0o700
