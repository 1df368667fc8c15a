"""Builds the job that every worker gets: a sweep's arguments, and an archive of its files."""

import io
import logging
import os
import re
import shlex
import sys
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import huggingface_hub
import tomli_w

from jaxfourier.cloud.requirements import PACKAGE, pinned_requirements
from jaxfourier.config.problem_files import copies_of
from jaxfourier.config.settings import BUILTIN_BASES, SIBLING, TRACKERS
from jaxfourier.config.study import Study
from jaxfourier.errors import InputError, require_choice
from jaxfourier.models.hf import torch_files
from jaxfourier.models.hf.repository import Repository
from jaxfourier.models.hf.tensors import hub_weight_filenames
from jaxfourier.storage import locate
from jaxfourier.tasks.table import task_of

SECRET_VARIABLES = ("HF_TOKEN", "WANDB_API_KEY")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    study: Study
    arguments: list[str]
    requirements: list[str]
    environment: Mapping[str, str] = field(repr=False)

    def write_archive(self, path: Path) -> None:
        """Write the study and its problems, the requirements, the environment and this package.

        Secrets are sent in the archive, since every user of a machine can see a command line.
        """
        exports = (f"export {key}={shlex.quote(text)}\n" for key, text in self.environment.items())
        files = {
            "study.toml": tomli_w.dumps(self._study_table()).encode(),
            "requirements.txt": "".join(f"{line}\n" for line in self.requirements).encode(),
            "python-version": "{}.{}".format(*sys.version_info).encode(),
            "environment.sh": os.fsencode("".join(exports)),
        }
        files |= copies_of(arm.task for arm in self.study.arms.values())
        for source in sorted(PACKAGE.rglob("*")):
            relative_path = source.relative_to(PACKAGE)
            is_hidden_or_cache = any(
                part.startswith((".", "__pycache__")) for part in relative_path.parts
            )
            if source.is_file() and not is_hidden_or_cache:
                files[f"jaxfourier/{relative_path.as_posix()}"] = source.read_bytes()
        path.touch(0o600)
        with tarfile.open(path, "w:gz", compresslevel=1) as archive:
            for name, content in files.items():
                entry = tarfile.TarInfo(name)
                entry.size, entry.mode = len(content), 0o600
                archive.addfile(entry, io.BytesIO(content))

    def _study_table(self) -> dict[str, Any]:
        """Return the study as a TOML table.

        The keys that an arm inherits from its parent stay unset, for the workers to fill in.
        """
        table = self.study.to_table()
        for name, arm in self.study.arms.items():
            if arm.model.base.startswith((SIBLING, "gs://")):
                for key in {"weights", "attention_rate"} - arm.model.model_fields_set:
                    del table["arms"][name]["model"][key]
        return table

    def without_secrets(self, text: str) -> str:
        """Return `text` with each secret replaced by the name of its variable."""
        for name in SECRET_VARIABLES:
            if secret := self.environment.get(name):
                text = text.replace(secret, f"<{name}>")
        return text


def plan_job(
    study: Study, out: str, arms: Sequence[str], report: bool, trackers: Sequence[str]
) -> Job:
    """Return the job for a sweep.

    Settings that would fail on the workers are refused here, before the TPU costs anything.
    """
    if not isinstance(out, str) or not re.fullmatch(r"gs://[a-z0-9][\w.-]+/[^\0\r\n]+", out):
        raise InputError(
            f"--out must be gs://BUCKET/DIR, since a TPU's disk is deleted; got {out!r:.80}."
        )
    locate(out)
    selected_arms = study.with_parents(arms)
    for arm in selected_arms.values():
        task_of(arm.task)
        for key in arm.custom_keys:
            kind = "optimiser" if key == "optimizer" else key
            raise InputError(f"Your own {kind} is Python code, which `launch` does not send.")
        source = arm.embedding_source
        if arm.embedding.is_from_a_run and not source.startswith((SIBLING, "gs://")):
            raise InputError(
                f"embedding.source = {source!r} is on this machine, which a TPU cannot read. "
                "Copy that run folder to gs://."
            )
    for tracker in trackers:
        require_choice("tracker", tracker, TRACKERS)
    bases = {
        arm.embedding.base: "embedding.base" for arm in selected_arms.values() if arm.embedding.base
    }
    bases |= {
        arm.model.base: "model.base"
        for arm in selected_arms.values()
        if arm.model.base not in BUILTIN_BASES
    }
    for base, key in sorted(bases.items()):
        if base.startswith(("/", ".", "~")) or os.path.isdir(base):
            raise InputError(
                f"{key} = {base!r} is a folder on this machine, which a TPU cannot read. "
                "Name a run on gs://, or a Hugging Face model; a private one is read with your "
                "token."
            )
    for array in (edit.array for arm in selected_arms.values() for edit in arm.embedding.edits):
        if array:
            raise InputError(
                f"The array {array} is a file on this machine, which a TPU cannot read."
            )
    environment = {}
    if bases and (token := huggingface_hub.get_token()):  # HF_TOKEN, or that of `hf auth login`.
        environment["HF_TOKEN"] = token
    if "wandb" in trackers:
        if not os.environ.get("WANDB_API_KEY"):
            raise InputError("--tracker wandb needs WANDB_API_KEY to log in on the TPU. Set it.")
        variables = ["WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_PROJECT"]
        environment |= {name: os.environ[name] for name in variables if os.environ.get(name)}
    arguments = [
        *("sweep", "study.toml", f"--out={out}"),
        *(f"--arm={name}" for name in arms),
        *([] if report else ["--no-report"]),
        *(f"--tracker={tracker}" for tracker in trackers),
    ]
    return Job(study, arguments, pinned_requirements(["tpu", *trackers]), environment)


def with_torch_if_needed(job: Job, arms: Sequence[str]) -> Job:
    """Add the extra `torch` to a job whose workers will read weights from PyTorch files.

    It asks the hub which files each base model has, and downloads no weights.

    Args:
        job: The job from `plan_job`.
        arms: The names of the arms to train. If it is empty, all arms are trained.

    Returns:
        The job, with PyTorch among its requirements if it is needed.

    Raises:
        InputError: If an arm needs the weights of a model that has none.
    """
    selected_arms = job.study.with_parents(arms).values()
    models = dict.fromkeys(
        (arm.model.base, arm.model.revision)
        for arm in selected_arms
        if arm.needs_base_weights
        and arm.model.base not in BUILTIN_BASES
        and not arm.model.base.startswith((SIBLING, "gs://"))
    )
    models |= {
        (arm.embedding.base, None): None
        for arm in selected_arms
        if arm.embedding.base and arm.needs_pretrained
    }
    # Every model is looked up, so that one without weights is always refused.
    needs_torch = [_needs_torch(name, revision) for name, revision in models]
    if not any(needs_torch):
        return job
    requirements = dict.fromkeys([*job.requirements, *pinned_requirements(["torch"])])
    return replace(job, requirements=list(requirements))


def _needs_torch(name: str, revision: str | None) -> bool:
    try:
        filenames = hub_weight_filenames(Repository(name, revision))
    except InputError as error:  # The workers may reach the hub even if this machine cannot.
        logger.warning(
            "Cannot tell whether the weights of %s need PyTorch, so the workers install it. %s",
            name,
            error,
        )
        return True
    if not filenames:
        raise InputError(
            f"{name} has neither safetensors nor PyTorch weights, and the study starts from its "
            "weights. Choose another model.base."
        )
    return any(Path(filename).suffix.lower() in torch_files.SUFFIXES for filename in filenames)
