import os

import jax
import pytest

import jaxfourier
from jaxfourier import distributed
from jaxfourier.distributed import addresses, joining

DETECT = "auto_detect_unset_distributed_params"
HOSTS = {
    "localhost": ["127.0.0.1", "::1"],
    "node-1": ["10.0.0.1"],
    "node-2": ["10.0.0.2"],
    "debian": ["127.0.1.1"],
}


def test_hosts_that_have_not_joined_are_told_so(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(jaxfourier.InputError, match="have not joined"):
        distributed.each(int)


@pytest.fixture
def joined(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    monkeypatch.setattr(joining.xla_bridge, "backends_are_initialized", lambda: False)
    monkeypatch.delenv("SLURM_STEP_NUM_TASKS", raising=False)
    # A made-up network, so that no name is looked up and no metadata server is asked.
    monkeypatch.setattr(joining.clusters.ClusterEnv, DETECT, lambda *_: ("node-1:1", 2, 0, ()))
    monkeypatch.setattr(addresses, "_resolve", lambda host: HOSTS.get(host, [host]))
    monkeypatch.setattr(addresses, "_is_own", lambda address: address != "10.0.0.2")
    monkeypatch.setattr(addresses, "_outward_address", lambda: ["10.0.0.1"])
    for name in [name for name in os.environ if name.startswith(("TPU_", "MEGASCALE_"))]:
        if name != "TPU_SKIP_MDS_QUERY":
            monkeypatch.delenv(name)
    return calls


def test_a_cluster_is_sought_on_a_tpu_vm_alone(joined, monkeypatch):
    joining.join(None, None, None, "")
    assert not joined
    monkeypatch.setattr(joining.cloud_tpu_init, "running_in_cloud_tpu_vm", True)
    joining.join(None, None, None, "")
    assert "cluster_detection_method" not in joined[0]
    assert joined[0]["coordinator_bind_address"] == "10.0.0.1:1"


@pytest.mark.parametrize(
    ("variables", "joins"),
    [
        ({"TPU_PROCESS_ADDRESSES": "local"}, False),  # Kaggle.
        ({"TPU_PROCESS_ADDRESSES": "localhost:8476", "TPU_WORKER_HOSTNAMES": "a,b"}, False),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, False),
        ({"TPU_WORKER_HOSTNAMES": "localhost", "MEGASCALE_NUM_SLICES": "1"}, False),
        ({"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_HOST_BOUNDS": "1,1,4"}, False),
        ({"TPU_HOST_BOUNDS": "1,1,1"}, False),
        ({"TPU_PROCESS_ADDRESSES": "a:8471,b:8471"}, True),
        ({"TPU_PROCESS_ADDRESSES": "a:8476,a:8477", "TPU_HOST_BOUNDS": "1,1,1"}, True),
        ({"TPU_PROCESS_ADDRESSES": "", "TPU_WORKER_HOSTNAMES": "a,b"}, True),
        ({"TPU_HOST_BOUNDS": "1,1,4"}, True),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, True),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_COORDINATOR_ADDRESS": "b"}, True),
    ],
    ids=str,
)
def test_a_tpu_process_joins_unless_it_is_the_only_one(joined, monkeypatch, variables, joins):
    monkeypatch.setattr(joining.cloud_tpu_init, "running_in_cloud_tpu_vm", True)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    joining.join(None, None, None, "")
    assert bool(joined) == joins


def test_a_tpu_without_a_metadata_server_trains_alone(joined, monkeypatch):
    def initialize(**options):
        joined.append(options)
        raise ConnectionError("The metadata server does not answer.")

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    monkeypatch.setattr(joining.cloud_tpu_init, "running_in_cloud_tpu_vm", True)
    joining.join(None, None, None, "")
    assert len(joined) == 1


@pytest.mark.parametrize(
    ("host", "address"),
    [
        ("127.0.0.1", "127.0.0.1"),
        ("localhost", "127.0.0.1"),
        ("[::1]", "[::1]"),
        ("node-1", "10.0.0.1"),
        ("debian", "10.0.0.1"),  # Other hosts could not reach it at loopback.
    ],
)
def test_a_named_coordinator_probes_nothing_and_listens_at_one_address(joined, host, address):
    for process in (0, 1):
        joining.join(f"{host}:1234", 2, process, "")
    first, second = joined
    assert first["coordinator_bind_address"] == first["coordinator_address"] == f"{address}:1234"
    assert second["coordinator_address"] in (f"{address}:1234", "node-1:1234")
    assert {call["cluster_detection_method"] for call in joined} == {"deactivate"}


def test_process_0_must_be_on_the_coordinators_host_unless_an_address_is_given(joined, monkeypatch):
    with pytest.raises(jaxfourier.InputError, match="no address of this machine"):
        joining.join("node-2:1234", 2, 0, "")
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", "10.0.0.1:1234")
    joining.join("node-2:1234", 2, 0, "")
    assert "coordinator_bind_address" not in joined[0]


@pytest.fixture
def slurm_task(joined, monkeypatch):
    """Joins as the fourth task of a node, and gives JAX's `local_device_ids`."""

    def join(peer=lambda message: message, **variables):
        for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "SLURM_GPUS_PER_TASK"):
            monkeypatch.delenv(name, raising=False)
        step = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2", "SLURM_LOCALID": "3"}
        for name, value in (step | variables).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(joining, "exchange", lambda message, *_: [message, peer(message)])
        joining.join(None, None, None, "sweep")
        return joined[-1]["local_device_ids"]

    return join


@pytest.mark.parametrize(
    ("variables", "takes_all"),
    [
        ({}, False),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, False),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_GPUS_PER_TASK": "1"}, False),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_STEP_NUM_NODES": "8"}, True),
        ({"JAX_LOCAL_DEVICE_IDS": "1", "SLURM_STEP_NUM_NODES": "8"}, False),
        ({"CUDA_VISIBLE_DEVICES": "0", "SLURM_GPUS_PER_TASK": "1"}, True),
        ({"ROCR_VISIBLE_DEVICES": "3"}, True),
        ({"CUDA_VISIBLE_DEVICES": "6,7", "SLURM_GPUS_PER_TASK": "a100:2"}, True),
    ],
    ids=str,
)
def test_a_slurm_task_takes_all_the_gpus_that_it_alone_sees(slurm_task, variables, takes_all):
    assert slurm_task(**variables) == (() if takes_all else None)


def test_every_task_refuses_a_node_with_too_few_gpus(slurm_task):
    with pytest.raises(jaxfourier.InputError, match="4 tasks, and they see only 2 GPUs"):
        slurm_task(CUDA_VISIBLE_DEVICES="0,1")
    with pytest.raises(jaxfourier.InputError, match="a peer's problem"):
        slurm_task(lambda message: [message[0], "a peer's problem"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("a:1", None, 0), "together"),
        ((None, 2, None), "together"),
        (("a", 2, 0), "HOST:PORT"),
        (("a:70000", 2, 0), "HOST:PORT"),
        (("a:1", 2, 2), r"process_id .* 0\.\.1"),
    ],
)
def test_a_badly_named_cluster_is_refused(joined, arguments, message):
    with pytest.raises(jaxfourier.InputError, match=message):
        joining.join(*arguments, "")
