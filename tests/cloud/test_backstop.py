import json
import re
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from jaxfourier import InputError, LaunchError
from jaxfourier.cloud import backstop, gcloud, workers
from jaxfourier.cloud.job import plan_job
from jaxfourier.config.study_file import read_study
from tests.cloud.stand_in_gcloud import TOKEN

REAL_CURL = shutil.which("curl")


def await_true(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def tpu(cloud, monkeypatch):
    """Its backstop sleeps until `tick`, so that no test depends on the machine's speed."""
    monkeypatch.setattr(backstop, "BOOT_SECONDS", 0)
    real = (cloud.root / "bin" / "sleep").resolve()
    (cloud.root / "bin" / "sleep").unlink()
    cloud.program(
        "sleep",
        f"""[[ $1 == {backstop.IDLE_SECONDS:g} ]] || exec {real} "$@"
        touch "$STAND_IN_ROOT/asleep"
        while [[ -e $STAND_IN_ROOT/asleep ]]; do {real} 0.01; done""",
    )
    backstop.write_script(tpu := cloud.tpu(), cloud.root / "startup")
    return tpu


def tick(cloud):
    """Lets one of the backstop's periods pass, and tells whether the TPU has outlived it."""
    asleep = cloud.root / "asleep"
    await_true(asleep.exists)
    asleep.unlink()
    await_true(lambda: asleep.exists() or cloud.is_empty)
    return not cloud.is_empty


def test_a_tpu_that_no_launcher_ever_reaches_deletes_itself(cloud, tpu):
    cloud.set(workers=2, lives=[["WAITING_FOR_RESOURCES", "ACTIVE"]], delete=["fail"])
    gcloud.call(tpu.create(cloud.root / "startup"))
    (cloud.root / "startup").unlink()
    gcloud.call(tpu.describe())  # The stand-in's queue moves on.
    assert [tick(cloud), tick(cloud)] == [True, False]
    assert cloud.steps == ["create", "describe", "delete", "delete"]

    files = [cloud.root / "curl.log", *(cloud.root / "workers" / "backstop").glob("*.log")]
    assert {file.name for file in files} == {"curl.log", "probe.log", "backstop.log"}
    assert [file.name for file in files if TOKEN in file.read_text()] == []


class Google(BaseHTTPRequestHandler):
    """A metadata server and a TPU API that know the queued resource `mine`."""

    def do_GET(self):
        self.answer(200 if self.headers["Metadata-Flavor"] else 403, {"access_token": TOKEN})

    def do_DELETE(self):
        self.server.deletions.append((self.path, self.headers["Authorization"]))
        if "/mine?" in self.path:
            self.answer(200, {"done": False})
        else:
            self.answer(404, {"error": {"status": "NOT_FOUND"}})

    def answer(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@pytest.mark.skipif(not REAL_CURL, reason="curl is not installed.")
def test_a_real_curl_sends_the_deletion_with_the_token(cloud, tpu, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Google) as server:
        server.deletions, address = [], f"127.0.0.1:{server.server_port}"
        for name in ("TPU_API", "METADATA_API"):
            monkeypatch.setattr(backstop, name, f"http://{address}")
        backstop.write_script(tpu, script := cloud.root / "startup")
        assert set(re.findall(r"://([^/]+)", script.read_text())) == {address}
        cloud.program("curl", f'exec {REAL_CURL} "$@"')
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            gcloud.call(tpu.create(script))
            await_true((cloud.root / "workers" / "backstop" / "may-delete").exists)
            await_true((cloud.root / "asleep").exists)
            (cloud.root / "asleep").unlink()
            await_true(lambda: len(server.deletions) == 2)
        finally:
            server.shutdown()
    path = "/projects/lab/locations/us-central2-b/queuedResources/mine?force=true"
    assert server.deletions[1] == (path, f"Bearer {TOKEN}")


def test_a_tpu_lives_while_it_has_a_launcher_or_a_sweep(cloud, tpu):
    cloud.set("after release")
    job = plan_job(read_study("smoke"), "gs://bucket/runs", [], True, [])
    job.write_archive(archive := cloud.root / "archive")
    gcloud.call(tpu.create(cloud.root / "startup"))
    await_true((cloud.root / "asleep").exists)
    for command in (*workers.copy_commands(tpu, archive), workers.backstop_command(tpu, True)):
        gcloud.call(command)
    assert tick(cloud)
    for command in (workers.install_command(tpu), workers.start_command(tpu, job, 1)):
        gcloud.call(command)
    await_true((cloud.root / "starts.0").exists)
    assert [tick(cloud), tick(cloud)] == [True, True]

    (cloud.root / "release").touch()
    await_true(lambda: " running " not in gcloud.call(workers.status_command(tpu, 1)))
    assert [tick(cloud), tick(cloud)] == [True, False]


def test_a_service_account_without_the_role_is_refused_before_the_request(cloud):
    cloud.set(roles=["roles/storage.admin"], may_delete=False)
    with pytest.raises(InputError, match=r"--member=serviceAccount:1-compute.*roles/tpu\.admin"):
        cloud.launch()
    assert "create" not in cloud.steps
    cloud.launch(skip_backstop_check=True)
    assert (cloud.starts(), cloud.is_empty) == (1, True)


def test_where_roles_cannot_be_read_the_tpu_must_show_its_right(cloud, said):
    cloud.set(roles=None, may_delete=False)
    with pytest.raises(LaunchError, match=r"(?s)tpu\.nodes\.delete.*--skip-backstop-check"):
        cloud.launch()
    assert said[0].startswith("Cannot tell yet whether the TPU may delete itself.")
    assert ("install" in cloud.steps, cloud.is_empty) == (False, True)


def test_a_vm_that_gets_no_token_is_found_out(cloud):
    cloud.set(has_token=False)
    with pytest.raises(LaunchError, match="gave no access token"):
        cloud.launch()
    assert cloud.is_empty


def test_an_image_that_runs_no_startup_script_is_found_out(cloud, monkeypatch):
    monkeypatch.setattr(workers, "STARTUP_SECONDS", 0)
    cloud.set(runs_startup=False)
    with pytest.raises(LaunchError, match="startup script is not running"):
        cloud.launch()
    assert cloud.is_empty
