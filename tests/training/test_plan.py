import json
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest
from jax._src import compiler

import jaxfourier
from jaxfourier import InputError, memory
from jaxfourier.config.study_file import read_study
from jaxfourier.training.parallel.ensemble import Ensemble
from jaxfourier.training.parallel.sharding import ShardingSpec, make_mesh
from jaxfourier.training.planning import costs, hardware
from jaxfourier.training.planning.hardware import named_hardware
from jaxfourier.training.planning.layout import Layout, choose_layout
from jaxfourier.training.setup.arm_spec import arm_specs
from scripts.benchmarks.stand_in import write_stand_in
from scripts.compile_ahead import trace_programs
from tests.support import invoke, prepare

XL = {"model.width": 1600, "model.layers": 48, "model.heads": 25}


def group(devices, **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    [only] = jaxfourier.plan("smoke", devices=devices, overrides=overrides, arms="scratch")[
        "groups"
    ]
    return only


@pytest.mark.parametrize(
    ("name", "platform", "count", "hosts", "gigabytes"),
    [
        ("v5e-8", "tpu", 8, 1, 14.4),
        ("V5LITEPOD-32", "tpu", 32, 8, 14.4),
        ("v4-32", "tpu", 16, 4, 28.8),
        ("v3-8", "tpu", 8, 1, 14.4),
        ("8 x H100", "gpu", 8, 1, 54),
        ("4xa100-80gb", "gpu", 4, 1, 54),
        ("2xA100-40GB", "gpu", 2, 1, 27),
        ("4x24GB", "gpu", 4, 1, 16.2),
    ],
)
def test_device_names(name, platform, count, hosts, gigabytes):
    found = jaxfourier.plan("smoke", devices=name, arms="scratch")["devices"]
    assert (found["platform"], found["count"], found["processes"]) == (platform, count, hosts)
    assert found["memory_bytes"] == pytest.approx(gigabytes * 1e9)


@pytest.mark.parametrize(
    "name", ["", "8", "v9-8", "v5e-0", "v5e-99999", "8x0GB", "v4-7", "v5e-3", "a100-80"]
)
def test_other_names_are_refused(name):
    with pytest.raises(InputError, match=r"v5e-8|device count"):
        jaxfourier.plan("smoke", devices=name)


@pytest.mark.parametrize(
    ("devices", "run", "on_a_device", "idle"),
    [
        ("v5e-1", 1, 5, 0),
        ("v5e-4", 4, 2, 3 / 8),
        ("v5e-8", 5, 1, 3 / 8),
        ("v5e-16", 16, 1, 11 / 16),
    ],
)
def test_five_seeds_on_any_number_of_devices(devices, run, on_a_device, idle):
    planned = group(devices, seeds=range(5))
    assert (planned["layout"]["run"], planned["layout"]["runs_per_device"]) == (run, on_a_device)
    assert (planned["layout"]["data"], planned["waves"]) == (1, 1)
    assert planned["idle_share"] == pytest.approx(idle)


def test_a_large_model_takes_the_fewest_devices_that_fit_and_then_those_left_idle():
    layouts = [group("v5e-8", seeds=range(count), **XL) for count in (9, 2, 1)]
    assert [(at["layout"]["run"], at["layout"]["data"]) for at in layouts] == [
        (4, 2),
        (2, 4),
        (1, 8),
    ]
    assert all(at["layout"]["shard"] and at["memory_per_device_bytes"] < 14.4e9 for at in layouts)
    assert (layouts[0]["waves"], layouts[0]["idle_share"]) == (3, 0.25)
    assert layouts[0]["checkpoint_bytes"] == 12 * layouts[0]["parameters"]
    assert not group("8xh100", **XL)["layout"]["shard"]


def test_a_large_batch_is_shared_out_and_an_override_stands():
    large = {"task.max_operand": 400, "train.batch_size": 8_192, "train.pack": False, "seeds": [0]}
    assert group("v5e-8", **large)["layout"].items() >= {"data": 8, "shard": False}.items()
    assert group("v5e-8", layout__data=2, **large)["layout"]["data"] == 2
    assert group("v5e-1", seeds=range(5), layout__runs_per_device=2)["waves"] == 3
    assert group("v5e-8", seeds=range(5), layout__shard=True)["layout"]["shard"]
    with pytest.raises(InputError, match="must divide the device count, 16"):
        group("v5e-16", layout__data=3)


@pytest.mark.parametrize(
    ("devices", "runs", "has_room"),
    [("h100", 5, True), ("h100", 20, False), ("v5e-1", 5, False), ("v5e-16", 5, False)],
)
def test_snapshots_need_spare_memory_and_a_single_process(tmp_path, devices, runs, has_room):
    study = read_study("gpt2-small-seeds", {"model.base": write_stand_in(tmp_path)})
    [arm] = arm_specs(study.select("scratch"))
    chosen = choose_layout(arm, named_hardware(devices), [100] * runs)
    assert chosen.has_room_for_snapshots == has_room


def test_what_does_not_fit_says_what_would_and_that_is_true():
    assert "It would fit with 2 such devices." in group("v5e-1", **XL)["problem"]
    assert "left unset" in group("v5e-8", layout__shard=False, **XL)["problem"]
    wide = {"model.width": 1024, "model.layers": 24, "task.max_operand": 99, "train.pack": False}
    wide |= {"train.batch_size": 1_500}
    problem = group("v5e-1", **wide)["problem"]
    assert "--set layout.recompute=true; or --set layout.accumulate=4" in problem
    assert group("v5e-1", layout__recompute=True, **wide)["fits"]
    assert group("v5e-1", layout__accumulate=4, **wide)["fits"]
    assert not group("v5e-1", layout__accumulate=2, **wide)["fits"]


def test_an_override_or_a_pod_does_not_overfill_a_device():
    crowded = group("1xh100", seeds=range(8), layout__runs_per_device=8, **XL)
    assert (crowded["layout"]["runs_per_device"], crowded["waves"]) == (2, 4)
    pod = group("v5e-256", seeds=[0], **XL)
    assert (pod["layout"]["data"], pod["idle_share"]) == (32, 7 / 8)  # One prompt for each.


def test_a_model_that_trains_sharded_but_is_too_large_to_analyse_is_told_at_once():
    huge = group("v5e-8", model__width=4096, model__layers=22, seeds=[0])
    assert huge["memory_per_device_bytes"] < 14.4e9
    assert not huge["fits"]
    assert "--no-report" in huge["problem"]


def test_sweep_refuses_it_before_it_makes_anything(tmp_path, monkeypatch):
    small = memory.psutil.virtual_memory()._replace(total=10**6)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: small)
    with pytest.raises(
        InputError, match=r"Arm frozen: .* needs about .* It would fit with \d+ TPU"
    ):
        jaxfourier.sweep("smoke", tmp_path / "out", overrides=XL)
    assert not list(tmp_path.iterdir())


def test_running_out_of_memory_all_the_same_is_explained(tmp_path, monkeypatch):
    def exhaust(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(Ensemble, "assign_slots", exhaust)
    with pytest.raises(InputError, match=r"ran out of memory.*layout\.runs_per_device"):
        jaxfourier.sweep("smoke", tmp_path)


def test_the_command_makes_no_array(monkeypatch):
    """One that came and went would still show in the peak, or have been sent or computed."""
    arguments = ["plan", "smoke", "--devices", "v5e-1", *(f"--set={k}={v}" for k, v in XL.items())]
    compiled = []
    monkeypatch.setattr(jax, "device_put", lambda *_: pytest.fail("An array was sent."))
    monkeypatch.setattr(compiler, "compile_or_get_cached", lambda *a: compiled.append(a))
    jax.clear_caches()
    tracemalloc.start()
    try:
        result = invoke(*arguments)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert "DOES NOT FIT" in result.stdout
    assert not compiled
    assert peak < 4 * 1_600 * 6_400  # One of the MLPs' matrices.
    document = json.loads(invoke(*arguments, "--json").stdout)
    assert document == jaxfourier.plan("smoke", devices="v5e-1", overrides=XL)


def test_the_least_time_is_that_of_the_bytes_or_of_the_products():
    changes = {"seeds": range(5), "train__precision": "mixed", "train__batch_size": 2, **XL}
    one = group("h100", **changes | {"seeds": [0]})
    seconds = one["steps"] * 30 * one["parameters"] / 3.35e12
    assert (one["least_seconds"], one["bound_by"]) == (pytest.approx(seconds), "memory bandwidth")
    assert group("8xh100", **changes)["least_seconds"] == pytest.approx(seconds)
    # In float32 two fit on the card, and the third wave has an idle place.
    crowded = group("h100", **changes | {"train__precision": "float32"})["least_seconds"]
    assert crowded == pytest.approx(6 * seconds * 32 / 30)

    for precision, rate in (("float32", 67e12), ("tensorfloat32", 495e12), ("mixed", 989e12)):
        large = group(
            "h100", train__precision=precision, train__batch_size=600, train__pack=False, **XL
        )
        assert large["bound_by"] == "arithmetic"
        assert large["least_seconds"] == pytest.approx(large["flops"] / rate)
    assert jaxfourier.plan("smoke", devices="4x24GB")["least_seconds"] is None
    text = invoke("plan", "smoke", "--devices", "h100").stdout
    assert re.search(r"least time +[\d.]+ seconds, bound by memory bandwidth", text)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA A100-SXM4-80GB", "a100-80gb"),
        ("TPU v5 lite", "v5e-1"),
        ("TPU v5", "v5p-8"),
        ("NVIDIA L40S", "48GB"),
    ],
)
def test_the_speed_of_the_devices_present_follows_from_their_kind(monkeypatch, kind, name):
    device = SimpleNamespace(device_kind=kind, platform="gpu", memory_stats=dict)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert hardware.present_hardware().speed == named_hardware(name).speed


@pytest.mark.parametrize(
    ("own", "limits", "expected"),
    [
        ("0::/", {"memory.max": "2000"}, 2_000),
        ("0::/job/step", {"job/memory.max": "3000", "job/step/memory.max": "max"}, 3_000),
        ("5:cpu:/\n4:memory:/docker/a:b", {"memory/memory.limit_in_bytes": "4000"}, 4_000),
        ("4:memory:/", {"memory/memory.limit_in_bytes": str(2**63 - 4096)}, None),
        ("0::/mine", {"other/memory.max": "1000"}, None),
    ],
)
def test_a_containers_memory_limit_is_respected(tmp_path, monkeypatch, own, limits, expected):
    for name, content in {"own": own, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    total = expected or memory.psutil.virtual_memory().total
    assert memory.host_memory_bytes() == total
    if jax.default_backend() == "cpu":
        assert jaxfourier.plan("smoke")["devices"]["memory_bytes"] == int(0.9 * total)


def test_the_flops_are_the_compilers(tiny_gpt2):
    model = {"weights": "random", "width": 512}
    arm = prepare(tiny_gpt2, model=model, train={"batch_size": 64})
    layout = Layout(1, ShardingSpec(), 1, 1, 1)
    traced = trace_programs(arm, layout, make_mesh(1, 1, jax.devices()))["train"]
    counted = traced.lower().cost_analysis()["flops"]
    assert costs.step_flops(arm.step_config, arm.loader, ShardingSpec()) == pytest.approx(
        counted, rel=0.1
    )


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_programs_lower_for_accelerators(tiny_gpt2, platform):
    wanted = {"data": 2, "shard": True, "accumulate": 2}
    arm = prepare(tiny_gpt2, layout=wanted, train={"dropout": 0.1, "precision": "bfloat16"})
    layout = choose_layout(arm, named_hardware("2xh100"), [10, 10])
    assert layout.runs_per_device == 2
    traced = trace_programs(arm, layout, make_mesh(1, 2, jax.devices()))
    train, evaluate, pack = (
        at.lower(lowering_platforms=(platform,)).as_text() for at in traced.values()
    )
    assert not re.search("all_gather|all_reduce|while", pack)
    assert all(f"stablehlo.{at}" in train for at in ("all_gather", "reduce_scatter", "while"))
    assert evaluate.count("stablehlo.dot_general") == evaluate.count("[HIGHEST, HIGHEST]") > 0


def test_cpu_processes_use_no_reduce_scatter(tiny_gpt2, monkeypatch):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    layout = Layout(1, ShardingSpec(2, shard=True), 1, 1, 3)
    traced = trace_programs(prepare(tiny_gpt2), layout, make_mesh(1, 2, jax.devices()))
    text = traced["train"].lower().as_text()
    assert "all_gather" in text
    assert "reduce_scatter" not in text


@pytest.mark.download
def test_gpt2_xl_compiles_for_eight_devices_of_16_gb_as_planned():
    command = [sys.executable, "-m", "scripts.compile_ahead", "gpt2-xl-finetune", "--devices=v5e-8"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    compiled = json.loads(done.stdout)
    [planned] = jaxfourier.plan("gpt2-xl-finetune", devices="v5e-8")["groups"]
    assert planned["parameters"] == 1_557_611_200
    assert compiled["held_bytes"] == pytest.approx(12 * planned["parameters"] / 8, rel=0.02)
    assert compiled["compiler_bytes"] < 16e9
    assert planned["memory_per_device_bytes"] == pytest.approx(compiled["compiler_bytes"], rel=0.25)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"embedding.edits": [{"remove": "moduler"}]}, "no band 'moduler'"),
        ({"embedding.source": "pca", "model.width": 32, "model.weights": "random"}, "at most 16"),
    ],
)
def test_an_embedding_that_cannot_be_made_is_refused_before_a_launch(finished, changes, message):
    with pytest.raises(InputError, match=message):
        jaxfourier.plan(finished[0], overrides=changes)
