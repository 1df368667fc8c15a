"""An arm that is ready to train: its outline, and the weights that it starts from."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxfourier.models.embeddings import random_embedding, reduce_by_pca
from jaxfourier.models.hf.pretrained import Pretrained
from jaxfourier.models.weights import EMBEDDING, HEAD, HEAD_BIAS, Weights, random_weights
from jaxfourier.runs.folder import ArmRecord
from jaxfourier.settings import Arm
from jaxfourier.tasks.tokenizer import Tokenizer
from jaxfourier.training.feed import Feed
from jaxfourier.training.layout import Work
from jaxfourier.training.outlines import Outline, Shared, blaming
from jaxfourier.training.schedule import decay_factor
from jaxfourier.training.step import Recipe


@dataclass(frozen=True, eq=False)
class PreparedArm:
    name: str
    settings: Arm
    record: ArmRecord
    tokenizer: Tokenizer
    work: Work
    embedding: Float[np.ndarray, "vocabulary width"] | None
    """None where each seed draws its own."""
    body: Pretrained | None

    @property
    def feed(self) -> Feed:
        return self.work.feed

    @property
    def recipe(self) -> Recipe:
        return self.work.recipe

    def initial_weights(self, seed: int) -> Weights:
        config, std = self.record.decoder, self.settings.model.init_std
        embedding = self.embedding
        if embedding is None:
            embedding = random_embedding(config.vocabulary, config.width, seed, std)
        weights = self.body.body() if self.body else random_weights(config, seed, std)
        for name in weights.keys() & {HEAD, HEAD_BIAS}:
            weights[name] = weights[name][self.feed.head_tokens]
        return weights | {EMBEDDING: embedding[self.feed.trained_tokens]}

    def shared_start(self) -> Weights:
        """The weights with a row for each token that all seeds start from."""
        embedding = {} if self.embedding is None else {EMBEDDING: self.embedding}
        return embedding | (self.body.head() if self.body else {})

    def untrained_row_scale(self, step: int) -> float:
        return decay_factor(self.settings.train, self.record.total_steps, step)


def prepare_arms(outlines: list[Outline]) -> list[PreparedArm]:
    shared, prepared = Shared(), []
    for outline in outlines:
        with blaming(outline.name):
            prepared.append(_prepare(outline, shared))
    return prepared


def _prepare(outline: Outline, shared: Shared) -> PreparedArm:
    if outline.base.unreachable:
        raise outline.base.unreachable
    settings, config, feed = outline.settings, outline.config, outline.work.feed
    base, tokenizer = outline.base.model, outline.base.tokenizer
    body = base if settings.model.weights == "pretrained" else None
    embedding, base_hash = None, None
    if base and settings.needs_pretrained:
        full = shared.once((base, "embedding"), base.embedding)
        base_hash = shared.once((base, "hash", body), lambda: base.digest(body is not None))
        if settings.embedding_source == "pretrained":
            embedding = full
        elif settings.embedding_source == "pca":
            tokens = np.union1d(tokenizer.number_ids, feed.task.token_ids())
            embedding = shared.once(
                (base, tokens.tobytes(), config.width),
                lambda: reduce_by_pca(full, tokens, config.width),
            )
    steps = feed.steps_per_epoch, outline.total_steps
    record = ArmRecord(config, feed.task.digest(), base_hash, *steps)
    return PreparedArm(outline.name, settings, record, tokenizer, outline.work, embedding, body)
