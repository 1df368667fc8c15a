"""A model to study, whether it came from a run folder or from Hugging Face."""

import math
from collections.abc import Mapping, Sequence, Sized
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxfourier.errors import InputError, listed, require_count
from jaxfourier.inference import decoding, generation, running
from jaxfourier.inference.batching import one_batch
from jaxfourier.inference.conversion import from_transformer, to_transformer
from jaxfourier.inference.forward import forward, unembed
from jaxfourier.inference.model import Model
from jaxfourier.inference.patching import Patcher
from jaxfourier.inference.running import Output
from jaxfourier.memory import explaining_lack_of_memory
from jaxfourier.models.context import Site
from jaxfourier.models.sites import SiteKey, hooks_by_site, site_at, site_keys, state_shape
from jaxfourier.models.transformer import Transformer
from jaxfourier.tasks.quiz import Question
from jaxfourier.tasks.tokenizer import PADDING, Prompts, padded

MAX_RESULT_VALUES = 2**31

Position = int | np.integer | Sequence[int] | np.ndarray


class Subject:
    """Made by `jaxfourier.load`. Results are float32 NumPy arrays."""

    def __init__(self, model: Model) -> None:
        self.name = model.name
        self.layers = model.config.layers
        self._model, self._config = model, model.config

    def __repr__(self) -> str:
        return f"<Subject {self.name}: {self._config.layers} layers, width {self._config.width}>"

    @classmethod
    def from_model(
        cls,
        model: object,
        tokenizer: object,
        *,
        task: object = None,
        head: str = "numbers",
        name: str = "model",
    ) -> "Subject":
        """Open your own `Transformer` to every analysis, and to `export`.

        Args:
            model: The model. Its weights are copied, so later training does not affect them.
            tokenizer: The `tokenizer` of a dataset or a `Subject`, or the name or folder of a
                Hugging Face model.
            task: What the model was trained on: a dataset's `task`, or a table of task keys. The
                analyses take their prompts from it. Without it, they ask the paper's addition.
            head: "numbers" if the model's answer is its likeliest number, or "vocabulary" if it is
                its likeliest token.
            name: The model's name in results and figures.

        Returns:
            A `Subject` with the model's present weights.

        Raises:
            InputError: If the model is not one `Transformer`, or the tokenizer does not fit it.

        >>> data = dataset("smoke")
        >>> Subject.from_model(subject.model, data.tokenizer, task=data.task).layers
        2
        """
        return cls(from_transformer(model, tokenizer, task, head, name))

    @cached_property
    def model(self) -> Transformer:
        """The model as a `Transformer`, in evaluation mode.

        It has its own copy of the weights. To analyse it after changing it, use `from_model`.

        >>> subject.model([[1, 2, 3]]).shape[:2]
        (1, 3)
        """
        return to_transformer(self._model)

    @property
    def tokenizer(self) -> object:
        """The model's tokenizer, to give to `from_model`.

        >>> Subject.from_model(subject.model, subject.tokenizer).tokens("Calculate 2")
        ['Calculate', ' 2']
        """
        return self._model.tokenizer

    @property
    def weights(self) -> Mapping[str, Any]:
        """Read-only: from the run folder's names to JAX arrays. Matrices are (inputs, outputs).

        >>> subject.weights["blocks.0.mlp_input.weight"].shape
        (32, 128)
        """
        return MappingProxyType(self._model.weights_on_one_device)

    def tokens(self, prompt: str) -> list[str]:
        """The text of each token of one `prompt`.

        >>> subject.tokens("Calculate 2 + 3.")
        ['Calculate', ' 2', ' +', ' 3', '.']
        """
        ids = self.encode(prompt)
        return [self.decode([token]) for token in ids]

    def decode(self, token_ids: object) -> str:
        """The text of `token_ids`, which is one id or a list of them.

        >>> subject.decode(subject.encode("Calculate 2 + 3."))
        'Calculate 2 + 3.'
        """
        ids = listed(np.asarray(token_ids, object).tolist())
        for token in ids:
            require_count("A token id", token, 0, self._model.last_token_id)
        return self._model.tokenizer.decode(list(map(int, ids)), with_special=True)

    @explaining_lack_of_memory()
    def generate(self, prompts: Sequence[str], max_tokens: int = 16) -> list[str]:
        """The greedy answer to each of the `prompts`, up to its line's end or `max_tokens`.

        A run gives one token, or with `task.number_tokens` one whole number, whatever its length.
        That is written in the usual way, whatever the run's grouping and order.

        >>> subject.generate(["Calculate 20 + 30."])[0].isdigit()
        True
        """
        require_count("max_tokens", max_tokens, 1)
        encode_prompts(self._model, prompts)
        questions = [Question(0, 0, prompt, 0) for prompt in prompts]
        batches = generation.generate(self._model, [], questions, int(max_tokens))
        texts = {each.index: each.text for batch in batches for each in batch}
        return [texts[index] for index in range(len(questions))]

    @explaining_lack_of_memory()
    def run(
        self,
        prompts: Sequence[str],
        capture: Sequence[SiteKey] | SiteKey = (),
        hooks: object = None,
    ) -> Output:
        """Run the model on `prompts` of any lengths, aligned so that index -1 is the answer's.

        A site is given as its name, for every layer, or as (name, layer). `capture` names those to
        keep, each (layers, prompts, length, ...), or without that first axis for one layer.
        `hooks` maps a site to a function from its array at one layer, (prompts, length, ...), to
        one of that shape. It works under `jax.grad`.

        >>> out = subject.run(["Calculate 2 + 3."], ["neurons"], {("attn_out", 0): lambda x: 0 * x})
        >>> out.number_logits.shape, out.cache["neurons"].shape
        ((1, 1000), (2, 1, 5, 128))
        """
        by_site = hooks_by_site(self._config, hooks)
        return running.run(self._model, self._some(prompts), site_keys(capture), by_site)

    @explaining_lack_of_memory()
    def gradients(
        self,
        prompts: Sequence[str],
        answers: Any,
        sites: Sequence[SiteKey] | SiteKey,
    ) -> dict[SiteKey, np.ndarray]:
        """The gradient of each answer's logit at the `sites`, shaped like the cache of `run`.

        `answers` has one for each of the `prompts`: a number, or the text of one token. If the
        tokenizer splits 108 into digits, give 1, or end the prompt with "10" and give 8.

        >>> subject.gradients(["Calculate 2 + 3."], [5], ["neurons"])["neurons"].shape
        (2, 1, 5, 128)
        """
        given = answers.tolist() if hasattr(answers, "tolist") else answers
        tokens, ids = self._some(prompts), [self._answer_token(each) for each in listed(given)]
        if len(ids) != len(tokens):
            raise InputError(f"There are {len(tokens)} prompts, and {len(ids)} answers.")
        return running.gradients(self._model, tokens, np.array(ids, np.int32), site_keys(sites))

    def encode(self, prompt: str) -> list[int]:
        """The tokenizer's ids for one `prompt`.

        >>> len(subject.encode("Calculate 2 + 3."))
        5
        """
        return encode_prompts(self._model, [prompt])[0].tolist()

    @explaining_lack_of_memory()
    def logits(self, token_ids: object) -> Float[np.ndarray, "batch length vocabulary"]:
        """Logits at every position of `token_ids`, which is (batch, length).

        >>> subject.logits([[1, 2, 3]]).shape[:2]
        (1, 3)
        """
        ids = self._checked(token_ids)
        _require_room(ids.size * self._config.vocabulary)
        model = self._model.for_length(ids.shape[1])
        stream, _ = forward(model, one_batch(model, ids))
        return np.array(unembed(model, stream))[: len(ids)]

    @explaining_lack_of_memory()
    def number_logits(self, prompts: Sequence[str]) -> Float[np.ndarray, "prompts numbers"]:
        """Logits of the number tokens after each of the `prompts`, taken verbatim. Column n is n.

        >>> subject.number_logits(["Calculate 2 + 3."]).shape
        (1, 1000)
        """
        return decoding.number_logits(self._model, encode_prompts(self._model, prompts))

    @explaining_lack_of_memory()
    def activations(self, token_ids: object, sites: Sequence[str]) -> dict[str, np.ndarray]:
        """The values at the named `sites` for `token_ids`, each (layers, batch, length, ...).

        `embed` has no layer axis, and `attn_pattern` is (layers, batch, heads, query, key).

        >>> subject.activations([[1, 2, 3]], ["mlp_out"])["mlp_out"].shape
        (2, 1, 3, 32)
        """
        config = self._config
        names = {key: site_at(config, key).name for key in listed(sites)}
        ids = self._checked(token_ids)
        sizes = (math.prod(state_shape(config, name, ids.shape[1])) for name in names.values())
        _require_room(ids.size * config.layers * sum(sizes))
        model = self._model.for_length(ids.shape[1])
        _, captured = forward(model, one_batch(model, ids), {*names.values()}, needs_stream=False)
        values = {}
        for key, name in names.items():
            layers = np.stack([value for site, value in captured.items() if site.name == name])
            values[key] = layers[0, : len(ids)] if name == "embed" else layers[:, : len(ids)]
        return values

    @explaining_lack_of_memory()
    def states(
        self, prompts: Sequence[str], site: str, layer: int = 0, position: Position = -1
    ) -> Float[np.ndarray, "prompts ..."]:
        """The value at one `site`, `layer` and `position` of each of the `prompts`.

        A negative position counts from the prompt's own end, and a negative layer from the last.

        >>> subject.states(["Calculate 2 + 3."], "resid", layer=1).shape
        (1, 32)
        """
        tokens, place, positions = self._located(prompts, site, layer, position)
        return Patcher(self._model, len(tokens)).states(tokens, [place], positions)[place]

    @explaining_lack_of_memory()
    def patched_logits(
        self,
        prompts: Sequence[str],
        states: object,
        site: str,
        layer: int = 0,
        position: Position = -1,
    ) -> Float[np.ndarray, "prompts numbers"]:
        """`number_logits(prompts)`, with `states` in place at a `site`, `layer` and `position`.

        >>> subject.patched_logits(["Calculate 2 + 3."], 0.0, "mlp_out").shape  # A zero ablation.
        (1, 1000)
        """
        tokens, place, positions = self._located(prompts, site, layer, position)
        shape = len(tokens), *state_shape(self._config, place.name, tokens.shape[1])
        try:
            values = np.broadcast_to(np.asarray(states, np.float32), shape)
        except (TypeError, ValueError) as error:
            raise InputError(f"states must be numbers that broadcast to {shape}.") from error
        if not np.isfinite(values).all():
            raise InputError("states holds NaN or infinity.")
        patcher = Patcher(self._model, len(tokens))
        return patcher.logits(tokens, place, positions, values, only_once=True)

    def number_embedding(self, *, spaced: bool = False) -> Float[np.ndarray, "numbers width"]:
        """Row n is the embedding of the token "n", or with `spaced`, of " n".

        >>> subject.number_embedding().shape
        (1000, 32)
        """
        return self._model.number_embedding(spaced=spaced)

    def _located(
        self, prompts: Sequence[str], site: str, layer: int, position: Position
    ) -> tuple[Prompts, Site, np.ndarray]:
        place, tokens = site_at(self._config, site, layer), self._some(prompts)
        lengths, places = (tokens != PADDING).sum(axis=1), np.asarray(position)
        if places.dtype.kind not in "iu" or places.shape not in ((), lengths.shape):
            raise InputError("position is an integer, or a list with one for each prompt.")
        if (is_outside := (places >= lengths) | (places < -lengths)).any():
            first = int(is_outside.argmax())
            raise InputError(
                f"{prompts[first]!r:.80} has {lengths[first]} tokens, so no such position."
            )
        return tokens, place, places % lengths

    def _some(self, prompts: Sequence[str]) -> Prompts:
        tokens = encode_prompts(self._model, prompts)
        require_count("The number of prompts", len(tokens), 1)
        return tokens

    def _answer_token(self, answer: Any) -> int:
        tokenizer = self._model.tokenizer
        if not isinstance(answer, str) or not tokenizer.is_autoregressive:
            last, run = len(tokenizer.number_ids) - 1, self._model.training
            if (
                run
                and run.task.number_tokens
                and isinstance(answer, int)
                and not 0 <= answer <= last
            ):
                wanted = "its next token" if tokenizer.is_autoregressive else "its last digit"
                raise InputError(
                    f"The answer {answer} has several logits, and a gradient is that of one. "
                    f"Give {wanted}, from 0 to {last}."
                )
            is_beyond = isinstance(answer, int | np.integer) and not 0 <= answer <= last
            if is_beyond and not run and not self._model.modulus:
                self._refuse_several_tokens(str(answer), f" A number must be in 0..{last}.")
            require_count("An answer", answer, 0, last)
            return int(self._model.number_classes[answer])
        self._refuse_several_tokens(answer)
        if not (ids := tokenizer.encode_piece(answer)):
            raise InputError(f"The answer {answer!r:.80} has 0 tokens, and must have one.")
        return ids[0]

    def _refuse_several_tokens(self, answer: str, note: str = "") -> None:
        if len(ids := self._model.tokenizer.encode_piece(answer)) > 1:
            first, second = (self.decode(token) for token in ids[:2])
            raise InputError(
                f"The answer {answer!r:.80} has {len(ids)} tokens in the tokenizer of {self.name}, "
                f"and a gradient is that of one token's logit.{note} Give its first token, "
                f"{first!r}. For the next, add {first!r} to the end of the prompt and give "
                f"{second!r}."
            )

    def _checked(self, token_ids: object) -> Prompts:
        # JAX clamps an index that is out of range, which would give wrong logits silently.
        wanted = "token_ids must be a (batch, length) array of integers"
        try:
            ids = np.asarray(token_ids)
        except ValueError as error:
            raise InputError(f"{wanted}, with rows of equal length.") from error
        if ids.ndim == 2 and ids.dtype.kind != "i":  # A number's id may not fit any NumPy integer.
            exact = np.asarray(token_ids, object)
            ids = padded(exact.tolist()) if all(type(each) is int for each in exact.flat) else ids
        is_integer = ids.dtype.kind in "iu" or all(type(each) is int for each in ids.flat)
        if ids.ndim != 2 or not ids.size or not is_integer:
            raise InputError(f"{wanted}; got shape {ids.shape} of {ids.dtype}.")
        if ids.shape[1] > (context := self._config.for_length(ids.shape[1]).context):
            raise InputError(
                f"The input has {ids.shape[1]} tokens, and the model's context takes 1 to "
                f"{context}."
            )
        if ids.min() < 0 or ids.max() > self._model.last_token_id:
            raise InputError(
                f"Token ids lie in 0..{self._model.last_token_id}; got {ids.min()}..{ids.max()}."
            )
        return ids.astype(np.int32) if ids.max() < 2**31 else ids


def encode_prompts(model: Model, prompts: Sequence[str], preamble: int = 0) -> Prompts:
    if isinstance(prompts, str):
        raise InputError("prompts is a list of strings: put a single prompt in a list.")
    if not isinstance(prompts, Sized):
        raise InputError(f"prompts is a list of strings; got {prompts!r:.80}.")
    if not all(isinstance(prompt, str) for prompt in prompts):
        raise InputError("Every prompt must be a string. For token ids, use `logits`.")
    return model.tokenizer.encode(prompts, model.config.context, preamble)


def model_of(subject: object) -> Model:
    if not isinstance(subject, Subject):
        raise InputError(f"Expected a Subject from jaxfourier.load; got {subject!r:.80}.")
    return subject._model


def _require_room(values: int) -> None:
    if values > MAX_RESULT_VALUES:
        raise InputError(
            f"The result would hold {values:,} values; the limit is {MAX_RESULT_VALUES:,}. "
            "Pass fewer prompts at a time."
        )
