"""Builds the weights that an arm's runs start from."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxfourier.config.settings import Arm
from jaxfourier.errors import InputError
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.embedding.edits import (
    UNTIED_HEAD,
    EditEffect,
    EditScope,
    apply_edits,
    read_array,
)
from jaxfourier.models.embedding.initial import random_embedding, reduce_by_pca, require_pca_width
from jaxfourier.models.hf.pretrained import Pretrained
from jaxfourier.models.weights import (
    EMBEDDING,
    HEAD,
    HEAD_BIAS,
    Weights,
    random_head,
    random_weights,
    weight_shapes,
)
from jaxfourier.runs.lineage.parents import BASE, SOURCE, Parent, matching_numbers
from jaxfourier.runs.loading import whole_weights
from jaxfourier.tasks.dataset import Dataset
from jaxfourier.training.setup.bases import Base
from jaxfourier.training.setup.data_loader import DataLoader

Embedding = Float[np.ndarray, "vocabulary width"]
Tokens = Int[np.ndarray, " tokens"]


class Shared(dict[tuple[Any, ...], Any]):
    """A cache for what most arms share, such as their base model, task and embedding."""

    def once(self, key: tuple[Any, ...], build: Callable[[], Any]) -> Any:
        if key not in self:
            self[key] = build()
        return self[key]


class InitialWeights:
    def __init__(
        self,
        settings: Arm,
        base: Base,
        config: TransformerConfig,
        loader: DataLoader,
        scope: EditScope,
        shared: Shared,
        parents: Callable[[], dict[str, Parent]],
    ) -> None:
        """Read any Hugging Face model now. A parent run is read only when a seed starts."""
        if base.unreachable:
            raise base.unreachable
        self._settings, self._config, self._loader = settings, config, loader
        self._parents = parents
        self._scope = scope
        self._body = body = base.model if settings.model.weights == "pretrained" else None
        self.embedding: Embedding | None = None
        """The embedding that all seeds start from, or None if each seed has its own."""
        self.digest: str | None = None
        if (source := base.embedding_model) and settings.needs_pretrained:
            full = shared.once((source, "embedding"), source.embedding)
            self.digest = _digest_of(source, body, shared)
            tokens = pca_tokens(loader.dataset).tobytes()
            key = source, tokens, config.width, settings.embedding_source, body
            self.embedding = shared.once(key, lambda: self._embedding_from(full))
        self._arrays = _edit_arrays(settings, scope, config.width)
        if self._arrays:
            content = b"".join(array.tobytes() for array in self._arrays.values())
            self.digest = hashlib.sha256((self.digest or "").encode() + content).hexdigest()

    @cached_property
    def edit_effects(self) -> list[EditEffect]:
        """The effects of the embedding edits on the first seed."""
        return self.token_rows(self._settings.seeds[0])[1] if self._settings.embedding.edits else []

    def of_seed(self, seed: int) -> Weights:
        loader = self._loader
        inherited = self._inherited(seed)
        if self._body:
            weights = self._body.body()
        elif self._settings.model.weights == "pretrained":
            weights = dict(inherited)
        else:
            std = self._settings.model.init_std
            is_modular = bool(self._settings.task.modulus)
            weights = random_weights(self._config, seed, std, is_modular)
        weights |= self._token_rows(seed, inherited)[0]
        # The number encoding may have replaced the base's output layer.
        weights = {name: weights[name] for name in weight_shapes(self._config)}
        for name in weights.keys() & {HEAD, HEAD_BIAS}:
            weights[name] = weights[name][loader.head_tokens]
        return weights | {EMBEDDING: weights[EMBEDDING][loader.trained_tokens]}

    def token_rows(self, seed: int) -> tuple[Weights, list[EditEffect]]:
        """Return the whole embedding after its edits, and the effects of those edits.

        The weights include the output layer if the edits change it too.
        """
        return self._token_rows(seed, self._inherited(seed))

    def shared_start(self) -> Weights:
        """Return the initial embedding and output layer, as far as all seeds share them."""
        embedding = {} if self.embedding is None else {EMBEDDING: self.embedding}
        return embedding | (self._body.head() if self._body else {})

    def inherited_start(self, seed: int) -> Weights:
        """Return the initial embedding and output layer, as far as they come from a parent run."""
        inherited = self._inherited(seed)
        rows = self._embedding_from(inherited[EMBEDDING]) if inherited else None
        return ({} if rows is None else {EMBEDDING: rows}) | self._head_in(inherited)

    def _token_rows(self, seed: int, inherited: Weights) -> tuple[Weights, list[EditEffect]]:
        config = self._config
        std = self._settings.model.init_std
        rows = self._embedding_from(inherited[EMBEDDING]) if inherited else self.embedding
        if rows is None:
            rows = random_embedding(config.vocabulary, config.width, seed, std)
        if donor := self._parents().get(SOURCE):
            arm_tokens, donor_tokens = matching_numbers(donor, self._loader.dataset)
            rows = rows.copy()
            rows[arm_tokens] = _weights_of(donor, seed)[EMBEDDING][donor_tokens]
        weights = {EMBEDDING: rows}
        if UNTIED_HEAD in self._scope.tokens:
            head = self._body.head() if self._body else self._head_in(inherited)
            weights |= head or random_head(config, seed, std)
        edits = self._settings.embedding.edits
        return apply_edits(weights, self._scope, edits, self._arrays, seed)

    def _inherited(self, seed: int) -> Weights:
        parent = self._parents().get(BASE)
        return _weights_of(parent, seed) if parent and self._settings.needs_pretrained else {}

    def _head_in(self, inherited: Weights) -> Weights:
        names = {HEAD, HEAD_BIAS} if self._settings.model.weights == "pretrained" else set()
        return {name: inherited[name] for name in inherited.keys() & names}

    def _embedding_from(self, base_embedding: Embedding) -> Embedding | None:
        """Return the embedding that is derived from the base's, or None if it is random.

        If the number rows come from another run, model.weights decides for the other tokens.
        """
        settings = self._settings
        has_donor = settings.embedding.is_from_a_run
        source = settings.model.weights if has_donor else settings.embedding_source
        if source == "pca":
            return reduce_by_pca(
                base_embedding, pca_tokens(self._loader.dataset), self._config.width
            )
        return base_embedding if source == "pretrained" else None


def check_embedding(
    arm: Arm, base: Base, config: TransformerConfig, dataset: Dataset, scope: EditScope
) -> None:
    """Raise the errors of `InitialWeights` that can be found without reading any weights."""
    name = arm.embedding.base or arm.model.base
    width = base.embedding_width
    is_kept = arm.embedding.is_from_a_run and arm.model.weights == "pretrained"
    if (arm.embedding_source == "pretrained" or is_kept) and config.width != width:
        advice = ' Or set embedding.source = "pca" to reduce it.' if config.width < width else ""
        raise InputError(
            f"the embedding of {name} has width {width}, and model.width is {config.width}. Give "
            f"the model that width.{advice}"
        )
    if arm.embedding_source == "pca":
        require_pca_width(config.width, len(pca_tokens(dataset)), width)
    has_own_head = not config.tied_head or config.head_bias
    if arm.embedding.base and arm.model.weights == "pretrained" and has_own_head:
        raise InputError(
            f"the output layer of {arm.model.base} is for its own tokens, not for those of "
            'embedding.base. Set model.weights = "random".'
        )
    if arm.embedding.edits:
        _try_edits(arm, scope, config.width)


def _try_edits(arm: Arm, scope: EditScope, width: int) -> None:
    """Apply the edits to random rows, which shows whether they can work together."""
    ends = np.cumsum([len(ids) for ids in scope.tokens.values()])
    tokens = dict(zip(scope.tokens, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
    rows = random_embedding(int(ends[-1]), width, seed=0, std=1.0)
    arrays = _edit_arrays(arm, scope, width)
    stand_in = {EMBEDDING: rows, HEAD: rows}
    apply_edits(stand_in, replace(scope, tokens=tokens), arm.embedding.edits, arrays, seed=0)


def _edit_arrays(arm: Arm, scope: EditScope, width: int) -> dict[str, np.ndarray]:
    count = max(map(len, scope.tokens.values()), default=0)
    names = (edit.array for edit in arm.embedding.edits if edit.array)
    return {name: read_array(name, count, width) for name in names}


def _digest_of(embedding: Pretrained, body: Pretrained | None, shared: Shared) -> str:
    """Return a hash of the pre-trained weights that an arm reads."""

    def digest(model: Pretrained, with_body: bool) -> str:
        return shared.once((model, "hash", with_body), lambda: model.digest(with_body))

    if body is None or body is embedding:
        return digest(embedding, with_body=body is not None)
    return hashlib.sha256((digest(embedding, False) + digest(body, True)).encode()).hexdigest()


def pca_tokens(dataset: Dataset) -> Tokens:
    return np.union1d(dataset.tokenizer.plain.number_ids, dataset.token_ids)


def _weights_of(parent: Parent, seed: int) -> Weights:
    assert parent.folder
    return whole_weights(parent.folder, *parent.checkpoint_for(seed))
