"""Defines the settings of an arm, with their defaults and limits. docs/study.md explains each."""

import difflib
import json
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

BUILTIN_BASE = "builtin"
GROKKING_BASE = "grokking"
# Each tracker, and the module that it needs.
TRACKERS = {"tensorboard": "tensorboardX", "wandb": "wandb"}
BUILTIN_BASES = {BUILTIN_BASE, GROKKING_BASE}
GROKKING_WIDTH = 128
PAPER_MAX_OPERAND = 260
MAX_MODULUS = 1_000
MAX_CUSTOM_OPERAND = 1_000
MAX_DIGITS = 30
MAX_EXAMPLES = 2_000_000
OPERAND_NAMES = "abcdefgh"
MAX_CLASSES = 10_000
FILES = "files"
"""The name of a task that has `files`."""
GENERATING_KEYS = (
    *("modulus", "templates", "suffix", "min_operand", "max_operand", "answers", "symmetric"),
    *("digits", "examples", "operands"),
)
"""The keys of a task that say how its problems are generated, which a task with files has not."""
DEFAULT_SEPARATOR = "="
MAX_BATCH_SIZE = 65_536
MAX_DEVICES = 16_384
MODULAR_TEMPLATE = "{a} {b} ="
DEFAULT_BASE = "openai-community/gpt2"
EMBEDDING_SOURCES = ("random", "pretrained", "pca")
MODULUS_AND_BASE = (
    f'task.modulus and model.base = "{GROKKING_BASE}" go together: set both or neither'
)
SIBLING = "arms."
"""The prefix of a parent's name, if the parent is an arm of the same study."""
CUSTOM = "custom"
"""The value of train.optimizer or train.loss that selects a function given by the user."""
CUSTOM_KEYS = ("optimizer", "loss")
ARCHITECTURE_KEYS = (
    *("width", "layers", "heads", "context", "mlp_width"),
    *("positions", "norm", "activation", "gated_mlp", "tied_head"),
)
"""The keys of `model` that change the base's architecture."""
_ADAMW_KEYS: dict[str, Any] = {"weight_decay": 0.01, "betas": [0.9, 0.999], "eps": 1e-8}
# The keys that each optimiser reads, with their defaults. Any other optimiser reads AdamW's keys.
OPTIMIZER_KEYS: dict[str, dict[str, Any]] = {
    "sgd": {"weight_decay": 0.01, "momentum": 0.0},
    "muon": _ADAMW_KEYS | {"momentum": 0.95},
    "lion": {"weight_decay": 0.01, "betas": [0.9, 0.99]},
    "adafactor": {"weight_decay": 0.01},
    CUSTOM: {},
}

Seed = Annotated[int, Field(ge=0, lt=2**31)]
Operand = Annotated[int, Field(ge=0, le=2_000)]
Share = Annotated[float, Field(gt=0, lt=1)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(max_length=10_000)]
FileName = Annotated[str, Field(min_length=1, max_length=10_000)]
Digest = Annotated[str, Field(pattern="^[0-9a-f]{1,64}$")]
Order = Literal["ascending", "either", "both"]
Head = Literal["vocabulary", "numbers"]
Loss = Literal["cross-entropy", "stablemax", "custom"]
Activation = Literal["gelu_tanh", "gelu", "relu", "silu"]
Norm = Literal["layer", "rms", "none"]
Positions = Literal["learned", "rotary", "none"]
LossOn = Literal["answer", "sequence"]
PrecisionName = Literal["float32", "tensorfloat32", "mixed", "bfloat16"]
Periods = Annotated[list[Annotated[float, Field(ge=2)]], Field(min_length=1, max_length=1_000)]
Band = str | Periods


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, table: Any) -> Any:
        """Fill in the defaults. A key set to None counts as unset.

        An unknown key is kept even if it is None, so that validation refuses it.
        """
        if not isinstance(table, dict):
            return table
        known = cls.model_fields
        values = {
            key: value for key, value in table.items() if value is not None or key not in known
        }
        return cls._defaults_for(values) | values

    @classmethod
    def _defaults_for(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Return the defaults that depend on the values of other keys."""
        return {}

    def _non_default_keys(self, *keys: str) -> list[str]:
        """Return those of `keys` whose value differs from the default.

        Whether a key is present says nothing, because a saved study lists every key.
        """
        return [key for key in keys if getattr(self, key) != type(self).model_fields[key].default]


class SplitSettings(_Table):
    by: Literal["random", "operands", "range", "length"] = "random"
    train: Share | None = None
    validation: Share = 0.1
    test: Share = 0.1
    held_out: list[Operand] | None = Field(default=None, min_length=1)
    train_fraction: float = Field(default=1.0, gt=0, le=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.train is not None:
            if conflicting := self._non_default_keys("by", "test", "train_fraction"):
                raise ValueError(
                    "train is a random share of all pairs, and the test takes what validation "
                    f"leaves, so {conflicting[0]} does not apply. Change train instead, or leave "
                    "it out"
                )
            if self.train + self.validation >= 1:
                raise ValueError("train + validation must be below 1, to leave pairs for the test")
        elif self.validation + self.test >= 1:
            raise ValueError("validation + test must be below 1, to leave pairs for training")
        if self.held_out and self.by == "random":
            raise ValueError('held_out needs by = "operands", "range" or "length"')
        held_out = self.held_out
        if held_out and self.by == "range" and (len(held_out) != 2 or held_out[0] > held_out[1]):
            raise ValueError('with by = "range", held_out is [first, last]')
        return self


class _BySplit(_Table):
    @property
    def by_split(self) -> dict[str, str]:
        return self.model_dump(exclude_none=True)


class FileSettings(_BySplit):
    train: FileName
    validation: FileName | None = None
    test: FileName | None = None


class FileDigests(_BySplit):
    train: Digest | None = None
    validation: Digest | None = None
    test: Digest | None = None


class ColumnSettings(_Table):
    prompt: Text | None = None
    answer: Text | None = None
    corrupt_prompt: Text | None = None
    corrupt_answer: Text | None = None
    split: Text | None = None


class TaskSettings(_Table):
    name: Text = "addition"
    """The name of the task. Its entry in the table of tasks checks the other settings."""
    modulus: int | None = Field(default=None, ge=3, le=MAX_MODULUS)
    templates: list[Text] | None = Field(default=None, min_length=1, max_length=1_000)
    suffix: Text = ""
    min_operand: Operand = 0
    max_operand: Operand = PAPER_MAX_OPERAND
    order: Order | None = "either"
    """The order of the operands. It is None for a modular task or a table of answers.

    Those tasks hold every ordered pair.
    """
    answers: str | None = Field(default=None, max_length=3_000_000)
    symmetric: bool = False
    """Whether the pairs (a, b) and (b, a) of a table of answers go into the same split."""
    digits: int | None = Field(default=None, ge=1, le=MAX_DIGITS)
    examples: int | None = Field(default=None, ge=3, le=MAX_EXAMPLES)
    number_tokens: int | str | None = None
    """How numbers are divided into tokens. If None, an answer is one token with no end marker."""
    reverse_answer: bool = False
    data_seed: Seed = 0
    split: SplitSettings = SplitSettings()
    operands: int = Field(default=2, ge=2, le=len(OPERAND_NAMES))
    """The number of operands. Their values are `operand_range`."""
    files: FileSettings | None = None
    file_digests: FileDigests | None = None
    """The digest of each file. It is filled in when a study is read."""
    columns: ColumnSettings | None = None
    separator: str | None = Field(default=None, min_length=1, max_length=100)
    classes: list[Text] | None = Field(default=None, min_length=2, max_length=MAX_CLASSES)

    @classmethod
    def _defaults_for(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("files"):
            is_reversed = values.get("reverse_answer") is True
            notation = {"number_tokens": "tokenizer"} if is_reversed else {}
            return {"name": FILES, "order": None} | notation
        if values.get("modulus") or values.get("answers"):
            return {"order": None}
        if values.get("digits"):
            return {"number_tokens": "tokenizer"}
        count = values.get("operands")
        if type(count) is int and count > 2:
            if values.get("name") == "multiplication":  # Few such products are a single token.
                return {"number_tokens": "tokenizer"}
            return {"max_operand": 2 * PAPER_MAX_OPERAND // count}  # The paper's largest sum.
        # A negative difference is not a single token.
        needs_ascending_order = values.get("name") == "subtraction" and not values.get(
            "number_tokens"
        )
        return {"order": "ascending"} if needs_ascending_order else {}

    @field_validator("number_tokens", mode="before")
    @classmethod
    def _check_number_tokens(cls, value: Any) -> Any:
        # Pydantic would give one error for each half of the union. ENCODINGS checks the value.
        if type(value) not in (int, str):
            raise ValueError(f"should be a name or a number of digits; got {value!r:.80}")
        return value

    @field_validator("files", mode="before")
    @classmethod
    def _as_table(cls, files: Any) -> Any:
        return {"train": files} if isinstance(files, str) else files

    @property
    def is_sampled(self) -> bool:
        """Whether the problems are a sample, because there are too many to list them all."""
        return bool(self.digits) or self.operands > 2

    @property
    def is_of_pairs(self) -> bool:
        """Whether the problems are generated from two operands, which then identify each one."""
        return not self.files and self.operands == 2

    @property
    def operand_range(self) -> range:
        return (
            range(self.modulus) if self.modulus else range(self.min_operand, self.max_operand + 1)
        )

    @property
    def modular_words(self) -> list[str]:
        """Return the tokens of the template of a modular task, which has only one template."""
        return (self.templates or [MODULAR_TEMPLATE])[0].replace("=", " = ").split()

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_files()
        self._check_operand_count()
        if self.min_operand >= self.max_operand:
            raise ValueError("min_operand must be below max_operand")
        for template in self.templates or ():
            if "{a}" not in template or "{b}" not in template:
                raise ValueError(f"templates need both {{a}} and {{b}}, unlike {template!r}")
        self._check_digits()
        for operand in self.split.held_out or ():
            if not self.digits and operand not in self.operand_range:
                raise ValueError(
                    f"split.held_out has {operand}, outside the operands "
                    f"{self.operand_range[0]}..{self.operand_range[-1]}"
                )
        if self.order and (self.modulus or self.answers):
            raise ValueError(
                "order does not apply to a modular or a custom task, which has every ordered "
                "pair. Leave it out"
            )
        if self.symmetric and not self.answers:
            raise ValueError("symmetric is for a custom task's table of answers. Leave it out")
        if self.modulus:
            self._check_modular()
        return self

    def _check_files(self) -> None:
        if not self.files:
            if self.name == FILES:
                raise ValueError(f'name = "{FILES}" needs files, the path of the problems')
            if keys := self._non_default_keys("file_digests", "columns", "separator", "classes"):
                raise ValueError(f"{keys[0]} goes with files. Set that, or leave it out")
            return
        conflicting = self._non_default_keys(*GENERATING_KEYS)
        conflicting += [f"split.{key}" for key in self.split._non_default_keys("by", "train")]
        conflicting += ["order"] * bool(self.order) + ["name"] * (self.name != FILES)
        if conflicting:
            raise ValueError(
                f"{conflicting[0]} does not apply with files, whose problems are used as they are "
                f"written. Leave it out, or unset it with --set task.{conflicting[0]}=null"
            )
        if self.file_digests and self.file_digests.by_split.keys() - self.files.by_split.keys():
            raise ValueError("file_digests has a split that files lacks. Leave file_digests out")
        if self.classes and self.reverse_answer:
            raise ValueError("reverse_answer does not apply with classes, which are one token each")

    def _check_operand_count(self) -> None:
        if self.operands == 2:
            return
        if conflicting := self._non_default_keys("modulus", "answers"):
            raise ValueError(f"with {conflicting[0]}, there are two operands. Leave operands out")
        if self.order == "both":
            raise ValueError('with more than two operands, order is "either" or "ascending"')
        fields = [f"{{{name}}}" for name in OPERAND_NAMES[: self.operands]]
        for template in self.templates or ():
            if not all(field in template for field in fields):
                raise ValueError(f"templates need {', '.join(fields)}, unlike {template!r}")

    def _check_digits(self) -> None:
        if self.reverse_answer and self.number_tokens is None:
            raise ValueError("reverse_answer is for answers of several tokens: set number_tokens")
        if not self.digits:
            if (self.examples and not self.is_sampled) or self.split.by == "length":
                raise ValueError('examples and split.by = "length" go with digits. Set that')
            return
        if conflicting := self._non_default_keys(
            "min_operand", "max_operand", "modulus", "answers"
        ):
            raise ValueError(f"{conflicting[0]} does not apply with digits. Leave one of them out")
        if self.split.by in ("operands", "range"):
            raise ValueError('with digits, split.by is "random" or "length"')
        if any(not 1 <= length <= self.digits for length in self.split.held_out or ()):
            raise ValueError(f"split.held_out names lengths, from 1 to digits = {self.digits}")

    def _check_modular(self) -> None:
        if conflicting := self._non_default_keys(
            "min_operand", "max_operand", "suffix", "number_tokens"
        ):
            raise ValueError(f"{conflicting[0]} does not apply with a modulus. Leave it out")
        operands = sorted(word for word in self.modular_words if word != "=")
        if len(self.templates or ()) > 1 or operands != ["{a}", "{b}"]:
            raise ValueError(
                "with a modulus, there is one template of {a}, {b} and = alone, with spaces "
                f'between them, such as "{MODULAR_TEMPLATE}"'
            )


class ModelSettings(_Table):
    base: str = Field(default=DEFAULT_BASE, min_length=1)
    revision: str | None = None
    step: int | None = Field(default=None, ge=0)
    weights: Literal["random", "pretrained"] = "random"
    width: int | None = Field(default=None, ge=1, le=32_768)
    layers: int | None = Field(default=None, ge=1, le=256)
    heads: int | None = Field(default=None, ge=1, le=512)
    context: int | None = Field(default=None, ge=1, le=65_536)
    mlp_width: int | None = Field(default=None, ge=1, le=262_144)
    positions: Positions | None = None
    norm: Norm | None = None
    activation: Activation | None = None
    gated_mlp: bool | None = None
    tied_head: bool | None = None
    init_std: float = Field(default=0.02, gt=0)
    attention_rate: float = Field(default=1.0, ge=0, le=1)

    @classmethod
    def _defaults_for(cls, values: dict[str, Any]) -> dict[str, Any]:
        width = values.get("width", GROKKING_WIDTH)
        is_grokking = values.get("base") == GROKKING_BASE and isinstance(width, int) and width > 0
        return {"init_std": width**-0.5} if is_grokking else {}


class EmbeddingEdit(_Table):
    remove: Band | None = None
    keep: Band | None = None
    shuffle: Literal[True] | None = None
    match_norms: Literal["start", "equal"] | None = None
    sinusoids: Periods | None = None
    array: str | None = Field(default=None, min_length=1)
    sparing: Band | None = None
    tokens: Literal["both", "bare", "spaced"] = "both"
    restore_norm: bool = True

    @classmethod
    def actions(cls) -> list[str]:
        return [key for key in cls.model_fields if key not in ("sparing", "tokens", "restore_norm")]

    @property
    def action(self) -> str:
        return self._non_default_keys(*self.actions())[0]

    @field_validator("remove", "keep", "sparing", mode="before")
    @classmethod
    def _check_band(cls, band: Any) -> Any:
        # Pydantic would give one error for each half of the union.
        band = [band] if type(band) in (int, float) else band
        is_list = isinstance(band, list) and all(
            type(period) in (int, float) and period >= 2 for period in band
        )
        if band is not None and not (band and (is_list or isinstance(band, str))):
            raise ValueError(
                f'should be "low", "high", "modular" or periods from 2 up; got {band!r:.80}'
            )
        return band

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self._non_default_keys(*self.actions())) != 1:
            raise ValueError(f"each edit has exactly one of {', '.join(self.actions())}")
        if self.sparing and not self.remove:
            raise ValueError("sparing goes with remove")
        return self

    @pydantic.model_serializer
    def _non_default_values(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self._non_default_keys(*type(self).model_fields)}

    def __str__(self) -> str:
        return ", ".join(
            f"{key} = {json.dumps(value)}" for key, value in self._non_default_values().items()
        )


class EmbeddingSettings(_Table):
    base: str | None = Field(default=None, min_length=1)
    source: str | None = Field(default=None, min_length=1)
    step: int | None = Field(default=None, ge=0)
    frozen: bool = False
    edits: list[EmbeddingEdit] = Field(default=[], max_length=100)

    @property
    def is_from_a_run(self) -> bool:
        return self.source not in (None, *EMBEDDING_SOURCES)

    @model_validator(mode="after")
    def _check(self) -> Self:
        close_matches = difflib.get_close_matches(
            (self.source or "").lower(), EMBEDDING_SOURCES, 1, 0.85
        )
        if self.is_from_a_run and close_matches:
            raise ValueError(
                f"there is no source {self.source!r}. Did you mean {close_matches[0]!r}"
            )
        if self.step is not None and not self.is_from_a_run:
            raise ValueError("step is for a source that is a run. Leave it out")
        return self


class GrokfastSettings(_Table):
    alpha: Rate = 0.98
    gain: float = Field(default=2.0, gt=0)


class TrainSettings(_Table):
    epochs: int = Field(default=10, ge=1, le=1_000_000)
    batch_size: int | Literal["full"] = 16
    optimizer: Text = "adamw"
    lr: float = Field(default=1e-4, gt=0)
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup_steps: int = Field(default=0, ge=0)
    weight_decay: float | None = Field(default=None, ge=0)
    betas: list[Rate] | None = Field(default=None, min_length=2, max_length=2)
    eps: float | None = Field(default=None, gt=0)
    momentum: Rate | None = None
    """weight_decay, betas, eps and momentum default to None if the optimiser does not read them."""
    grokfast: GrokfastSettings | None = None
    orthogonal_gradients: bool = False
    loss: Loss = "cross-entropy"
    loss_on: LossOn = "answer"
    freeze: list[Text] = Field(default=[], max_length=1_000)
    clip_norm: float = Field(default=0.0, ge=0)
    dropout: Rate = 0.0
    head: Head = "vocabulary"
    pack: bool = True
    precision: PrecisionName = "float32"
    eval_every_steps: int | None = Field(default=None, ge=1)
    stop_at_accuracy: float | None = Field(default=None, ge=0, le=1)
    stop_after_steps: int = Field(default=0, ge=0)

    @classmethod
    def _defaults_for(cls, values: dict[str, Any]) -> dict[str, Any]:
        return OPTIMIZER_KEYS.get(str(values.get("optimizer")), _ADAMW_KEYS)

    @property
    def ignored_keys(self) -> list[str]:
        """Return the keys that are set although the optimiser does not read them.

        A weight decay of 0 is not listed, because such an optimiser indeed applies no decay.
        """
        optimizer_keys = OPTIMIZER_KEYS.get(self.optimizer, _ADAMW_KEYS)
        values = {"betas": self.betas, "eps": self.eps, "momentum": self.momentum}
        values["weight_decay"] = self.weight_decay or None
        return [
            key for key, value in values.items() if value is not None and key not in optimizer_keys
        ]

    @field_validator("freeze", mode="before")
    @classmethod
    def _as_list(cls, patterns: Any) -> Any:
        return [patterns] if isinstance(patterns, str) else patterns

    @field_validator("batch_size", mode="before")
    @classmethod
    def _check_batch_size(cls, size: Any) -> Any:
        # Pydantic would give one error for each half of the union.
        if size != "full" and not (type(size) is int and 1 <= size <= MAX_BATCH_SIZE):
            raise ValueError(
                f'should be an integer from 1 to {MAX_BATCH_SIZE:,}, or "full"; got {size!r:.80}'
            )
        return size

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.stop_after_steps and self.stop_at_accuracy is None:
            raise ValueError("stop_after_steps counts from stop_at_accuracy, which is not set")
        if self.loss_on == "sequence" and self.head == "numbers":
            raise ValueError(
                'loss_on = "sequence" also predicts the words of a prompt, which head = "numbers" '
                'leaves out of the softmax. Set train.head = "vocabulary"'
            )
        # A saved study lists AdamW's defaults, so an ignored key with that value only warns.
        for key in self.ignored_keys:
            if getattr(self, key) != _ADAMW_KEYS.get(key):
                raise ValueError(
                    f'optimizer = "{self.optimizer}" does not use {key}. Give that key only to '
                    f"the arms that use it, or unset it with --set train.{key}=null"
                )
        return self


class CheckpointSettings(_Table):
    every_minutes: float = Field(default=10.0, ge=0)
    keep_every_steps: int | None = Field(default=None, ge=1)


class LayoutSettings(_Table):
    """How training is divided among the devices.

    These settings change results only by rounding, so a run may resume with different ones.
    """

    data: int | None = Field(default=None, ge=1, le=MAX_DEVICES)
    shard: bool | None = None
    runs_per_device: int | None = Field(default=None, ge=1, le=1_000)
    recompute: bool = False
    accumulate: int = Field(default=1, ge=1, le=65_536)


class Arm(_Table):
    """Every setting of one arm: the study's keys with the arm's overrides applied."""

    seeds: list[Seed] = Field(default=[0], min_length=1, max_length=1_000)
    task: TaskSettings = TaskSettings()
    model: ModelSettings = ModelSettings()
    embedding: EmbeddingSettings = EmbeddingSettings()
    train: TrainSettings = TrainSettings()
    checkpoints: CheckpointSettings = CheckpointSettings()
    layout: LayoutSettings = LayoutSettings()

    @property
    def embedding_source(self) -> str:
        default = "pretrained" if self.embedding.base else self.model.weights
        return self.embedding.source or default

    @property
    def start(self) -> str:
        """Return what the arm starts from, in the terms of the paper's comparisons."""
        if self.embedding.edits:
            return "edited"
        # No other weight's name starts like "embedding", so these patterns match it alone.
        stems = [pattern.rstrip("*") for pattern in self.train.freeze]
        freezes_others = not all(stem and "embedding".startswith(stem) for stem in stems)
        if freezes_others or self.embedding.is_from_a_run:
            return "other"
        has_embedding = self.embedding_source != "random"
        if self.model.weights == "pretrained":
            uses_base_embedding = self.embedding_source == "pretrained" and not self.embedding.base
            return "pretrained" if uses_base_embedding else "other"
        if self.freezes("embedding"):
            return "frozen" if has_embedding else "other"
        return "other" if has_embedding else "scratch"

    @property
    def needs_pretrained(self) -> bool:
        return self.model.weights == "pretrained" or self.embedding_source in ("pretrained", "pca")

    @property
    def needs_base_weights(self) -> bool:
        """Return whether the arm takes any weights from model.base.

        If embedding.base is set, the embedding comes from there instead.
        """
        if self.embedding.base:
            return self.model.weights == "pretrained"
        return self.needs_pretrained

    @property
    def custom_keys(self) -> list[str]:
        """Return the keys of `train` that select a function given by the user."""
        return [key for key in CUSTOM_KEYS if getattr(self.train, key) == CUSTOM]

    @property
    def siblings(self) -> list[str]:
        """Return the names of the arms of the same study that this arm starts from."""
        sources = self.model.base, self.embedding_source
        return [name.removeprefix(SIBLING) for name in sources if name.startswith(SIBLING)]

    def freezes(self, weight: str) -> bool:
        patterns = list(self.train.freeze)
        if self.embedding.frozen:
            patterns.append("embedding")
        return any(fnmatchcase(weight, pattern) for pattern in patterns)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError(f"seeds has a repeated entry: {self.seeds}")
        base = self.model.base
        if base in BUILTIN_BASES and self.needs_base_weights:
            raise ValueError(
                f'model.base = "{base}" has no pre-trained weights: make model.weights '
                'and embedding.source "random", or name a Hugging Face model as model.base or '
                "embedding.base"
            )
        # Any other base may be a run, and can be checked only after it has been opened.
        is_known = base in (*BUILTIN_BASES, DEFAULT_BASE)
        if is_known and (base == GROKKING_BASE) != bool(self.task.modulus):
            raise ValueError(MODULUS_AND_BASE)
        if self.embedding.edits and self.task.modulus:
            raise ValueError("embedding.edits does not apply with a modulus. Leave it out")
        if self.embedding.base and self.task.modulus:
            raise ValueError("embedding.base does not apply with a modulus. Leave it out")
        if not self.task.modulus and self.model.attention_rate != 1:
            raise ValueError(f'model.attention_rate is for model.base = "{GROKKING_BASE}" alone')
        return self
