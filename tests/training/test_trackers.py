import struct
import sys
import threading
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
from tensorboardX.proto.event_pb2 import Event

import jaxfourier
from jaxfourier.training.loop import trackers
from tests.support import read_log, write_study


@pytest.fixture
def sweep(tmp_path, tiny_gpt2):
    study = write_study(tmp_path / "study.toml", tiny_gpt2, seeds=[0, 1])
    return lambda *names: jaxfourier.sweep(study, tmp_path / "out", report=False, trackers=names)


def stand_in_for_wandb(monkeypatch, init):
    environment = SimpleNamespace(get_project=lambda: None)
    module = SimpleNamespace(init=init, Settings=dict, env=environment)
    module.__spec__ = ModuleSpec("wandb", None)
    monkeypatch.setitem(sys.modules, "wandb", module)


def scalars(folder):
    [path] = folder.iterdir()
    content = path.read_bytes()
    while content:
        [size] = struct.unpack_from("<Q", content)
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        yield from (((event.step, at.tag), at.simple_value) for at in event.summary.value)


def test_both_trackers_get_each_runs_metrics(sweep, tmp_path, monkeypatch):
    logged, ended = {}, []

    def init(name, config, **_):
        assert config["train.lr"] == 0.01

        def log(values, step):
            logged.setdefault(name, {}).update({(step, at): values[at] for at in values})

        return SimpleNamespace(log=log, finish=lambda exit_code: ended.append(exit_code))

    stand_in_for_wandb(monkeypatch, init)
    runs = sweep("tensorboard", "wandb")["runs"]
    assert ended == [0, 0]
    for seed in (0, 1):
        run = tmp_path / "out" / (name := f"main/seed-{seed}")
        expected = {(line["step"], "val_loss"): line["val_loss"] for line in read_log(run)}
        expected[10, "test_loss"] = runs[seed]["test_loss"]
        assert logged[name].items() >= expected.items()
        assert dict(scalars(run / "tensorboard")) == pytest.approx(logged[name])


@pytest.mark.parametrize("fault", ["fails", "exits", "hangs"])
def test_a_broken_tracker_never_stops_training(sweep, monkeypatch, caplog, fault):
    released = threading.Event()

    def init(**_):
        if fault == "hangs":
            released.wait()
        raise SystemExit("bye") if fault == "exits" else ConnectionError("no network")

    stand_in_for_wandb(monkeypatch, init)
    monkeypatch.setattr(trackers, "CLOSING_SECONDS", 0.5)
    assert [run["status"] for run in sweep("wandb")["runs"]] == ["finished"] * 2
    assert ("does not answer" if fault == "hangs" else "Training goes on") in caplog.text
    released.set()


def test_an_unknown_or_missing_tracker_is_refused_at_the_start(sweep, tmp_path, monkeypatch):
    with pytest.raises(jaxfourier.InputError, match="tensorboard, wandb"):
        sweep("mlflow")
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(jaxfourier.InputError, match="pip install wandb"):
        sweep("wandb")
    assert not (tmp_path / "out").exists()
