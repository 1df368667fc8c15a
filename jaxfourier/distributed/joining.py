"""Connects this process to the others, from command-line flags, on a TPU VM, or under Slurm."""

import hashlib
import logging
import os
import re
import signal
from contextlib import suppress
from typing import Any

import jax
from jax._src import cloud_tpu_init, clusters, distributed, xla_bridge

from jaxfourier.devices import switch_compilation_cache
from jaxfourier.distributed.addresses import coordinator_options
from jaxfourier.distributed.agreement import exchange, shows_output, uses_gloo
from jaxfourier.errors import InputError, require_count
from jaxfourier.signals import handling

JOIN_SECONDS = 300
# JAX ends every process once one has been silent for this long.
HEARTBEAT_SECONDS = 30
MAX_PROCESSES = 4_096
_VISIBLE_DEVICES = ("jax_cuda_visible_devices", "jax_rocm_visible_devices")
# These describe a TPU slice, and the first one that is set decides. A host may run several
# processes, so the variables about processes come before those about hosts.
_TPU_SLICE_VARIABLES = (
    "TPU_PROCESS_ADDRESSES",
    "TPU_PROCESS_BOUNDS",
    "TPU_WORKER_HOSTNAMES",
    "TPU_HOST_BOUNDS",
)

logger = logging.getLogger(__name__)


class _NoCluster(InputError):
    """JAX could not find the other processes."""


def join(
    coordinator: str | None, processes: int | None, process_id: int | None, command: str
) -> None:
    """Connect to the other processes, if there are any.

    They are the processes that the arguments describe, or else those of a TPU pod, or else the
    Slurm tasks that run the same `command`.
    """
    cluster_options = _named_cluster(coordinator, processes, process_id)
    if processes != 1 and not jax.distributed.is_initialized():
        _find_peers(cluster_options, command)
    _keep_cpu_processes_in_step()


def _find_peers(cluster_options: dict[str, Any] | None, command: str) -> None:
    if cluster_options:
        _initialize(cluster_options)
    elif xla_bridge.backends_are_initialized():
        return  # A script that has already computed with JAX cannot join other processes.
    elif cloud_tpu_init.running_in_cloud_tpu_vm and not _is_only_tpu_process():
        with suppress(_NoCluster):  # A notebook's TPU has no cluster. A pod reports it later.
            _initialize({})
    elif os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        _join_slurm_step(command)
    if not shows_output():
        logging.getLogger("jaxfourier").setLevel(logging.WARNING)


def _is_only_tpu_process() -> bool:
    """Return whether the environment shows that no other process shares this TPU.

    JAX tries to join even then. On Kaggle, it waits for a host named "local" until it times out.
    """
    default_slices = "unknown" if os.environ.get("MEGASCALE_COORDINATOR_ADDRESS") else "1"
    if (os.environ.get("MEGASCALE_NUM_SLICES") or default_slices) != "1":
        return False  # The other variables describe only one of the slices.
    for name in _TPU_SLICE_VARIABLES:
        if entries := os.environ.get(name, "").replace(",", " ").split():
            return set(entries) == {"1"} if name.endswith("_BOUNDS") else len(entries) == 1
    return False


def _keep_cpu_processes_in_step() -> None:
    """Turn off the compilation cache where it would hang the run, even if the user chose it.

    `devices.compile_collectives` has the reason. Between processes, even a program that only
    fetches a result has collectives.
    """
    settings = jax.config.values
    cache_is_on = settings["jax_compilation_cache_dir"] and settings["jax_enable_compilation_cache"]
    if cache_is_on and uses_gloo() and jax.process_count() > 1:
        logger.info("The compilation cache is off, since CPU processes can hang with one.")
        switch_compilation_cache(on=False)


def _initialize(options: dict[str, Any]) -> None:
    # The preemption service would take over SIGTERM. The training loop shares stop requests itself.
    jax.config.update("jax_enable_preemption_service", False)
    address_note = (
        f" at {options['coordinator_address']}" if "coordinator_address" in options else ""
    )
    logger.info("Waiting up to %d s for all processes to join%s.", JOIN_SECONDS, address_note)
    try:
        with handling(signal.SIG_DFL):  # Python's handlers would not run until the wait is over.
            jax.distributed.initialize(
                **options | _addresses(options),
                initialization_timeout=JOIN_SECONDS,
                heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
                shutdown_timeout_seconds=HEARTBEAT_SECONDS,
            )
    except InputError:
        raise
    except (RuntimeError, ValueError, OSError) as error:  # OSError: no metadata server answers.
        raise _NoCluster(f"Cannot join the other processes: {error}") from error


def _addresses(options: dict[str, Any]) -> dict[str, Any]:
    """Return the coordinator's addresses. Where none is named, JAX's detection finds the host."""
    coordinator = options.get("coordinator_address") or os.environ.get("JAX_COORDINATOR_ADDRESS")
    process_id = options.get("process_id")
    if process_id is None:
        method = options.get("cluster_detection_method")
        coordinator, _, process_id, _ = clusters.ClusterEnv.auto_detect_unset_distributed_params(
            coordinator, None, None, (), method, JOIN_SECONDS
        )
    return coordinator_options(coordinator, process_id) if coordinator else {}


def _join_slurm_step(command: str) -> None:
    visible = {name: jax.config.values[name] for name in _VISIBLE_DEVICES}
    gpus, problem = _gpus_of_task()
    _initialize({"cluster_detection_method": "slurm", "local_device_ids": gpus})
    state = distributed.global_state
    digest = hashlib.sha256(os.fsencode(command)).hexdigest()
    replies = exchange([digest, problem], state.process_id, state.num_processes)
    digests, problems = zip(*replies, strict=True)
    if len(set(digests)) > 1:
        logger.info("The step's tasks have different commands, so each trains alone.")
        jax.distributed.shutdown()
        state.process_id = 0
        state.num_processes = 1
        state.coordinator_address = None
        for name, value in visible.items():
            jax.config.update(name, value)
    elif any(problems):  # Raised in every task, so that none waits for another.
        raise InputError(next(filter(None, problems)))


def _gpus_of_task() -> tuple[tuple[()] | None, str | None]:
    """Return JAX's `local_device_ids` for this Slurm task, and a message if they cannot work.

    With None, the Nth task of a node takes the Nth GPU that it sees. With (), it takes all of them.
    """
    variables = os.environ
    if variables.get("JAX_LOCAL_DEVICE_IDS"):
        return None, None
    if variables["SLURM_STEP_NUM_TASKS"] == variables.get("SLURM_STEP_NUM_NODES"):
        return (), None
    visible_gpus = variables.get("CUDA_VISIBLE_DEVICES") or variables.get("ROCR_VISIBLE_DEVICES")
    if not visible_gpus:
        return None, None
    gpu_count = len(visible_gpus.split(","))
    local_task = int(variables.get("SLURM_LOCALID", 0))
    # Where Slurm binds GPUs to tasks, each sees only its own, numbered from 0.
    if (
        gpu_count == 1
        or str(gpu_count) == variables.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    ):
        return (), None
    if local_task < gpu_count:
        return None, None
    return None, (
        f"A node runs at least {local_task + 1} tasks, and they see only {gpu_count} GPUs. Make "
        "--ntasks-per-node equal --gpus-per-node, and give --gpu-bind=none."
    )


def _named_cluster(
    coordinator: str | None, processes: int | None, process_id: int | None
) -> dict[str, Any] | None:
    if processes is not None:
        require_count("processes", processes, 1, MAX_PROCESSES)
    if (coordinator, process_id) == (None, None) and processes in (None, 1):
        return None
    if coordinator is None or processes is None or process_id is None:
        raise InputError("Give --coordinator, --processes and --process-id together.")
    require_count("process_id", process_id, 0, processes - 1)
    address = re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", str(coordinator))
    if not address or not 0 < int(address[2]) < 2**16:
        raise InputError(f"The coordinator is process 0's HOST:PORT; got {coordinator!r:.80}.")
    return {
        "coordinator_address": coordinator,
        "num_processes": processes,
        "process_id": process_id,
        # Otherwise, JAX would ask a metadata server which process this is.
        "cluster_detection_method": "deactivate",
    }
