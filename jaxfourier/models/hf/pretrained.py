"""A Hugging Face model as the decoder's config, tokenizer and weights."""

import hashlib
from functools import cached_property
from operator import itemgetter

import numpy as np
from jaxtyping import Float
from pydantic import ValidationError

from jaxfourier.errors import InputError
from jaxfourier.models.config import DecoderConfig
from jaxfourier.models.hf import gpt2
from jaxfourier.models.hf.repository import Repository
from jaxfourier.models.hf.tensors import Tensors, weight_files
from jaxfourier.models.weights import EMBEDDING, Weights, weight_shapes
from jaxfourier.tasks.tokenizer import Tokenizer

FAMILIES = {"gpt2": gpt2}


class Pretrained:
    """Reads the config at once, and the tokenizer and weights only when they are asked for."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self._repository = Repository(name, revision)
        content = self._repository.read_json("config.json")
        if content is None:
            raise InputError(f"{name} has no config.json, so it is not a Hugging Face model.")
        if (family := str(content.get("model_type"))) not in FAMILIES:
            raise InputError(
                f"{name} has model_type {family!r}. Supported: {', '.join(FAMILIES)}, such as "
                "openai-community/gpt2 and distilbert/distilgpt2."
            )
        self._family = FAMILIES[family]
        try:
            self.config: DecoderConfig = self._family.decoder_config(content)
        except ValidationError as error:
            problems = [" ".join([*map(str, at["loc"]), at["msg"]]) for at in error.errors()]
            raise InputError(
                f"The config.json of {name} is not supported: {'; '.join(problems)}."
            ) from error

    @cached_property
    def tokenizer(self) -> Tokenizer:
        for filenames in (["tokenizer.json"], ["vocab.json", "merges.txt"]):
            paths = [path for name in filenames if (path := self._repository.find(name))]
            if len(paths) < len(filenames):
                continue
            tokenizer = Tokenizer.from_files(self.name, *paths)
            if tokenizer.size > self.config.vocabulary:
                raise InputError(
                    f"The tokenizer of {self.name} has {tokenizer.size:,} tokens, but the model "
                    f"has only {self.config.vocabulary:,}. They do not belong together."
                )
            return tokenizer
        raise InputError(
            f"{self.name} has no tokenizer.json, nor vocab.json with merges.txt. "
            "Save its tokenizer beside the weights."
        )

    def embedding(self) -> Float[np.ndarray, "vocabulary width"]:
        key = next(key for key, names in self._keys.items() if names == (EMBEDDING,))
        embedding = self._tensors.read(key)
        head = self._family.TIED_HEAD
        has_copy = key != head and head in self._tensors.shapes
        if has_copy and not np.array_equal(self._tensors.read(head), embedding):
            raise InputError(
                f"{self.name} ties its head to the embedding, but its {head} differs from {key}."
            )
        return embedding

    def body(self) -> Weights:
        """Every weight but the token embedding."""
        weights: Weights = {}
        for key, names in self._keys.items():
            if names and names != (EMBEDDING,):
                parts = np.split(self._tensors.read(key), len(names), axis=-1)
                weights.update(zip(names, map(np.ascontiguousarray, parts), strict=True))
        return weights

    def digest(self, with_body: bool) -> str:
        """A hash of the embedding or of all weights. Reading them also checks their values."""
        digest = hashlib.sha256()
        for key, names in sorted(self._keys.items(), key=itemgetter(1)):
            if names == (EMBEDDING,) or (names and with_body):
                digest.update(self._tensors.read(key).data)
        return digest.hexdigest()

    @cached_property
    def _tensors(self) -> Tensors:
        return Tensors(self.name, weight_files(self._repository))

    @cached_property
    def _keys(self) -> dict[str, tuple[str, ...]]:
        """The weights in each stored tensor. Every mismatch is reported, and none skipped."""
        table, shapes = self._family.key_table(self.config), weight_shapes(self.config)
        stored = dict(self._tensors.shapes)
        head_shape = stored.pop(self._family.TIED_HEAD, None)
        keys: dict[str, tuple[str, ...]] = {}
        problems = []
        for key in stored:
            # Popping makes a second spelling of one key unknown.
            if (names := table.pop(key.removeprefix(self._family.PREFIX), None)) is None:
                problems.append(f"unknown key {key}")
            else:
                keys[key] = names
        for key, names in table.items():
            if names == (EMBEDDING,) and head_shape:  # Some writers keep only this copy.
                keys[self._family.TIED_HEAD] = names
            elif names:
                problems.append(f"missing key {key}")
        for key, names in keys.items():
            if names:
                *leading, last = shapes[names[0]]
                expected, found = (*leading, last * len(names)), self._tensors.shapes[key]
                if found != expected:
                    problems.append(f"{key} has shape {found}, not {expected}")
        if problems:
            heading = f"The weights of {self.name} do not match its config.json:"
            raise InputError("\n  ".join([heading, *problems]))
        return keys
