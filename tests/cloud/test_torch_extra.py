import json
from http.server import BaseHTTPRequestHandler

import huggingface_hub.constants
import pytest

from jaxfourier import InputError
from jaxfourier.api import launching
from jaxfourier.cloud.job import plan_job, with_torch_if_needed
from jaxfourier.config.study import parse_study
from tests.support import serving_as_hub, study_table, write_study

MODEL, TORCH = "someone/model", "torch>=2.6"
BIN = {"pytorch_model.bin": "weights"}


class Hub(BaseHTTPRequestHandler):
    """Serves the `files` of MODEL. A key is a file's name at main, or REVISION/NAME."""

    def do_GET(self):
        name = self.path.removeprefix(f"/{MODEL}/resolve/").removeprefix("main/")
        content = self.server.files.get(name)
        body = b"" if content is None else json.dumps(content).encode()
        self.send_response(404 if content is None else 200)
        if content is not None:
            self.send_header("ETag", f'"{len(body)}"')
            self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET" and content is not None:
            self.server.downloads.append(name)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(cloud, tmp_path, monkeypatch):
    with serving_as_hub(Hub, tmp_path, monkeypatch) as hub:
        hub.files, hub.downloads = {"config.json": {}}, []
        yield hub


def installs_torch(chosen=(), **changes):
    study = parse_study(study_table(MODEL, **changes))
    job = plan_job(study, "gs://bucket/runs", chosen, True, [])
    return TORCH in with_torch_if_needed(job, chosen).requirements


def index_of(shard):
    return {"weight_map": {"wte.weight": shard}}


@pytest.mark.parametrize(
    ("files", "is_needed"),
    [
        (BIN, True),
        ({"model.safetensors": "weights"} | BIN, False),
        ({"model.safetensors.index.json": index_of("1.safetensors")} | BIN, False),
        ({"pytorch_model.bin.index.json": index_of("1.bin")}, True),
        ({"config.json": {"transformers_weights": "own.pth"}, "own.pth": "weights"}, True),
    ],
    ids=str,
)
def test_only_weights_in_pytorch_files_need_it(hub, caplog, files, is_needed):
    hub.files |= files
    assert installs_torch() == is_needed
    assert [name for name in hub.downloads if not name.endswith(".json")] == []
    assert "Cannot tell" not in caplog.text


def test_only_the_chosen_arms_that_read_the_weights_need_it(hub):
    hub.files |= BIN
    random = {"model": {"weights": "random"}}
    arms = {
        "scratch": random,
        "embedding": random | {"embedding": {"source": "pretrained"}},
        "child": {"model": {"base": "arms.scratch"}},
        "resumed": {"model": {"base": "gs://bucket/earlier"}},
    }
    assert [name for name in arms if installs_torch([name], arms=arms)] == ["embedding"]


def test_the_revision_decides(hub):
    hub.files |= BIN | {"new/config.json": {}, "new/model.safetensors": "weights"}
    assert not installs_torch(model={"revision": "new"})


def test_it_is_installed_with_a_warning_if_the_hub_cannot_be_asked(hub, monkeypatch, caplog):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert installs_torch()
    assert "Cannot tell whether the weights of someone/model need PyTorch" in caplog.text


def test_a_launch_decides_before_the_request(cloud, hub, tmp_path, monkeypatch):
    monkeypatch.setattr(launching, "_require_fit", lambda *_: None)
    study = write_study(tmp_path / "study.toml", MODEL)
    with pytest.raises(InputError, match="neither safetensors nor PyTorch weights"):
        cloud.launch(study)
    assert cloud.steps == []

    hub.files |= BIN
    launched = cloud.launch(study)
    installed = (cloud.root / "installed.0").read_text().splitlines()
    assert installed == launched["requirements"]
    assert installed.count(TORCH) == 1
    assert "--torch-backend=cpu" in cloud.arguments("uv.0")
