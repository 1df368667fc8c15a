"""Compile five runs' training step for an H100, with no GPU, and count its kernels and their bytes.

It prints JSON. Nothing is autotuned and caches are ignored: these are counts, and no timings.
"""

import argparse
import json
import time
from pathlib import Path

import jax
from jax.experimental import topologies

from jaxfourier.config.study_file import parse_assignment, read_study
from jaxfourier.errors import InputError
from jaxfourier.training.parallel.sharding import make_mesh
from jaxfourier.training.planning import costs
from jaxfourier.training.planning.hardware import named_hardware
from jaxfourier.training.planning.layout import choose_layout, why_unfit
from jaxfourier.training.setup.arm_spec import ArmSpec, arm_specs
from scripts.compile_ahead import trace_programs
from scripts.counting.hlo import Program

RUNS = 5
# The 80 GB card, as XLA describes a target.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}
"""


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/traffic", description=__doc__)
    parser.add_argument("study", help="a preset or a study file")
    parser.add_argument("--arm", help="needed if the study has several")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--runs", type=int, default=RUNS, help="at once, or as many as fit")
    parser.add_argument("--hlo", type=Path, metavar="FILE", help="save the compiled program's text")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    try:
        if options.hlo:
            options.hlo.touch()  # Before minutes of compiling.
        arms = read_study(options.study, dict(map(parse_assignment, options.set))).select(
            options.arm
        )
        if len(arms) > 1:
            raise InputError(f"Name one arm with --arm: {', '.join(arms)}.")
        print(json.dumps(count(*arm_specs(arms), options.runs, options.hlo), indent=2))
    except (InputError, OSError) as error:
        parser.error(str(error))


def count(arm: ArmSpec, runs: int, hlo_file: Path | None) -> dict[str, object]:
    hardware = named_hardware("h100")
    if reason := why_unfit(arm, hardware):
        raise InputError(reason)
    layout = choose_layout(arm, hardware, [arm.total_steps] * runs)
    jax.devices()  # Registers the plugin.
    card = topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology="1x1x1")
    started = time.perf_counter()
    traced = trace_programs(arm, layout, make_mesh(1, 1, card.devices))["train"]
    compiled = traced.lower().compile({"xla_gpu_autotune_level": 0})
    seconds, text = time.perf_counter() - started, compiled.as_text()
    if hlo_file:
        hlo_file.write_text(text, encoding="utf-8")
    traffic, memory = Program(text).step_traffic(), compiled.memory_analysis()
    return {
        "arm": arm.name,
        "runs": layout.runs_per_device,
        "kernels": traffic.kernels,
        "bytes_per_run_step": round(traffic.bytes / layout.runs_per_device),
        "least_bytes_per_run_step": costs.step_bytes(arm.step_config),
        "products": traffic.products,
        "float32_products": traffic.products.get("f32", 0),
        "memory_bytes": memory.argument_size_in_bytes + memory.temp_size_in_bytes,
        "compile_seconds": round(seconds, 1),
    }


if __name__ == "__main__":
    main()
