"""Reads the token embedding of a Hugging Face model of any architecture."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from jaxfourier.errors import InputError
from jaxfourier.models.hf.repository import Repository
from jaxfourier.models.hf.resolving import resolved_tokenizer
from jaxfourier.models.hf.tensors import Tensors, stored_keys, weight_files
from jaxfourier.tasks.tokenizer import Tokenizer

# The names that architectures give the embedding module, with the most reliable first. The last is
# the output layer, which may be the only stored copy of a tied embedding.
_EMBEDDING_MODULES = (
    *("shared", "wte", "embed_in", "embed_tokens", "word_embeddings", "word_embedding"),
    *("tok_embeddings", "token_embedding", "tokens_embed", "token_embeddings", "embeddings"),
    *("embedding", "w", "lm_head"),
)


def number_rows(
    name: str, revision: str | None
) -> tuple[Float[np.ndarray, "numbers width"], Float[np.ndarray, "spaced width"]]:
    """Return the embedding rows of the bare number tokens, and those of the spaced ones."""
    bare, spaced = token_rows(
        name, revision, lambda tokenizer: [tokenizer.number_ids, tokenizer.spaced_number_ids]
    )
    return bare, spaced


def token_rows(
    name: str, revision: str | None, choose: Callable[[Tokenizer], list[np.ndarray]]
) -> list[np.ndarray]:
    """Return the embedding rows of each list of token ids that `choose` finds in the tokenizer.

    Only the shard that holds the embedding is downloaded.
    """
    repository = Repository(name, revision)
    is_tied = repository.config().get("tie_word_embeddings", True)
    ids = choose(resolved_tokenizer(repository, {}))
    key = _embedding_key(
        name, stored_keys(repository), _EMBEDDING_MODULES if is_tied else _EMBEDDING_MODULES[:-1]
    )
    tensors = Tensors(name, weight_files(repository, key))
    shape = tensors.shapes.get(key, ())
    if len(shape) != 2 or shape[0] <= np.concatenate(ids).max():
        raise InputError(
            f"{key} of {name} has shape {shape}, so it lacks rows for the tokenizer's numbers. "
            "The two do not belong together."
        )
    embedding = tensors.read(key, None)
    return [embedding[rows].astype(np.float32) for rows in ids]


def _embedding_key(name: str, keys: list[str], modules: tuple[str, ...]) -> str:
    for module in modules:
        if matches := [key for key in keys if key.split(".")[-2:] == [module, "weight"]]:
            # An encoder and a decoder may each have an embedding. The encoder's reads the input.
            return min(matches, key=lambda key: ("decoder" in key, len(key), key))
    raise InputError(
        f"{name} has no token embedding that can be recognised by its key. Known: "
        f"{', '.join(f'{module}.weight' for module in modules)}."
    )
