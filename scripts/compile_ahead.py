"""Compile a study's programs from shapes alone, and set the compiler's memory beside the plan's.

    python -m scripts.compile_ahead gpt2-xl-finetune --devices v5e-8
    python -m scripts.compile_ahead gpt2-xl-finetune --devices v5e-8 --topology v5e:2x4

The first compiles for simulated CPU devices. The second needs the extra `tpu`, but no TPU.
"""

import argparse
import json
import os
from typing import Any

# Before libtpu loads, or it asks a metadata server which TPU it is on.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxfourier.config.study_file import parse_assignment, read_study
from jaxfourier.training.parallel.programs import (
    BATCH_SPEC,
    BY_RUN,
    BY_RUN_AND_MICROBATCH,
    REPLICATED,
    compiled_programs,
    packing_program,
    state_specs,
)
from jaxfourier.training.parallel.sharding import make_mesh
from jaxfourier.training.planning.hardware import named_hardware
from jaxfourier.training.planning.layout import Layout, choose_layout, memory_needed
from jaxfourier.training.setup.arm_spec import ArmSpec, arm_specs
from jaxfourier.training.step.state import abstract_state
from jaxfourier.training.step.train_step import Chunk


def trace_programs(arm: ArmSpec, layout: Layout, mesh: Mesh) -> dict[str, Any]:
    def abstract(shape: tuple[int, ...], dtype: Any, spec: PartitionSpec) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    def like(tree: Any, spec: PartitionSpec, *leading: int) -> Any:
        return jax.tree.map(lambda at: abstract((*leading, *at.shape), at.dtype, spec), tree)

    step_config, sharding, steps = arm.step_config, layout.sharding, layout.steps_per_call
    state = jax.tree.map(
        lambda leaf, spec: like(leaf, spec, layout.slots),
        abstract_state(step_config, sharding),
        state_specs(step_config, layout),
    )
    count, rate = np.int32(0), np.float32(0)
    order = np.zeros((1 if arm.loader.is_full_batch else steps, arm.loader.batch_size), np.int32)
    chunk = Chunk(order, np.zeros(steps, np.float32), rate, count, count, count)
    chunks = like(chunk, BY_RUN, layout.slots)
    shape = arm.loader.batch_shape(sharding.microbatches, step_config.dropout > 0)
    pack = packing_program(shape, sharding.accumulate, mesh)
    traced_pack = pack.trace(like(arm.loader.sequences, REPLICATED), chunks.order)
    batches = like(traced_pack.out_info, BY_RUN_AND_MICROBATCH)
    batch = like(arm.loader.evaluation_batches(sharding.data)["test"][0], BATCH_SPEC)
    programs = compiled_programs(step_config, layout, mesh)
    longest = like(count, REPLICATED)
    return {
        "train": programs.train.trace(state, chunks, batches, longest),
        "evaluate": programs.evaluate.trace(state.weights, batch),
        "pack": traced_pack,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("study")
    parser.add_argument("--devices", required=True, help="as for `jaxfourier plan`")
    parser.add_argument("--topology", help="of a TPU, such as v5e:2x4")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()

    hardware = named_hardware(options.devices)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", hardware.count)
    devices = jax.devices()
    if options.topology:
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", options.devices.replace("v5e", "v5litepod"))
        devices = topologies.get_topology_desc(options.topology, "tpu").devices
    arm = arm_specs(read_study(options.study, dict(map(parse_assignment, options.set))).arms)[0]
    layout = choose_layout(arm, hardware, [arm.total_steps] * len(arm.settings.seeds))
    mesh = make_mesh(layout.run, layout.sharding.data, devices)

    traced = trace_programs(arm, layout, mesh)
    train, *others = (program.lower().compile().memory_analysis() for program in traced.values())
    # The moments stay on the device while the evaluation runs.
    held = train.argument_size_in_bytes + train.output_size_in_bytes - train.alias_size_in_bytes
    compiled = held + max(analysis.temp_size_in_bytes for analysis in (train, *others))
    planned = memory_needed(arm, hardware, layout)
    result = {"compiled_for": devices[0].device_kind, "layout": repr(layout), "held_bytes": held}
    print(json.dumps(result | {"compiler_bytes": compiled, "plan_bytes": planned}, indent=2))


if __name__ == "__main__":
    main()
