"""A model to study, whether it came from a run folder or from Hugging Face."""

import math
from collections.abc import Mapping, Sequence, Sized
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxfourier.devices import outside_users_mesh
from jaxfourier.errors import InputError, listed, require_count
from jaxfourier.inference import decoding, generation, running
from jaxfourier.inference.batching import one_batch
from jaxfourier.inference.conversion import from_transformer, to_transformer
from jaxfourier.inference.forward import forward, unembed
from jaxfourier.inference.model import Model
from jaxfourier.inference.patching import Patcher
from jaxfourier.inference.running import Output
from jaxfourier.inference.scoring.given_answers import checked_answers
from jaxfourier.memory import explaining_lack_of_memory
from jaxfourier.models.context import Site
from jaxfourier.models.sites import SiteKey, hooks_by_site, site_at, site_keys, state_shape
from jaxfourier.models.transformer import Transformer
from jaxfourier.tasks.quiz import Question
from jaxfourier.tasks.tokenizer import PADDING, Prompts, padded

MAX_RESULT_VALUES = 2**31

Position = int | np.integer | Sequence[int] | np.ndarray


class Subject:
    """A model to study, as `load` or `Subject.from_model` returns it.

    Logits, activations and gradients are returned as float32 NumPy arrays.

    Attributes:
        name: The model's name in results and figures.
        layers: The number of layers.
    """

    def __init__(self, model: Model) -> None:
        self.name = model.name
        self.layers = model.config.layers
        self._model, self._config = model, model.config

    def __repr__(self) -> str:
        return f"<Subject {self.name}: {self._config.layers} layers, width {self._config.width}>"

    @classmethod
    @outside_users_mesh()
    def from_model(
        cls,
        model: object,
        tokenizer: object,
        *,
        task: object = None,
        head: str = "numbers",
        name: str = "model",
    ) -> "Subject":
        """Wrap your own `Transformer`, so that every analysis and `export` can take it.

        Args:
            model: The model. Its weights are copied, so later training does not affect them.
            tokenizer: The `tokenizer` of a dataset or a `Subject`, or the name or folder of a
                Hugging Face model.
            task: What the model was trained on: a dataset's `task`, or a table of task keys. The
                analyses take their prompts from it. By default, they use the paper's addition.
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
        """Return the model as a `Transformer`, in evaluation mode.

        Returns:
            A `Transformer` with its own copy of the weights. To analyse it after changing it, use
            `from_model`.

        >>> subject.model([[1, 2, 3]]).shape[:2]
        (1, 3)
        """
        return to_transformer(self._model)

    @property
    def tokenizer(self) -> object:
        """Return the model's tokenizer.

        Returns:
            The tokenizer, in the form that `from_model` takes.

        >>> Subject.from_model(subject.model, subject.tokenizer).tokens("Calculate 2")
        ['Calculate', ' 2']
        """
        return self._model.tokenizer

    @property
    def weights(self) -> Mapping[str, Any]:
        """Return the model's weights by name.

        Returns:
            A read-only mapping to JAX arrays, with the names that a run folder uses. The matrices
            of the blocks are (inputs, outputs).

        >>> subject.weights["blocks.0.mlp_input.weight"].shape
        (32, 128)
        """
        return MappingProxyType(self._model.weights_on_one_device)

    def tokens(self, prompt: str) -> list[str]:
        """Split one prompt into its tokens.

        Args:
            prompt: The text.

        Returns:
            A list with the text of each token.

        Raises:
            InputError: If the prompt is not a string, or does not fit the model's context.

        >>> subject.tokens("Calculate 2 + 3.")
        ['Calculate', ' 2', ' +', ' 3', '.']
        """
        ids = self.encode(prompt)
        return [self.decode([token]) for token in ids]

    def decode(self, token_ids: object) -> str:
        """Convert token ids to text.

        Args:
            token_ids: One id, or a list of ids.

        Returns:
            The text, including any special tokens.

        Raises:
            InputError: If an id is not an integer, or is out of range.

        >>> subject.decode(subject.encode("Calculate 2 + 3."))
        'Calculate 2 + 3.'
        """
        ids = listed(np.asarray(token_ids, object).tolist())
        for token in ids:
            require_count("A token id", token, 0, self._model.last_token_id)
        return self._model.tokenizer.decode(list(map(int, ids)), with_special=True)

    @explaining_lack_of_memory()
    @outside_users_mesh()
    def generate(
        self, prompts: Sequence[str], max_tokens: int = 16, hooks: object = None
    ) -> list[str]:
        """Generate the greedy answer to each prompt.

        An answer ends at an end token, at the end of its line, or after `max_tokens`. A model that
        was trained on a task here gives one token instead, or with `task.number_tokens` one whole
        number of any length. That number is written in the usual way, however the task groups and
        orders its digits. One that was trained on files of text answers gives one whole answer.

        With `hooks`, each token is the one that `run` would choose with those hooks, given the
        prompt and the tokens so far. So at each step a hook gets the whole sequences, which are one
        position longer than at the step before, and position -1 is the newest token. Nothing is
        kept from earlier steps, which makes this slower than generating without hooks.

        Args:
            prompts: A list of texts.
            max_tokens: The greatest number of tokens in an answer.
            hooks: A dictionary from sites to functions, as in `run`.

        Returns:
            A list with the text of each prompt's answer.

        Raises:
            InputError: If an argument is invalid, the prompts and answers do not fit the model's
                context, a hook changes a shape, or the model's logits are not finite.

        >>> subject.generate(["Calculate 20 + 30."])[0].isdigit()
        True
        >>> len(subject.generate(["Calculate 20 + 30."], hooks={("mlp_out", 0): lambda x: 0 * x}))
        1
        """
        require_count("max_tokens", max_tokens, 1)
        by_site = hooks_by_site(self._config, hooks)
        encode_prompts(self._model, prompts)
        questions = [Question(None, None, prompt, None) for prompt in prompts]
        batches = generation.generate(self._model, [], questions, int(max_tokens), hooks=by_site)
        texts = {answer.index: answer.text for batch in batches for answer in batch}
        return [texts[index] for index in range(len(questions))]

    @explaining_lack_of_memory()
    @outside_users_mesh()
    def run(
        self,
        prompts: Sequence[str],
        capture: Sequence[SiteKey] | SiteKey = (),
        hooks: object = None,
    ) -> Output:
        """Run the model on prompts, and capture or change its activations.

        This is the general way to read and change activations, and it works under `jax.grad`. The
        prompts are padded on the left, so position -1 is the last token of every prompt.

        A site is given by its name, which stands for every layer, or as (name, layer), or as
        (name, layer, attention head). "attn" and "attn_out" are both accepted, as are "mlp" and
        "mlp_out".

        Args:
            prompts: A list of texts, which may have different lengths.
            capture: The site or sites whose values to keep, after any hook.
            hooks: A dictionary from sites to functions. Each takes the site's array at one layer,
                (prompts, length, ...), and returns the array of that shape that replaces it.

        Returns:
            The `number_logits` (prompts, numbers) and `logits` (prompts, vocabulary) at the last
            token, the `mask` (prompts, length), and the `cache`. The cache has an array
            (layers, prompts, length, ...) for each entry of `capture`. It has no layer axis for
            (name, layer) or "embed". For "attn_pattern", the axes after the prompts are
            (heads, query, key).

        Raises:
            InputError: If a prompt is invalid, a site is unknown, a hook changes a shape, or the
                arrays would not fit in memory.

        >>> out = subject.run(["Calculate 2 + 3."], ["neurons"], {("attn_out", 0): lambda x: 0 * x})
        >>> out.number_logits.shape, out.cache["neurons"].shape
        ((1, 1000), (2, 1, 5, 128))
        """
        by_site = hooks_by_site(self._config, hooks)
        return running.run(self._model, self._encode_nonempty(prompts), site_keys(capture), by_site)

    @explaining_lack_of_memory()
    @outside_users_mesh()
    def gradients(
        self,
        prompts: Sequence[str],
        answers: Any,
        sites: Sequence[SiteKey] | SiteKey,
        *,
        place: int | None = None,
        score: str | None = None,
    ) -> dict[SiteKey, np.ndarray]:
        """Compute the gradient of each answer's score with respect to its prompt's activations.

        If every answer is one token, the score is that token's logit. Otherwise it is the
        log-probability of the whole answer, for every prompt. Each token of an answer is then
        predicted from the prompt and the right tokens before it. A model that was trained here on
        answers of several tokens is scored as in its training, so its end mark counts too.

        Args:
            prompts: A list of texts.
            answers: One answer for each prompt: a whole number or a text. Give a number as people
                write it, however the model groups and orders its digits.
            sites: The site or sites, as in `run`. "attn" and "attn_out" are both accepted, as are
                "mlp" and "mlp_out".
            place: Score only the log-probability of this token of each answer. Place 0 is the token
                with the lowest digits, or the first token of a text.
            score: "logit" or "log_probability". Give it if the score must not depend on whether
                some answer in the list has several tokens.

        Returns:
            A dictionary with an array for each entry of `sites`, shaped as in the cache of `run`.
            That is (layers, prompts, length, ...) for a name, and (prompts, length, ...) for
            (name, layer).

        Raises:
            InputError: If a prompt is invalid, a site is unknown, there is not one answer for each
                prompt, or an answer has no token at `place` or does not fit the model's context.

        >>> subject.gradients(["Calculate 2 + 3."], [5], ["neurons"])["neurons"].shape
        (2, 1, 5, 128)
        """
        tokens = self._encode_nonempty(prompts)
        scored = checked_answers(self._model, tokens, answers, place, score)
        return running.gradients(self._model, tokens, scored, site_keys(sites))

    def encode(self, prompt: str) -> list[int]:
        """Convert one prompt to token ids.

        Args:
            prompt: The text.

        Returns:
            A list with the id of each token.

        Raises:
            InputError: If the prompt is not a string, or does not fit the model's context.

        >>> len(subject.encode("Calculate 2 + 3."))
        5
        """
        return encode_prompts(self._model, [prompt])[0].tolist()

    @explaining_lack_of_memory()
    @outside_users_mesh()
    def logits(self, token_ids: object) -> Float[np.ndarray, "batch length vocabulary"]:
        """Return the logits of the next token at every position.

        Args:
            token_ids: Integers (batch, length), without padding.

        Returns:
            An array (batch, length, vocabulary).

        Raises:
            InputError: If the shape is wrong, an id is out of range, the length exceeds the model's
                context, or the result would be too large.

        >>> subject.logits([[1, 2, 3]]).shape[:2]
        (1, 3)
        """
        ids = self._checked_token_ids(token_ids)
        _require_size_limit(ids.size * self._config.vocabulary)
        model = self._model.for_length(ids.shape[1])
        stream, _ = forward(model, one_batch(model, ids))
        return np.array(unembed(model, stream))[: len(ids)]

    @explaining_lack_of_memory()
    @outside_users_mesh()
    def number_logits(self, prompts: Sequence[str]) -> Float[np.ndarray, "prompts numbers"]:
        """Return the logits of the numbers after each prompt.

        Args:
            prompts: A list of texts. They are used exactly as they are written.

        Returns:
            An array (prompts, numbers). Column n has the logit of the number n.

        Raises:
            InputError: If `prompts` is not a list of strings, or one does not fit the model's
                context.

        >>> subject.number_logits(["Calculate 2 + 3."]).shape
        (1, 1000)
        """
        return decoding.number_logits(self._model, encode_prompts(self._model, prompts))

    @explaining_lack_of_memory()
    @outside_users_mesh()
    def activations(self, token_ids: object, sites: Sequence[str]) -> dict[str, np.ndarray]:
        """Return the activations at some sites, for every layer and position.

        `run` is the general way to read activations. This is a shortcut that takes token ids.

        Args:
            token_ids: Integers (batch, length), without padding.
            sites: The names of the sites. "attn" and "attn_out" are both accepted, as are "mlp" and
                "mlp_out".

        Returns:
            A dictionary with an array (layers, batch, length, ...) for each name. "embed" has no
            layer axis, and "attn_pattern" is (layers, batch, heads, query, key).

        Raises:
            InputError: If a site is unknown, the token ids are invalid as in `logits`, or the
                result would be too large.

        >>> subject.activations([[1, 2, 3]], ["mlp_out"])["mlp_out"].shape
        (2, 1, 3, 32)
        """
        config = self._config
        names = {key: site_at(config, key).name for key in listed(sites)}
        ids = self._checked_token_ids(token_ids)
        sizes = (math.prod(state_shape(config, name, ids.shape[1])) for name in names.values())
        _require_size_limit(ids.size * config.layers * sum(sizes))
        model = self._model.for_length(ids.shape[1])
        _, captured = forward(model, one_batch(model, ids), {*names.values()}, needs_stream=False)
        values = {}
        for key, name in names.items():
            layers = np.stack([value for site, value in captured.items() if site.name == name])
            values[key] = layers[0, : len(ids)] if name == "embed" else layers[:, : len(ids)]
        return values

    @explaining_lack_of_memory()
    @outside_users_mesh()
    def states(
        self, prompts: Sequence[str], site: str, layer: int = 0, position: Position = -1
    ) -> Float[np.ndarray, "prompts ..."]:
        """Return the activation at one site, layer and position of each prompt.

        `run` is the general way to read activations. This is a shortcut for a single position.

        Args:
            prompts: A list of texts.
            site: The site's name. "attn" and "attn_out" are both accepted, as are "mlp" and
                "mlp_out".
            layer: The site's layer. A negative layer counts from the last.
            position: The index of a token, or a list with one index for each prompt. A negative
                index counts from the end of each prompt.

        Returns:
            An array (prompts, units). It is (prompts, heads, length) for "attn_pattern", and
            (prompts, heads, width) for a site such as "head_out".

        Raises:
            InputError: If a prompt is invalid, or there is no such site, layer or position.

        >>> subject.states(["Calculate 2 + 3."], "resid", layer=1).shape
        (1, 32)
        """
        tokens, chosen_site, positions = self._resolve_position(prompts, site, layer, position)
        return Patcher(self._model, len(tokens)).states(tokens, [chosen_site], positions)[
            chosen_site
        ]

    @explaining_lack_of_memory()
    @outside_users_mesh()
    def patched_logits(
        self,
        prompts: Sequence[str],
        states: object,
        site: str,
        layer: int = 0,
        position: Position = -1,
    ) -> Float[np.ndarray, "prompts numbers"]:
        """Return the number logits with the activation at one site, layer and position replaced.

        `run` with hooks is the general way to change activations. This is a shortcut for a single
        patch.

        Args:
            prompts: A list of texts.
            states: The new values. They must broadcast to the shape that the method `states`
                returns.
            site, layer, position: As in the method `states`. "attn" and "attn_out" are both
                accepted, as are "mlp" and "mlp_out".

        Returns:
            An array (prompts, numbers), like that of `number_logits`.

        Raises:
            InputError: If a prompt is invalid, there is no such site, layer or position, or
                `states` does not broadcast or is not finite.

        >>> subject.patched_logits(["Calculate 2 + 3."], 0.0, "mlp_out").shape  # A zero ablation.
        (1, 1000)
        """
        tokens, chosen_site, positions = self._resolve_position(prompts, site, layer, position)
        shape = len(tokens), *state_shape(self._config, chosen_site.name, tokens.shape[1])
        try:
            values = np.broadcast_to(np.asarray(states, np.float32), shape)
        except (TypeError, ValueError) as error:
            raise InputError(f"states must be numbers that broadcast to {shape}.") from error
        if not np.isfinite(values).all():
            raise InputError("states holds NaN or infinity.")
        patcher = Patcher(self._model, len(tokens))
        return patcher.logits(tokens, chosen_site, positions, values, only_once=True)

    def number_embedding(self, *, spaced: bool = False) -> Float[np.ndarray, "numbers width"]:
        """Return the embeddings of the number tokens.

        Args:
            spaced: Whether to take the tokens with a leading space, such as " 7" in place of "7".

        Returns:
            An array (numbers, width). Row n is the embedding of the number n.

        Raises:
            InputError: If the tokenizer lacks these number tokens.

        >>> subject.number_embedding().shape
        (1000, 32)
        """
        return self._model.number_embedding(spaced=spaced)

    def _resolve_position(
        self, prompts: Sequence[str], site: str, layer: int, position: Position
    ) -> tuple[Prompts, Site, np.ndarray]:
        """Check the arguments, and return the token ids, the site and non-negative positions."""
        chosen_site = site_at(self._config, site, layer)
        tokens = self._encode_nonempty(prompts)
        lengths = (tokens != PADDING).sum(axis=1)
        positions = np.asarray(position)
        if positions.dtype.kind not in "iu" or positions.shape not in ((), lengths.shape):
            raise InputError("position is an integer, or a list with one for each prompt.")
        if (is_outside := (positions >= lengths) | (positions < -lengths)).any():
            first = int(is_outside.argmax())
            raise InputError(
                f"{prompts[first]!r:.80} has {lengths[first]} tokens, so no such position."
            )
        return tokens, chosen_site, positions % lengths

    def _encode_nonempty(self, prompts: Sequence[str]) -> Prompts:
        tokens = encode_prompts(self._model, prompts)
        require_count("The number of prompts", len(tokens), 1)
        return tokens

    def _checked_token_ids(self, token_ids: object) -> Prompts:
        # JAX clamps an index that is out of range, which would give wrong logits silently.
        requirement = "token_ids must be a (batch, length) array of integers"
        try:
            ids = np.asarray(token_ids)
        except ValueError as error:
            raise InputError(f"{requirement}, with rows of equal length.") from error
        if ids.ndim == 2 and ids.dtype.kind != "i":  # A number's id may not fit any NumPy integer.
            exact = np.asarray(token_ids, object)
            ids = padded(exact.tolist()) if all(type(token) is int for token in exact.flat) else ids
        is_integer = ids.dtype.kind in "iu" or all(type(token) is int for token in ids.flat)
        if ids.ndim != 2 or not ids.size or not is_integer:
            raise InputError(f"{requirement}; got shape {ids.shape} of {ids.dtype}.")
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
    """Check a user's prompts, and return their token ids.

    `preamble` is the number of tokens that will stand before each prompt.
    """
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


def _require_size_limit(values: int) -> None:
    if values > MAX_RESULT_VALUES:
        raise InputError(
            f"The result would hold {values:,} values; the limit is {MAX_RESULT_VALUES:,}. "
            "Pass fewer prompts at a time."
        )
