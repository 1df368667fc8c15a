"""Chooses how a group of runs is spread over the devices, and how many steps a dispatch has."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from jaxfourier.config.settings import MAX_DEVICES
from jaxfourier.errors import InputError
from jaxfourier.memory import GB
from jaxfourier.models.weights import count_parameters
from jaxfourier.training.parallel.sharding import ShardingSpec
from jaxfourier.training.planning import costs
from jaxfourier.training.planning.hardware import Hardware, named_hardware
from jaxfourier.training.setup.arm_spec import ArmSpec

# Runs wait in host memory between their turns. Past this size the copying costs more than it gains.
_WAITING_BYTES = 512 * 2**20
# A dispatch takes seconds: long enough to hide its overhead, short enough for progress and Ctrl-C.
_CPU_DISPATCH_FLOPS = 8e11
_ACCELERATOR_DISPATCH_FLOPS = 1e14
_MAX_CALL_STEPS = 1_024
_MAX_CALL_TOKENS = 4_000_000
# With fewer rows than this on a device, summing gradients costs more than sharing a batch gains.
_ROWS_WORTH_A_DEVICE = 2_048


@dataclass(frozen=True)
class Layout:
    """The arrangement of runs on a mesh of `run` rows, each with `sharding.data` devices."""

    run: int
    sharding: ShardingSpec
    runs_per_device: int
    wave: int
    """The size of a batch of runs that are in memory at once. They take turns in the slots."""
    steps_per_call: int
    """The most steps that one dispatch takes."""
    deterministic: bool = False
    """Whether a GPU may use only kernels that always give the same result."""
    has_room_for_snapshots: bool = False
    """Whether a state that is being saved may wait in device memory, while its run trains on."""

    @property
    def slots(self) -> int:
        return self.run * self.runs_per_device

    @property
    def in_lockstep(self) -> bool:
        """Whether all runs of a dispatch must loop for the same number of steps.

        Runs on one device share its loop, and devices that exchange data must stay in step.
        """
        return self.runs_per_device > 1 or self.sharding.data > 1


def choose_layout(arm: ArmSpec, hardware: Hardware, lengths: Sequence[int]) -> Layout:
    """Return the layout for a group of runs, given the number of steps of each in `lengths`.

    If no layout fits in memory, this returns the one that comes closest.
    """
    count = len(lengths)
    step_config, loader = arm.step_config, arm.loader
    sharding = _with_idle_devices(arm, hardware, _least_sharding(arm, hardware), count)
    fitting = max(1, hardware.memory_bytes // _bytes_per_run(arm, hardware, sharding))
    rows = hardware.count // sharding.data
    # A process with no device in the mesh could not take part in its program.
    is_single_process = hardware.processes == 1
    if is_single_process:
        rows = min(rows, count, fitting if hardware.is_cpu else count)
    # On a CPU, one run at a time stays in a core's cache.
    room = max(1, fitting // math.ceil(rows / hardware.processes)) if hardware.is_cpu else fitting
    max_per_device = min(
        room, arm.settings.layout.runs_per_device or (1 if hardware.is_cpu else room)
    )
    runs_per_device = math.ceil(count / (rows * math.ceil(count / (rows * max_per_device))))
    runs_in_memory = rows * runs_per_device
    # Taking turns keeps every core busy, however many runs there are.
    if hardware.is_cpu and is_single_process:
        runs_in_memory += _WAITING_BYTES // costs.state_bytes(step_config)
    budget = _CPU_DISPATCH_FLOPS if hardware.is_cpu else _ACCELERATOR_DISPATCH_FLOPS
    steps = min(
        budget / (costs.step_flops(step_config, loader, sharding) * runs_per_device),
        _MAX_CALL_TOKENS / (loader.batch_size * loader.prompt_length * runs_per_device),
        _MAX_CALL_STEPS,
        max(lengths),
    )
    layout = Layout(
        run=rows,
        sharding=sharding,
        runs_per_device=runs_per_device,
        wave=runs_in_memory,
        steps_per_call=max(1, int(steps)),
    )
    # CPU devices gain nothing from a snapshot, and between processes a transfer is a collective.
    if hardware.is_cpu or not is_single_process:
        return layout
    snapshot_bytes = runs_per_device * costs.state_bytes(step_config)
    spare_bytes = hardware.memory_bytes - memory_needed(arm, hardware, layout)
    return replace(layout, has_room_for_snapshots=snapshot_bytes <= spare_bytes)


def memory_needed(arm: ArmSpec, hardware: Hardware, layout: Layout) -> int:
    """Return the bytes that a layout needs on one device or, for CPU devices, on their host."""
    sharing = math.ceil(layout.run / hardware.processes) if hardware.is_cpu else 1
    tokens = layout.steps_per_call * arm.loader.batch_size * arm.loader.prompt_length
    per_run = _bytes_per_run(arm, hardware, layout.sharding)
    runs = layout.runs_per_device * (per_run + costs.INPUT_BYTES_PER_TOKEN * tokens)
    training_set = sum(array.nbytes for array in arm.loader.sequences if array is not None)
    return sharing * (runs + training_set)


def why_unfit(arm: ArmSpec, hardware: Hardware) -> str | None:
    """Return what a run needs and what would make it fit, or None if it already fits."""
    if _fits(arm, hardware):
        return None
    needed = _bytes_per_run(arm, hardware, _least_sharding(arm, hardware))
    place = "this machine" if hardware.is_cpu else f"each device of {hardware.name}"
    ways = "; or ".join(_ways_to_fit(arm, hardware)) or "a smaller model"
    return (
        f"one run of {count_parameters(arm.step_config.config):,} parameters at batch "
        f"{arm.loader.batch_size} needs about {needed / GB:,.1f} GB, and {place} can give "
        f"{hardware.memory_bytes / GB:,.1f} GB. It would fit with {ways}."
    )


def _shardings(arm: ArmSpec, hardware: Hardware) -> Iterator[ShardingSpec]:
    """Yield the shardings that the study allows, starting with the least communication."""
    wanted = arm.settings.layout
    count = hardware.count
    if wanted.data and (wanted.data > count or (hardware.processes > 1 and count % wanted.data)):
        rule = "divide" if wanted.data < count else "not exceed"
        raise InputError(f"layout.data = {wanted.data} must {rule} the device count, {count}.")
    if wanted.accumulate > arm.loader.batch_size:
        raise InputError(
            f"layout.accumulate = {wanted.accumulate} exceeds the batch of {arm.loader.batch_size}."
        )
    # Weights cannot be split over one device.
    sizes = _divisors(count)[1 if wanted.shard and count > 1 else 0 :]
    for data in [wanted.data] if wanted.data else sizes:
        for shard in [False, True] if wanted.shard is None else [wanted.shard]:
            yield ShardingSpec(data, shard and data > 1, wanted.recompute, wanted.accumulate)


def _least_sharding(arm: ArmSpec, hardware: Hardware) -> ShardingSpec:
    sizes = {}
    for sharding in _shardings(arm, hardware):
        sizes[sharding] = _bytes_per_run(arm, hardware, sharding)
        if sizes[sharding] <= hardware.memory_bytes:
            return sharding
    return min(sizes, key=sizes.__getitem__)


def _with_idle_devices(
    arm: ArmSpec, hardware: Hardware, least: ShardingSpec, runs: int
) -> ShardingSpec:
    """Give a run the idle devices too, if its weights are sharded anyway or its batch is large."""
    if arm.settings.layout.data or (hardware.is_cpu and not least.shard):
        return least
    chosen = least
    widest = min(hardware.count // runs, arm.loader.batch_size // least.accumulate)
    for data in _divisors(hardware.count):
        wider = replace(least, data=data)
        if least.data < data <= widest:
            is_worth_it = least.shard or arm.loader.rows(wider.microbatches) >= _ROWS_WORTH_A_DEVICE
            # A count that divides few of the matrices would leave them whole on every device.
            size = partial(costs.device_bytes, arm.step_config, arm.loader)
            fits = _bytes_per_run(arm, hardware, wider) <= hardware.memory_bytes
            if is_worth_it and fits and size(wider) <= size(chosen):
                chosen = wider
    return chosen


def _fits(arm: ArmSpec, hardware: Hardware) -> bool:
    return _bytes_per_run(arm, hardware, _least_sharding(arm, hardware)) <= hardware.memory_bytes


def _ways_to_fit(arm: ArmSpec, hardware: Hardware) -> Iterator[str]:
    def fits_with(devices: Hardware = hardware, **changes: object) -> bool:
        layout = arm.settings.layout.model_copy(update=changes)
        settings = arm.settings.model_copy(update={"layout": layout})
        return _fits(replace(arm, settings=settings), devices)

    if fits_with(data=None, shard=None):
        yield "layout.data and layout.shard left unset"
    if fits_with(recompute=True):
        yield "--set layout.recompute=true"
    batch = arm.loader.batch_size
    microbatches = [min(2**power, batch) for power in range(1, batch.bit_length() + 1)]
    for recompute, flag in ((False, ""), (True, " --set layout.recompute=true")):
        fitting = (
            count for count in microbatches if fits_with(accumulate=count, recompute=recompute)
        )
        if enough := next(fitting, 0):
            yield f"--set layout.accumulate={enough}{flag}"
            break
    # More CPU devices bring no more memory, so there the advice is for the smallest TPU chips.
    kind = named_hardware("v5e-1") if hardware.is_cpu else hardware
    counts = (kind.count * 2**power for power in range(MAX_DEVICES.bit_length()))
    larger = (replace(kind, count=count) for count in counts if count <= MAX_DEVICES)
    if sufficient := next(
        (candidate for candidate in larger if fits_with(candidate, data=None, shard=None)), None
    ):
        if hardware.is_cpu:
            yield f"{sufficient.count} TPU chips of 16 GB"
        elif sufficient.count > hardware.count:
            yield f"{sufficient.count} such devices"


def _bytes_per_run(arm: ArmSpec, hardware: Hardware, sharding: ShardingSpec) -> int:
    on_device = costs.device_bytes(arm.step_config, arm.loader, sharding)
    if not hardware.is_cpu:
        return on_device
    # CPU devices share one memory, with each other and with the copy that is loaded or saved.
    local_devices = min(sharding.data, math.ceil(hardware.count / hardware.processes))
    return local_devices * on_device + costs.state_bytes(arm.step_config)


def _divisors(count: int) -> list[int]:
    return [divisor for divisor in range(1, count + 1) if count % divisor == 0]
