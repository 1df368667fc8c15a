"""Loads a Hugging Face model as the transformer's config, tokenizer and weights."""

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

# This key of config.json marks an exported run. The claims about pre-trained models do not apply
# to such a model.
FROM_A_RUN = "trained_by_jaxfourier"
_LOG_EVERY_BYTES = 2**31
_ADAPTER_KEY = re.compile(r"\.(lora_\w+|base_layer)\.")
_QUANTISATION_KEY = re.compile(
    r"\.(qweight|qzeros|scales|absmax|SCB|weight_(scale|packed)\w*|_packed_params)\b"
)

logger = logging.getLogger(__name__)


class Pretrained:
    """A Hugging Face model.

    The config is read immediately. The tokenizer and the weights are read when they are first used.
    """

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
        export_keys = "model_type", *TOKEN_IDS, *self._family.dropouts
        self._export_settings = {key: resolved.get(key) for key in export_keys}
        self.start = "other" if content.get(FROM_A_RUN) else "prompted"
        self.content: dict[str, Any] = content
        """The content of the model's config.json."""

    @property
    def dropout(self) -> float:
        """Return the dropout rate of the modules' outputs, or else that of attention.

        The attention rate is used for a family that has no other dropout.
        """
        return float(self._export_settings[self._family.dropouts[-1]] or 0)

    @property
    def hub_commit(self) -> str | None:
        """Return the hub commit that the name and revision resolved to, or None for a folder."""
        with suppress(HFValidationError):
            config_path = try_to_load_from_cache(self.name, "config.json", revision=self._revision)
            if isinstance(config_path, str) and not os.path.isdir(self.name):
                return os.path.basename(os.path.dirname(config_path))
        return None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return resolved_tokenizer(self._repository, self._export_settings, self.config.vocabulary)

    def stream(self, dtype: str = "float32") -> Iterator[tuple[str, np.ndarray]]:
        """Yield every weight with its name. Only one stored tensor is in memory at a time."""
        table = self._key_table
        self._check_tied_head()
        item_bytes = np.dtype(dtype).itemsize
        total_bytes = item_bytes * sum(math.prod(stored.shape) for stored in table.values())
        read_bytes = 0
        for key, stored in table.items():
            yield from stored.split(self._tensors.read(key, dtype)).items()
            previous_bytes = read_bytes
            read_bytes += item_bytes * math.prod(stored.shape)
            if previous_bytes // _LOG_EVERY_BYTES < read_bytes // _LOG_EVERY_BYTES:
                logger.info(
                    "Loading %s: %.1f of %.1f GB", self.name, read_bytes / 1e9, total_bytes / 1e9
                )

    def embedding(self) -> Float[np.ndarray, "vocabulary width"]:
        self._check_tied_head()
        return self._tensors.read(self._embedding_key)

    def body(self) -> Weights:
        """Return every weight except the token embedding."""
        return self._read([key for key in self._key_table if key != self._embedding_key])

    def head(self) -> Weights:
        """Return the weights of the output layer that it does not share with the embedding."""
        return self._read(
            [key for key, entry in self._key_table.items() if entry.names[0] in (HEAD, HEAD_BIAS)]
        )

    def digest(self, with_body: bool) -> str:
        """Return a hash of all weights, or of the embedding alone if `with_body` is false.

        Reading the weights also checks that their values are finite.
        """
        digest = hashlib.sha256()
        for key in sorted(self._key_table, key=lambda key: self._key_table[key].names):
            if with_body or key == self._embedding_key:
                digest.update(self._tensors.read(key).data)
        return digest.hexdigest()

    def _read(self, keys: list[str]) -> Weights:
        weights_by_tensor = (self._key_table[key].split(self._tensors.read(key)) for key in keys)
        return {name: weight for weights in weights_by_tensor for name, weight in weights.items()}

    def _check_tied_head(self) -> None:
        embedding_key = self._embedding_key
        head_key = self._tied_head_key
        if head_key and head_key != embedding_key:
            copies = self._tensors.read(head_key, None), self._tensors.read(embedding_key, None)
            if not np.array_equal(*copies):
                raise InputError(
                    f"{self.name} ties its head to the embedding, but {head_key} differs from "
                    f"{embedding_key}. If the model was trained with its own head, set "
                    '"tie_word_embeddings": false in its config.json. Otherwise, remove '
                    f"{head_key} from the weights."
                )

    @cached_property
    def _tensors(self) -> Tensors:
        return Tensors(self.name, weight_files(self._repository))

    @cached_property
    def _embedding_key(self) -> str:
        return next(key for key, stored in self._key_table.items() if stored.names == (EMBEDDING,))

    @cached_property
    def _tied_head_key(self) -> str | None:
        keys = self._tensors.shapes if self.config.tied_head else ()
        head_keys = (key for key in keys if self._family.short_key(key) == f"{HEAD_MODULE}.weight")
        return next(head_keys, None)

    @cached_property
    def _key_table(self) -> dict[str, Stored]:
        """Return the weights that each stored tensor holds, by the tensor's key.

        If the tensors do not match the config, the error lists every mismatch. None is skipped.
        """
        family, shapes = self._family, self._tensors.shapes
        if key := next(filter(_ADAPTER_KEY.search, shapes), None):
            raise InputError(f"{self.name} holds an unmerged adapter ({key}). {MERGE_ADAPTER}")
        if key := next(filter(_QUANTISATION_KEY.search, shapes), None):
            raise InputError(f"{self.name} is quantised ({key}). {UNQUANTISED}")
        expected = {
            family.short_key(key): entry for key, entry in family.key_table(self.config).items()
        }
        buffers = family.buffer_keys(self.config)
        matched = {}
        problems = []
        for key in shapes:
            # Pop the entry, so that a second spelling of the same key is reported as unknown.
            if stored := expected.pop(family.short_key(key), None):
                matched[key] = stored
            elif key != self._tied_head_key and family.short_key(key) not in buffers:
                problems.append(f"unknown key {key}")
        for key, stored in expected.items():
            # Some checkpoints store a tied embedding only under the key of the output layer.
            if stored.names == (EMBEDDING,) and self._tied_head_key:
                matched[self._tied_head_key] = stored
            else:
                problems.append(f"missing key {key}")
        for key, stored in matched.items():
            if shapes[key] != stored.shape:
                problems.append(f"{key} has shape {shapes[key]}, not {stored.shape}")
        if problems:
            heading = f"The weights of {self.name} do not match its config.json:"
            raise InputError("\n  ".join([heading, *problems]))
        return matched
