"""Reads and writes a run folder's manifest, its study, and the other files that its runs share."""

import platform
import re
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib import metadata
from typing import Any

import numpy as np
import tomli_w

from jaxfourier import storage
from jaxfourier.config import problem_files
from jaxfourier.config.settings import Arm, TaskSettings
from jaxfourier.config.study import Study, parse_study
from jaxfourier.errors import InputError
from jaxfourier.models.config import TransformerConfig
from jaxfourier.provenance import provenance
from jaxfourier.runs import integrity
from jaxfourier.runs.differences import differences, is_longer, way_out
from jaxfourier.runs.lineage.ancestors import Ancestor, task_of_ancestor
from jaxfourier.runs.locks import LOCK
from jaxfourier.runs.run import Run, RunSummary
from jaxfourier.storage import PathLike, damaged, read_json, write_file, write_json
from jaxfourier.tasks.tokenizer import SourceSettings
from jaxfourier.version import __version__

FOLDER_FORMAT = 8
"""The current format. Each only adds to the one before, so a sweep upgrades its folder to this."""
MANIFEST = "manifest.json"
_REPORT_RECORD = "report.provenance.json"
# Only such files are deleted, so that an edited report record cannot delete anything else.
_REPORT_FILE = re.compile(r"report\.html|(figures|results)/[\w-]+\.\w+")
# A network disk may take this long to show a new file to another host.
SHARING_SECONDS = 60
_FINGERPRINT_TOLERANCE = 1e-4
_LIBRARIES = (
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "orbax-checkpoint",
    "numpy",
    "tokenizers",
    "transformers",
)


@dataclass(frozen=True)
class ArmRecord:
    """The values that follow from an arm's settings, given its base model and its tokenizer."""

    decoder: TransformerConfig
    data_hash: str
    base_hash: str | None
    """A hash of the pre-trained weights and the arrays that the arm starts from, if any."""
    steps_per_epoch: int
    total_steps: int
    edits_reach_all: bool = False
    """Whether the arm has edits, and they change every row that its task uses."""
    parents: list[str] = field(default_factory=list)
    """The keys, among model.base and embedding.source, that name a run."""
    ancestors: list[Ancestor] = field(default_factory=list, compare=False)
    optimizer_fingerprint: float | None = field(default=None, compare=False)
    """A number that distinguishes the user's own optimiser from others."""
    loss_fingerprint: list[float] | None = field(default=None, compare=False)
    """Numbers that distinguish the user's own loss from others."""
    source: SourceSettings | None = field(default=None, compare=False)
    """The settings of the Hugging Face model whose tokenizer the arm uses."""
    parent_arms: dict[str, dict[str, Any]] = field(default_factory=dict, compare=False)
    """For each of `parents`, that arm's settings when this one was begun."""
    doubles_start: bool | None = field(default=None, compare=False)
    """The value of `Tokenizer.doubles_start`. Before format 7 it is None, and templates decide."""

    def start(self, arm: Arm) -> str:
        """Return `Arm.start`, or "other" if the arm descends from another run.

        The paper's comparisons say nothing about such an arm.
        """
        return "other" if self.parents or self.ancestors else arm.start

    def schedule(self, arm: Arm) -> integrity.Validations:
        return integrity.Validations.of(arm, self.steps_per_epoch)


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = storage.locate(path)
        self.report = self.path / "report.html"
        self._manifest = self.path / MANIFEST
        self._summary = self.path / "summary.json"
        self._study = self.path / "study.toml"

    @property
    def exists(self) -> bool:
        return storage.exists(self._manifest) and storage.exists(self._study)

    def study(self) -> Study:
        """Return the study as it was trained, from the manifest.

        study.toml is only a copy, which a user may have edited.
        """
        if not self.exists:
            raise InputError(
                f"{self.path} is not a run folder: it lacks {MANIFEST} or study.toml. "
                "Give the folder that `jaxfourier sweep --out` wrote."
            )
        table = self.manifest()["study"]
        return self._parse(table) if table else Study("", {})

    def arm(self, name: str) -> Arm:
        table = self.manifest()["study"]
        single_arm_study = {"format": table.get("format", 1), "arms": {name: table["arms"][name]}}
        return self._parse(single_arm_study).arms[name]

    def _parse(self, table: Mapping[str, Any]) -> Study:
        study = parse_study(table)
        problem_files.look_for_copies_in(self.path, (arm.task for arm in study.arms.values()))
        return study

    def keep_problem_files(self, tasks: Iterable[TaskSettings]) -> None:
        """Copy the files of these tasks into the folder, so that its runs do not need them."""
        for name, content in problem_files.copies_of(tasks).items():
            if storage.read_if_present(self.path / name) != content:
                write_file(self.path / name, content)

    def manifest(self) -> dict[str, Any]:
        manifest = read_json(self._manifest)
        if not isinstance(manifest, dict) or not {"format", "sweeps"} <= manifest.keys():
            raise InputError(f"{self._manifest} is not the manifest of a jaxfourier run folder.")
        if manifest["format"] not in range(1, FOLDER_FORMAT + 1):
            raise InputError(
                f"{self.path} has format {manifest['format']}, and this jaxfourier reads formats "
                f"up to {FOLDER_FORMAT}. Upgrade jaxfourier."
            )
        if missing := {"study", "arms"} - manifest.keys():
            raise damaged(self._manifest, f"it lacks {min(missing)!r}")
        return manifest

    def arm_record(self, arm: str, manifest: dict[str, Any] | None = None) -> ArmRecord:
        manifest = manifest or self.manifest()
        try:
            record = manifest["arms"][arm]
            config = TransformerConfig.from_table(record["decoder"])
            source = record.get("source")
            with_files = (each for each in record.get("ancestors", ()) if "files" in each["task"])
            problem_files.look_for_copies_in(self.path, map(task_of_ancestor, with_files))
            return ArmRecord(
                **record | {"decoder": config, "source": source and SourceSettings(**source)}
            )
        except (AttributeError, KeyError, TypeError) as error:
            raise damaged(self._manifest, f"no valid record of arm {arm}") from error

    def arm_records(self) -> dict[str, ArmRecord]:
        """Return the records of the arms that have been begun, or none if this is a new folder."""
        manifest = self.manifest() if self.exists else {"arms": {}}
        return {arm: self.arm_record(arm, manifest) for arm in manifest["arms"]}

    def hub_commit(self, arm: str) -> str | None:
        """Return the commit of the Hugging Face model that the arm was begun from."""
        sweeps = (sweep.get("arms", {}) for sweep in self.manifest()["sweeps"])
        return next((arms[arm]["hub_commit"] for arms in sweeps if arm in arms), None)

    def run(self, arm: str, seed: int) -> Run:
        return Run(self.path, arm, seed)

    def runs(self) -> list[Run]:
        arms = self.study().arms
        return [self.run(name, seed) for name, arm in arms.items() for seed in arm.seeds]

    def summary(self) -> dict[str, Any]:
        arms, manifest = self.study().arms, self.manifest()
        records = {name: self.arm_record(name, manifest) for name in arms}
        damage = {
            name: integrity.arm_damage(self.path / name, bool(arm.embedding.edits))
            for name, arm in arms.items()
        }

        def row(run: Run) -> dict[str, Any]:
            record = records[run.arm]
            inspection = integrity.inspect(run, record.schedule(arms[run.arm]))
            identity = {"arm": run.arm, "seed": run.seed, "total_steps": record.total_steps}
            return identity | asdict(inspection.marked(damage[run.arm]))

        runs = (self.run(name, seed) for name, arm in arms.items() for seed in arm.seeds)
        return {"runs": list(storage.map_concurrently(row, runs))}

    def inspect(self, run: Run) -> integrity.Inspection:
        return integrity.inspect(run, self._schedule(run.arm))

    def outcome(self, run: Run) -> RunSummary | None:
        """Return how the run ended, or None if it has steps left."""
        return integrity.current_outcome(run, self._schedule(run.arm))

    def _schedule(self, arm: str) -> integrity.Validations:
        return self.arm_record(arm).schedule(self.arm(arm))

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self._summary, summary)

    def refresh_summary(self) -> dict[str, Any]:
        """Bring summary.json up to date. If it has changed, remove the outdated report."""
        summary = self.summary()
        with suppress(InputError):  # It may be missing or damaged.
            if summary == read_json(self._summary):
                return summary
        self._remove_report()
        self.write_summary(summary)
        return summary

    def report_files(self) -> list[str]:
        """Return the paths, within the folder, of the files that the last report wrote."""
        with suppress(InputError, KeyError, TypeError):
            names = read_json(self.path / _REPORT_RECORD)["files"]
            return [name for name in names if _REPORT_FILE.fullmatch(name)]
        return []

    def _remove_report(self) -> None:
        """Remove the page, its figures and its tables. Files that the user put there stay."""
        storage.remove(self.report)
        list(storage.map_concurrently(storage.remove, map(self.path.joinpath, self.report_files())))

    def holds_another(self, study: Study) -> bool:
        return self.exists and bool(differences(self.path, self.study(), study))

    def check_accepts(self, study: Study) -> None:
        """Refuse a folder that cannot be written, or holds other files or another study."""
        storage.require_writable(self.path)
        names = storage.names_in(self.path)
        if self.exists:
            if conflicts := differences(self.path, stored_study := self.study(), study):
                heading = f"{self.path} holds a different study. These keys differ:"
                advice = way_out(self.path, stored_study, study)
                raise InputError("\n  ".join([heading, *conflicts]) + f"\n{advice}")
        elif MANIFEST in names and not any(self.path.glob("*/seed-*/checkpoints")):
            self.manifest()  # A run folder whose sweep was killed while it was creating it.
        elif any(name != LOCK and not name.endswith(storage.PARTIAL_SUFFIX) for name in names):
            raise InputError(
                f"{self.path} holds other files, and is not a run folder. "
                "Choose a new or empty folder with --out."
            )

    def unfinished(self, arms: Mapping[str, Arm]) -> list[str]:
        """Return the arms that have a run to train, or shared files that must be written again."""
        stored_arms = self.study().arms if self.exists else {}
        records = self.arm_records()

        def has_steps_left(name: str, seeds: list[int]) -> bool:
            is_unfinished = partial(
                integrity.has_steps_left, validations=records[name].schedule(stored_arms[name])
            )
            return any(
                list(
                    storage.map_concurrently(
                        is_unfinished, (self.run(name, seed) for seed in seeds)
                    )
                )
            )

        return [
            name
            for name, arm in arms.items()
            if name not in stored_arms
            or has_steps_left(name, arm.seeds)
            or is_longer(stored_arms[name], arm)
            or integrity.arm_damage(self.path / name, bool(arm.embedding.edits))
        ]

    def describe(self, description: str) -> None:
        """Update the study's description. If it has changed, remove the outdated report."""
        manifest = self.manifest() if self.exists else {"study": {}}
        if manifest["study"].get("description", description) != description:
            storage.remove(self.report)
            manifest["study"]["description"] = description
            self._write(manifest)

    def leave_token(self) -> str:
        """Write an empty file, and return its name.

        Another host looks for the file, to check that it sees the same folder.
        """
        name = f"{uuid.uuid4().hex}{storage.PARTIAL_SUFFIX}"
        write_file(self.path / name, b"")
        return name

    def require_token(self, name: str) -> None:
        deadline = time.monotonic() + SHARING_SECONDS
        while name not in storage.names_in(self.path):
            if time.monotonic() > deadline:
                raise InputError(
                    f"{self.path} on {platform.node()} is not the folder that the first process "
                    "writes. Give all the same --out, on gs:// or a shared disk."
                )
            time.sleep(0.5)

    def claim(self, records: dict[str, ArmRecord]) -> list[str]:
        """Mark the folder as a run folder, and return which of these arms are new to it."""
        if not storage.exists(self._manifest):
            write_json(
                self._manifest, {"format": FOLDER_FORMAT, "study": {}, "arms": {}, "sweeps": []}
            )
        manifest = self.manifest()
        self.require_same_start(records)
        return [name for name in records if name not in manifest["arms"]]

    def require_same_start(self, records: dict[str, ArmRecord]) -> None:
        """Refuse an arm that was begun with another optimiser, loss, base or array of edits."""
        manifest = self.manifest()
        started = manifest["arms"]
        for name, record in records.items():
            stored = self.arm_record(name, manifest) if name in started else record
            fingerprints = {
                "optimiser": (stored.optimizer_fingerprint, record.optimizer_fingerprint),
                "loss": (stored.loss_fingerprint, record.loss_fingerprint),
            }
            for kind, (before, now) in fingerprints.items():
                if not np.allclose(before or 0, now or 0, rtol=_FINGERPRINT_TOLERANCE, atol=0):
                    raise InputError(
                        f"Arm {name} of {self.path} was begun with another {kind} than the one "
                        "given. Give that one, or choose another folder."
                    )
            if replace(stored, total_steps=record.total_steps) != record:
                raise InputError(
                    f"Arm {name} of {self.path} was started from another tokenizer, config or "
                    "weights than model.base has now, or from another array in its edits. Restore "
                    "them, or choose another folder with --out."
                )

    def record_sweep(
        self, study: Study, records: dict[str, ArmRecord], sweep: dict[str, Any]
    ) -> None:
        """Record a sweep and its arms in the manifest.

        From then on, the arms belong to the folder, so write their other files first.
        """
        manifest = self.manifest()
        manifest["format"] = FOLDER_FORMAT
        stored_study = self.study() if self.exists else Study("", {})
        for name in records.keys() & stored_study.arms:
            # This comes first, or a kill could leave runs that seem to have stopped early.
            self._reopen(name, study.arms[name], records[name], self.arm_record(name, manifest))
        arms = stored_study.arms | {name: study.arms[name] for name in records}
        # In the study's order, whichever arm was started first: the first is the reference.
        arms = {name: arms[name] for name in study.arms if name in arms} | arms
        points = {name: point for name, point in study.grid_points.items() if name in arms}
        manifest["study"] = Study(
            study.description, arms, stored_study.grid_points | points
        ).to_table()
        manifest["arms"] |= {name: asdict(record) for name, record in records.items()}
        versions = {"jaxfourier": __version__, "python": platform.python_version()}
        versions |= {library: metadata.version(library) for library in _LIBRARIES}
        manifest["sweeps"].append({"versions": versions, **sweep, **provenance()})
        self._write(manifest)

    def group_sizes(self, groups: Sequence[Sequence[str]]) -> dict[str, int]:
        """Return how many runs each run was begun with on these devices, by the run's name.

        That number decides a run's layout, and so its rounding. Runs that have none yet are
        recorded under the latest sweep.

        Args:
            groups: The names of the runs that will train, for each compiled program.
        """
        manifest = self.manifest()
        latest = manifest["sweeps"][-1]
        on_same_devices = [
            sweep for sweep in manifest["sweeps"] if sweep.get("devices") == latest["devices"]
        ]
        earlier = [group for sweep in on_same_devices for group in sweep.get("groups", ())]
        known = {name for group in earlier for name in group}
        new = [[name for name in group if name not in known] for group in groups]
        if any(new):
            latest["groups"] = list(filter(None, new))
            write_json(self._manifest, manifest)
        return {name: len(group) for group in (*earlier, *new) for name in group}

    def _reopen(self, name: str, arm: Arm, record: ArmRecord, stored: ArmRecord) -> None:
        """Mark as unfinished the runs that ended only because their arm was shorter."""

        def reopen(run: Run) -> None:
            if run.has_ended and integrity.has_steps_left(run, record.schedule(arm)):
                outcome = integrity.outcome_of(run)
                assert outcome
                run.checkpoints.keep_for_good(outcome.step)  # Published figures may rest on it.
                storage.remove(run.outcome_file)

        if stored.total_steps < record.total_steps:
            self._remove_report()
        list(storage.map_concurrently(reopen, (self.run(name, seed) for seed in arm.seeds)))

    def _write(self, manifest: dict[str, Any]) -> None:
        write_file(self._study, tomli_w.dumps(manifest["study"]))
        write_json(self._manifest, manifest)
