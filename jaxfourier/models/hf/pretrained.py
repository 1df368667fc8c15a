"""A Hugging Face model as the decoder's config, tokenizer and weights."""

import hashlib
import logging
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from jaxtyping import Float

from jaxfourier.errors import InputError
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.hf.families.family import HEAD_MODULE, Stored
from jaxfourier.models.hf.families.table import family_named, transformer_config
from jaxfourier.models.hf.repository import MERGE_ADAPTER, Repository
from jaxfourier.models.hf.resolving import TOKEN_IDS, resolved_content, resolved_tokenizer
from jaxfourier.models.hf.tensors import UNQUANTISED, Tensors, weight_files
from jaxfourier.models.weights import EMBEDDING, HEAD, HEAD_BIAS, Weights
from jaxfourier.tasks.tokenizer import Tokenizer

# A key of config.json. The claims about pre-trained models do not apply to an exported run.
FROM_A_RUN = "trained_by_jaxfourier"
_LOG_EVERY_BYTES = 2**31
_OF_AN_ADAPTER = re.compile(r"\.(lora_\w+|base_layer)\.")
_OF_QUANTISATION = re.compile(
    r"\.(qweight|qzeros|scales|absmax|SCB|weight_(scale|packed)\w*|_packed_params)\b"
)

logger = logging.getLogger(__name__)


class Pretrained:
    """Reads the config at once, and the tokenizer and weights only when they are asked for."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self._revision = name, revision
        self._repository = Repository(name, revision)
        content = self._repository.config()
        self._family = family_named(name, content)
        if quantisation := content.get("quantization_config"):
            method = quantisation.get("quant_method") if isinstance(quantisation, dict) else None
            raise InputError(f"{name} is quantised ({method or 'see its config'}). {UNQUANTISED}")
        resolved = resolved_content(name, content)
        self.config: TransformerConfig = transformer_config(name, resolved)
        kept = "model_type", *TOKEN_IDS, *self._family.dropouts
        self._passed_on = {key: resolved.get(key) for key in kept}
        self.start = "other" if content.get(FROM_A_RUN) else "prompted"
        self.content: dict[str, Any] = content
        """Its config.json."""

    @property
    def dropout(self) -> float:
        """Its rate for the modules' outputs, or for attention if it has only that."""
        return float(self._passed_on[self._family.dropouts[-1]] or 0)

    @property
    def hub_commit(self) -> str | None:
        """The one that the name and the revision came to. A folder has none."""
        with suppress(HFValidationError):
            config = try_to_load_from_cache(self.name, "config.json", revision=self._revision)
            if isinstance(config, str) and not os.path.isdir(self.name):
                return os.path.basename(os.path.dirname(config))
        return None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return resolved_tokenizer(self._repository, self._passed_on, self.config.vocabulary)

    def stream(self, dtype: str = "float32") -> Iterator[tuple[str, np.ndarray]]:
        """Every weight, with one stored tensor in memory at a time."""
        keys = self._keys
        self._check_tied_copy()
        size = np.dtype(dtype).itemsize
        total, done = size * sum(math.prod(each.shape) for each in keys.values()), 0
        for key, stored in keys.items():
            yield from stored.split(self._tensors.read(key, dtype)).items()
            before, done = done, done + size * math.prod(stored.shape)
            if before // _LOG_EVERY_BYTES < done // _LOG_EVERY_BYTES:
                logger.info("Loading %s: %.1f of %.1f GB", self.name, done / 1e9, total / 1e9)

    def embedding(self) -> Float[np.ndarray, "vocabulary width"]:
        self._check_tied_copy()
        return self._tensors.read(self._embedding_key)

    def body(self) -> Weights:
        """Every weight but the token embedding."""
        return self._read([key for key in self._keys if key != self._embedding_key])

    def head(self) -> Weights:
        """What the head has of its own."""
        return self._read(
            [key for key, entry in self._keys.items() if entry.names[0] in (HEAD, HEAD_BIAS)]
        )

    def digest(self, with_body: bool) -> str:
        """A hash of the embedding or of all weights. Reading them also checks their values."""
        digest = hashlib.sha256()
        for key in sorted(self._keys, key=lambda key: self._keys[key].names):
            if with_body or key == self._embedding_key:
                digest.update(self._tensors.read(key).data)
        return digest.hexdigest()

    def _read(self, keys: list[str]) -> Weights:
        parts = (self._keys[key].split(self._tensors.read(key)) for key in keys)
        return {name: weight for part in parts for name, weight in part.items()}

    def _check_tied_copy(self) -> None:
        key, head = self._embedding_key, self._tied_copy
        if head and head != key:
            copies = self._tensors.read(head, None), self._tensors.read(key, None)
            if not np.array_equal(*copies):
                raise InputError(
                    f"{self.name} ties its head to the embedding, but {head} differs from {key}. "
                    'If the model was trained with its own head, set "tie_word_embeddings": false '
                    f"in its config.json. Otherwise, remove {head} from the weights."
                )

    @cached_property
    def _tensors(self) -> Tensors:
        return Tensors(self.name, weight_files(self._repository))

    @cached_property
    def _embedding_key(self) -> str:
        return next(key for key, stored in self._keys.items() if stored.names == (EMBEDDING,))

    @cached_property
    def _tied_copy(self) -> str | None:
        keys = self._tensors.shapes if self.config.tied_head else ()
        heads = (key for key in keys if self._family.short_key(key) == f"{HEAD_MODULE}.weight")
        return next(heads, None)

    @cached_property
    def _keys(self) -> dict[str, Stored]:
        """What each stored tensor holds. Every mismatch is reported, and none skipped."""
        family, shapes = self._family, self._tensors.shapes
        if key := next(filter(_OF_AN_ADAPTER.search, shapes), None):
            raise InputError(f"{self.name} holds an unmerged adapter ({key}). {MERGE_ADAPTER}")
        if key := next(filter(_OF_QUANTISATION.search, shapes), None):
            raise InputError(f"{self.name} is quantised ({key}). {UNQUANTISED}")
        table = {
            family.short_key(key): entry for key, entry in family.key_table(self.config).items()
        }
        buffers, keys, problems = family.buffer_keys(self.config), {}, []
        for key in shapes:
            # Popping makes a second spelling of one key unknown.
            if stored := table.pop(family.short_key(key), None):
                keys[key] = stored
            elif key != self._tied_copy and family.short_key(key) not in buffers:
                problems.append(f"unknown key {key}")
        for key, stored in table.items():
            if stored.names == (EMBEDDING,) and self._tied_copy:  # Some writers keep only this.
                keys[self._tied_copy] = stored
            else:
                problems.append(f"missing key {key}")
        for key, stored in keys.items():
            if shapes[key] != stored.shape:
                problems.append(f"{key} has shape {shapes[key]}, not {stored.shape}")
        if problems:
            heading = f"The weights of {self.name} do not match its config.json:"
            raise InputError("\n  ".join([heading, *problems]))
        return keys
