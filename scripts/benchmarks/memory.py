"""Peak memory on a generated checkpoint in GPT-J's shape: 16 bits, in shards."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from jaxfourier.models.hf.families import gpt2, gptj
from jaxfourier.models.hf.repository import Repository
from jaxfourier.models.hf.tensors import INDEX
from jaxfourier.models.weights import count_parameters
from scripts.benchmarks.hosts import Host, note

_KEYS_IN_A_SHARD = 40
_ASKED = ["--dtype", "float16", "--shots", "4", "--limit", "32"]
# The others take hundreds of passes, which is hours for GPT-J on a CPU.
_PAPERS_ANALYSES = "embeddings,clusters,errors,lens,spectra,heads,prompt,reconstruction"


def small(_rounds: int) -> dict[str, Any]:
    return {"memory": _peak_memory(layers=4)}


def gptj_sized(_rounds: int) -> dict[str, Any]:
    return {"memory-gptj": _peak_memory(layers=28)}


def _peak_memory(layers: int) -> dict[str, Any]:
    """Runs once, each command in a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        note(f"writing {layers} layers to {folder}")
        # Not in this process, since a child's peak starts from its parent's.
        writer = Host(partial(partial, _generate, Path(folder), layers))
        parameters = writer.start().result()
        writer.close()
        load = f"import jaxfourier; jaxfourier.load({folder!r}, dtype='float16')"
        command = ["-m", "jaxfourier"]
        one_filter = ["--band", "modular", "--site", "mlp", "--controls", "1"]
        commands = {
            "load": ["-c", load],
            "analyze": [*command, "analyze", folder, *_ASKED, "--only", _PAPERS_ANALYSES],
            "ablate": [*command, "ablate", folder, *_ASKED, *one_filter],
        }
        peaks = {name: _peak_gigabytes(arguments) for name, arguments in commands.items()}
    return {"parameters": parameters, "gigabytes": 2 * parameters / 1e9, "peak_gigabytes": peaks}


def _generate(folder: Path, layers: int) -> int:
    config = gptj.FAMILY.config(n_layer=layers).decoder()
    table, weight_map = gptj.FAMILY.key_table(config), {}
    noise = np.random.default_rng(0).normal(0, 0.01, 1_000_003).astype(np.float16)
    for start in range(0, len(table), _KEYS_IN_A_SHARD):
        keys = list(table)[start : start + _KEYS_IN_A_SHARD]
        shard = {key: np.resize(noise, table[key].shape) for key in keys}
        name = f"model-{start // _KEYS_IN_A_SHARD}.safetensors"
        safetensors.numpy.save_file(shard, folder / name)
        weight_map |= dict.fromkeys(keys, name)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps({"model_type": "gptj", "n_layer": layers}))
    shutil.copy(Repository(gpt2.SMALLEST).find("tokenizer.json"), folder)
    return count_parameters(config)


def _peak_gigabytes(arguments: list[str]) -> float:
    note(" ".join(arguments))
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"The command failed with status {status}.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
