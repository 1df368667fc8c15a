"""The keys of an arm, with their defaults and limits. docs/study.md explains each."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

BUILTIN_BASE = "builtin"
PAPER_MAX_OPERAND = 260
MAX_DEVICES = 16_384

Seed = Annotated[int, Field(ge=0, lt=2**31)]
Operand = Annotated[int, Field(ge=0, le=2_000)]
Share = Annotated[float, Field(gt=0, lt=1)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(max_length=10_000)]
TaskName = Literal["addition", "rpn", "multiplication"]
Head = Literal["vocabulary", "numbers"]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class SplitSettings(_Table):
    by: Literal["random", "operands", "range"] = "random"
    validation: Share = 0.1
    test: Share = 0.1
    held_out: list[Operand] | None = Field(default=None, min_length=1)
    train_fraction: float = Field(default=1.0, gt=0, le=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.validation + self.test >= 1:
            raise ValueError("validation + test must be below 1, to leave pairs for training")
        if self.held_out and self.by == "random":
            raise ValueError('held_out needs by = "operands" or by = "range"')
        held_out = self.held_out
        if held_out and self.by == "range" and (len(held_out) != 2 or held_out[0] > held_out[1]):
            raise ValueError('with by = "range", held_out is [first, last]')
        return self


class TaskSettings(_Table):
    name: TaskName = "addition"
    templates: list[Text] | None = Field(default=None, min_length=1, max_length=1_000)
    suffix: Text = ""
    min_operand: Operand = 0
    max_operand: Operand = PAPER_MAX_OPERAND
    data_seed: Seed = 0
    split: SplitSettings = SplitSettings()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_operand >= self.max_operand:
            raise ValueError("min_operand must be below max_operand")
        for template in self.templates or ():
            if "{a}" not in template or "{b}" not in template:
                raise ValueError(f"templates need both {{a}} and {{b}}, unlike {template!r}")
        for operand in self.split.held_out or ():
            if not self.min_operand <= operand <= self.max_operand:
                raise ValueError(
                    f"split.held_out has {operand}, outside the operands "
                    f"{self.min_operand}..{self.max_operand}"
                )
        return self


class ModelSettings(_Table):
    base: str = Field(default="openai-community/gpt2", min_length=1)
    revision: str | None = None
    weights: Literal["random", "pretrained"] = "random"
    width: int | None = Field(default=None, ge=1, le=32_768)
    layers: int | None = Field(default=None, ge=1, le=256)
    heads: int | None = Field(default=None, ge=1, le=512)
    context: int | None = Field(default=None, ge=1, le=65_536)
    init_std: float = Field(default=0.02, gt=0)


class EmbeddingSettings(_Table):
    source: Literal["random", "pretrained", "pca"] | None = None
    frozen: bool = False


class TrainSettings(_Table):
    epochs: int = Field(default=10, ge=1, le=1_000_000)
    batch_size: int = Field(default=16, ge=1, le=65_536)
    lr: float = Field(default=1e-4, gt=0)
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup_steps: int = Field(default=0, ge=0)
    weight_decay: float = Field(default=0.01, ge=0)
    betas: list[Rate] = Field(default=[0.9, 0.999], min_length=2, max_length=2)
    eps: float = Field(default=1e-8, gt=0)
    clip_norm: float = Field(default=0.0, ge=0)
    dropout: Rate = 0.0
    head: Head = "vocabulary"
    pack: bool = True
    precision: Literal["float32", "bfloat16"] = "float32"
    eval_every_steps: int | None = Field(default=None, ge=1)


class CheckpointSettings(_Table):
    every_minutes: float = Field(default=10.0, ge=0)
    keep_every_steps: int | None = Field(default=None, ge=1)


class LayoutSettings(_Table):
    """These change no result beyond rounding, so a run may resume under others."""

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
        return self.embedding.source or self.model.weights

    @property
    def needs_pretrained(self) -> bool:
        return self.model.weights == "pretrained" or self.embedding_source != "random"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError(f"seeds has a repeated entry: {self.seeds}")
        if self.model.base == BUILTIN_BASE and self.needs_pretrained:
            raise ValueError(
                f'model.base = "{BUILTIN_BASE}" has no pre-trained weights: make model.weights '
                'and embedding.source "random", or name a Hugging Face model'
            )
        return self
