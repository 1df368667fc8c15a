"""What a user is told about devices: which were found, and why one cannot start or is too small."""

import logging
import shutil
from types import SimpleNamespace

import jax
import pytest

import jaxfourier
from jaxfourier import distributed, memory
from jaxfourier.inference import model
from jaxfourier.training.planning.hardware import announce, named_hardware, present_hardware
from tests.processes import Command
from tests.support import read_json, snapshot, write_study

# No such backend exists, so JAX fails as it does on a TPU that is in use, and probes no hardware.
NO_BACKEND = "import jax; jax.config.update('jax_platforms', 'absent')"


@pytest.mark.parametrize("command", ["embeddings", "report", "analyze"])
def test_a_backend_that_cannot_start_is_no_damage(finished, tmp_path, command):
    out = shutil.copytree(finished[1], tmp_path / "out")
    before = snapshot(out)
    message = Command(tmp_path, command, out, before=NO_BACKEND).expect(2).stderr
    assert "Unable to initialize backend 'absent'" in message
    assert "JAX_PLATFORMS=cpu" in message
    assert not any(word in message for word in ("damaged", "outcome.json", "Traceback"))
    assert snapshot(out) == before


def test_planning_for_other_devices_needs_no_backend(tmp_path):
    Command(tmp_path, "plan", "smoke", "--devices", "v5e-8", before=NO_BACKEND).expect(0)


def test_a_model_that_does_not_fit_is_refused_with_what_would(finished, tiny_gpt2, monkeypatch):
    parameters = sum(weight.size for weight in jaxfourier.load(tiny_gpt2).weights.values())
    monkeypatch.setattr(memory, "host_memory_bytes", lambda: 3 * parameters)
    with pytest.raises(jaxfourier.InputError, match=r"in float32.*would fit with --dtype bfloat16"):
        jaxfourier.load(tiny_gpt2)
    assert jaxfourier.load(tiny_gpt2, dtype="bfloat16").logits([[1]]).any()
    # It is no fault of one run, so none is left out as if it were damaged.
    with pytest.raises(jaxfourier.InputError, match=r"^The weights of tuned/seed-0 take"):
        jaxfourier.analyze(finished[1], only="lens")


def test_a_small_accelerator_points_to_the_cpu():
    card = SimpleNamespace(
        platform="gpu", device_kind="Tesla T4", memory_stats=lambda: {"bytes_limit": 10**8}
    )
    expected = r"take 0.4 GB in float32, and the Tesla T4 has 0.1 GB.* fit with JAX_PLATFORMS=cpu"
    with pytest.raises(memory.ModelTooLarge, match=expected):
        memory.require_room_for_model("gpt2", 10**8, "float32", card)


@pytest.mark.parametrize(
    "call",
    [
        lambda subject: subject.logits([[1, 2]]),
        lambda subject: subject.run(["Calculate 1 + 2."], ["neurons"]),
        lambda subject: subject.generate(["Calculate 1 + 2."]),
        lambda subject: jaxfourier.logit_lens(subject),
        lambda subject: jaxfourier.ablate(subject),
    ],
)
def test_running_out_of_memory_outside_training_is_explained(finished, monkeypatch, call):
    subject = jaxfourier.load(finished[1], "tuned", 0)

    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")

    monkeypatch.setattr(model, "placed", exhausted)
    with pytest.raises(jaxfourier.InputError, match=r"allocating 9 bytes.*fewer prompts"):
        call(subject)


@pytest.mark.parametrize(
    ("cause", "is_memory"),
    [
        ("(2): cudaErrorMemoryAllocation : out of memory", True),
        ("CUDA_ERROR_OUT_OF_MEMORY: out of memory", True),
        ("CUDA_ERROR_ILLEGAL_ADDRESS", False),
    ],
)
def test_a_gpu_that_is_full_while_kernels_are_tuned_is_out_of_memory(cause, is_memory):
    message = f"NOT_FOUND: Failed to get configs for: 16 out of 57 instructions.\nINTERNAL: {cause}"
    assert memory.is_out_of_memory(jax.errors.JaxRuntimeError(message)) == is_memory


def test_a_sweep_names_its_devices_and_can_ask_for_deterministic_kernels(
    tiny_gpt2, tmp_path, caplog, monkeypatch
):
    options, jit = {}, jax.jit

    def recording_jit(function, **settings):
        options[function.__name__] = settings.get("compiler_options")
        return jit(function, **settings)

    monkeypatch.setattr(jax, "jit", recording_jit)
    caplog.set_level(logging.INFO, "jaxfourier")
    study = write_study(tmp_path / "study.toml", tiny_gpt2)
    jaxfourier.sweep(study, tmp_path / "out", report=False, deterministic=True)
    assert "Devices: 2 x cpu. Precision: float32." in caplog.text
    assert options["train"] == options["evaluate"] == {"xla_gpu_deterministic_ops": True}
    assert read_json(tmp_path / "out/manifest.json")["sweeps"][0]["deterministic"]


@pytest.mark.parametrize(
    ("installed", "platforms", "visible", "advice"),
    [
        ("GPU", None, "0", "the extra `cuda`"),
        ("GPU", None, "", "CUDA_VISIBLE_DEVICES hides"),
        ("TPU", None, "0", "the extra `tpu`"),
        ("TPU", "cpu", "0", "JAX_PLATFORMS chooses"),
    ],
)
def test_an_idle_accelerator_gets_a_warning(
    monkeypatch, caplog, installed, platforms, visible, advice
):
    cpu, chosen = present_hardware(), jax.config.values["jax_platforms"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(distributed, "installed_accelerator", lambda: None)
    announce(cpu, ["float32"])
    monkeypatch.setattr(distributed, "installed_accelerator", lambda: installed)
    announce(named_hardware("1xh100"), ["float32"])
    assert "Warning" not in caplog.text
    jax.config.update("jax_platforms", platforms)
    try:
        announce(cpu, ["float32"])
    finally:
        jax.config.update("jax_platforms", chosen)
    assert f"has a {installed}, but the sweep runs on its CPU" in caplog.text
    assert advice in caplog.text
