import shlex
import signal

import pytest

from jaxfourier import InputError, Interrupted, LaunchError
from jaxfourier.cloud import gcloud, supervisor, terminal, workers
from jaxfourier.cloud.resource import QueuedResource, ResourceLost
from jaxfourier.cloud.tpu import OWNER_LABEL

LOOKS = ("describe", "roles")
# As `hostname`, it holds the status call back, so that the next event finds the sweep training.
WAIT_FOR_TRAINING = """
    until [[ -e $STAND_IN_ROOT/training.$WORKER ]]; do sleep 0.01; done
    echo "t1v-n-0a1b2c3d-w-$WORKER" """


def test_it_waits_installs_on_every_worker_and_deletes(cloud, said):
    queue = ["WAITING_FOR_RESOURCES"] * 2 + ["PROVISIONING", "ACTIVE"]
    cloud.set('echo "done $WORKER"', workers=2, lives=[queue])
    launched = cloud.launch(spot=True, name="mine", project=None)

    assert (launched["restarts"], launched["project"], launched["commands"]) == (0, "lab", None)
    assert said.count("mine is WAITING_FOR_RESOURCES.") == 1
    assert said.count("done 0") == said.count("[worker 1] done 1") == 1
    for worker in (0, 1):
        installed = (cloud.root / f"installed.{worker}").read_text().splitlines()
        assert installed == launched["requirements"]
    [create] = [call["arguments"] for call in cloud.world["calls"] if call["step"] == "create"]
    assert {"--accelerator-type=v6e-8", "--node-id=mine", "--spot"} <= set(create)
    assert cloud.is_empty


@pytest.mark.parametrize(
    "loss", ["preempt", "vanish", "new disk", {"health": "UNHEALTHY_MAINTENANCE"}], ids=str
)
def test_a_lost_tpu_is_made_again_and_the_sweep_resumes(cloud, said, loss):
    cloud.set('echo "start $start"; ((start > 1)) || train', status=[None, loss])
    cloud.program("hostname", WAIT_FOR_TRAINING)
    assert cloud.launch()["restarts"] == 1
    assert [line for line in said if line.startswith("start ")] == ["start 1", "start 2"]
    assert cloud.steps.count("create") == cloud.steps.count("install") == 2
    assert cloud.is_empty


def test_a_flex_start_tpu_that_has_used_its_time_is_requested_again(cloud, said):
    # At the end of its time, it goes through the same states as a preempted one.
    cloud.set("((start > 1)) || train", lives=[["FAILED"]], status=[None, "preempt"])
    cloud.program("hostname", WAIT_FOR_TRAINING)
    assert cloud.launch(flex_start=True, max_run_hours=2)["restarts"] == 2
    causes = [line for line in said if " Restart " in line]
    assert ["once it has run for 2 h" in cause for cause in causes] == [False, True]
    requests = [call["arguments"] for call in cloud.world["calls"] if call["step"] == "create"]
    assert ["--max-run-duration=2h" in request for request in requests] == [True] * 3
    assert (cloud.starts(), cloud.is_empty) == (2, True)


def test_a_refused_request_names_the_alpha_command(cloud):
    cloud.set(create=["fail"])
    with pytest.raises(LaunchError, match="`gcloud alpha compute tpus queued-resources create`"):
        cloud.launch(reservation="ours")


@pytest.mark.parametrize("state", ["REPAIRING", "RESTARTING", "TERMINATED", "HIDDEN", "UNKNOWN"])
def test_a_node_can_be_lost_while_its_resource_is_active(cloud, state):
    tpu, nodes = cloud.tpu(), [{"state": each} for each in ("STARTING", "READY", state)]
    cloud.set(resource={"states": ["ACTIVE"], "labels": {OWNER_LABEL: tpu.owner}}, node=nodes)
    resource = QueuedResource(tpu)
    resource.wait_until_active()
    with pytest.raises(ResourceLost, match=f"node of mine is {state}"):
        resource.require_alive()


def test_a_failed_request_is_made_again_up_to_the_limit(cloud):
    cloud.set(lives=[["PROVISIONING", "FAILED"], ["SUSPENDED"], ["FAILED"]])
    with pytest.raises(LaunchError, match=r"FAILED \(no capacity\). --max-restarts 2 is used up"):
        cloud.launch(max_restarts=2)
    assert [step for step in cloud.steps if step not in LOOKS] == ["create", "delete"] * 3


@pytest.mark.parametrize("end", ["exit 75", "kill -KILL $$"])
def test_a_sweep_that_is_cut_short_restarts_on_the_same_tpu_once_its_peer_saved(cloud, said, end):
    sweep = f"((start > 1)) && exit; ((WORKER)) && train; after training.1; {end}"
    cloud.set(sweep, workers=2)
    assert cloud.launch()["restarts"] == 1
    assert said.count("[worker 1] saved 1") == 1
    assert (cloud.starts(0), cloud.starts(1), cloud.steps.count("create")) == (2, 2, 1)


@pytest.mark.parametrize(("status", "error"), [(1, LaunchError), (2, InputError)])
def test_a_failed_sweep_is_not_restarted_even_if_a_peer_hangs(
    cloud, said, monkeypatch, status, error
):
    monkeypatch.setattr(supervisor, "STRAGGLER_SECONDS", 0)
    monkeypatch.setattr(workers, "SAVE_SECONDS", 0.05)
    cloud.set(f"((WORKER)) && {{ echo why; exit {status}; }}; trap '' TERM; sleep 60", workers=2)
    with pytest.raises(error, match=f"status {status} on worker 1"):
        cloud.launch()
    assert "[worker 1] why" in said
    assert cloud.starts(1) == 1
    assert cloud.is_empty


def test_flaky_calls_start_one_sweep_and_neither_double_nor_lose_a_line(cloud, said, monkeypatch):
    # The sweep stops in the middle of a character until its log has been read.
    sweep = r"""printf 'line 1\nline \xc3'
        read='"step": "log"'
        until [[ $(<"$bucket/world.json") == *"$read"*"$read"*"$read"* ]]; do
            sleep 0.02
        done
        printf '\xa9\nline 3' """
    lost = ["lose the answer"]
    flaky = dict.fromkeys(("create", "install", "start", "status"), lost)
    cloud.set(sweep, describe=["fail"], scp=["fail"], log=["fail", *lost], **flaky)
    monkeypatch.setattr(gcloud, "RETRY_PAUSES", (0,) * 4)
    launched = cloud.launch()
    assert [line for line in said if line.startswith("line")] == ["line 1", "line é", "line 3"]
    assert (cloud.starts(), launched["restarts"], cloud.steps.count("create")) == (1, 0, 1)
    assert (cloud.root / "installed.0").read_text().splitlines() == launched["requirements"]


def test_a_failed_installation_shows_its_cause_and_deletes(cloud):
    cloud.program("uv", "echo 'No solution found' >&2; exit 1")
    with pytest.raises(LaunchError, match="No solution found"):
        cloud.launch()
    assert cloud.steps.count("install") == 3
    assert cloud.is_empty


def test_a_call_that_hangs_is_ended(cloud):
    cloud.set(describe=["hang"])
    with pytest.raises(LaunchError, match=r"gave no answer in 0\.2 seconds"):
        gcloud.call(cloud.tpu().describe(), 0.2)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_lets_the_sweep_save_and_a_second_does_not_stop_the_deletion(cloud, said, name):
    number = getattr(signal, name)
    before = signal.signal(number, signal.default_int_handler)  # It may have been ignored.
    cloud.set("train", status=[None, name], delete=[name])
    cloud.program("hostname", WAIT_FOR_TRAINING)
    try:
        with pytest.raises(Interrupted, match="no TPU is left"):
            cloud.launch()
    finally:
        assert signal.signal(number, before) is signal.default_int_handler
    assert "saved 0" in said
    assert cloud.is_empty


def test_a_signal_during_create_deletes_once_that_is_possible_with_no_terminal(cloud, monkeypatch):
    def closed(*_):
        raise BrokenPipeError

    monkeypatch.setattr(terminal.logger, "log", closed)
    cloud.set(create=["SIGTERM"], lives=[["PROVISIONING"] * 5 + ["ACTIVE"]])
    with pytest.raises(Interrupted):
        cloud.launch()
    assert [step for step in cloud.steps if step not in LOOKS] == ["create", "delete"]
    assert cloud.is_empty


def test_a_name_that_exists_is_refused_and_kept(cloud):
    cloud.set(resource={"states": ["ACTIVE"], "labels": {}})
    with pytest.raises(InputError, match="already exists"):
        cloud.launch()
    assert cloud.steps == ["describe"]


def test_a_name_that_is_taken_at_the_last_moment_is_kept(cloud):
    cloud.set(create=["taken"])
    with pytest.raises(LaunchError, match="ALREADY_EXISTS"):
        cloud.launch()
    assert "delete" not in cloud.steps


def test_a_tpu_that_cannot_be_described_is_still_deleted(cloud):
    cloud.set(describe=[None] + ["fail"] * 9)
    with pytest.raises(LaunchError, match="connection refused"):
        cloud.launch()
    assert cloud.is_empty


@pytest.mark.parametrize("creation", [None, "SIGTERM"])
def test_a_failed_deletion_gives_the_command_that_deletes(cloud, creation):
    cloud.set(create=[creation], lives=[["FAILED"]], delete=["fail"] * 3)
    with pytest.raises(LaunchError, match="MAY STILL COST MONEY") as raised:
        cloud.launch()
    assert not cloud.is_empty
    gcloud.call(shlex.split(str(raised.value).splitlines()[-1]))
    assert cloud.is_empty
