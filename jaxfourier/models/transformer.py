"""The transformer: one Flax NNX module for every supported family, shaped by its config."""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

import jaxfourier
from jaxfourier.errors import InputError
from jaxfourier.models import inputs, sites
from jaxfourier.models.attention import Attention, answer_rows
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.context import BlockContext
from jaxfourier.models.dropout import Dropout
from jaxfourier.models.embedding.initial import fourier_head
from jaxfourier.models.initialisation import initialise, weight_name
from jaxfourier.models.layers import Linear, NoNorm, norm_for
from jaxfourier.models.precision import EXACT, Precision, widened
from jaxfourier.tasks import packing

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "gelu": partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


class Block(nnx.Module):
    """One layer: attention and an MLP, each of which adds its output to the residual stream."""

    def __init__(self, config: TransformerConfig) -> None:
        self.attention_norm = norm_for(config)
        self.attention = Attention(config)
        self.mlp_norm = None if config.block == "parallel_one_norm" else norm_for(config)
        into_neurons = partial(Linear, config.width, config.mlp_width, config.mlp_bias)
        self.mlp_input = into_neurons()
        self.mlp_factor = into_neurons() if config.gated_mlp else None
        self.mlp_output = Linear(config.mlp_width, config.width, config.mlp_bias)
        self.config = config

    def __call__(
        self, state: Float[Array, "rows width"], context: BlockContext
    ) -> Float[Array, "kept width"]:
        hooks, precision = context.hooks, context.precision
        drop = partial(context.dropout.on_rows, per_prompt=context.answers_only)
        is_post_norm = self.config.block == "post_norm"
        heads = self.attention(state, NoNorm() if is_post_norm else self.attention_norm, context)
        attended = self._attention_output(heads, context)
        if context.answers_only:
            state = state[answer_rows(context.rows)]
        block_input = state
        state = hooks("resid_mid", state + hooks("attn_out", drop(attended)))

        norm = self.attention_norm if self.mlp_norm is None else self.mlp_norm
        mlp_in = hooks("mlp_in", block_input if self.config.is_parallel else state)
        normed = mlp_in if is_post_norm else norm(mlp_in)
        inputs = hooks("neuron_inputs", self.mlp_input(normed, precision))
        neurons = ACTIVATIONS[self.config.activation](inputs)
        if self.mlp_factor is not None:
            neurons *= self.mlp_factor(normed, precision)
        mlp_output = self.mlp_output(hooks("neurons", neurons), precision)
        state += hooks("mlp_out", drop(norm(mlp_output) if is_post_norm else mlp_output))
        return hooks("resid", state)

    def _attention_output(
        self, heads: Float[Array, "rows query_width"], context: BlockContext
    ) -> Float[Array, "rows width"]:
        """Return what attention adds to the residual stream, by head if a hook needs that."""
        is_post_norm = self.config.block == "post_norm"
        output = self.attention.output(heads, context.precision)
        if not context.hooks.visits("head_out"):
            return self.attention_norm(output) if is_post_norm else output
        by_head = self.attention.output_by_head(heads, context.precision)
        bias = 0 if self.attention.output.bias is None else self.attention.output.bias[...]
        if is_post_norm:
            # The norm's scale varies, so the bias is no constant here. The heads divide it.
            by_head = self.attention_norm.share(by_head + bias / self.config.heads, output[:, None])
            bias = self.attention_norm(jnp.zeros_like(output))
        return context.hooks("head_out", by_head).sum(axis=1) + bias


class Transformer(nnx.Module):
    """A decoder-only transformer, such as GPT-2 or Llama.

    It is an ordinary NNX module, so it works under `nnx.jit`, `nnx.grad`, `nnx.vmap` and sharding.
    Its weights start as in GPT-2: normal, and smaller where they write to the residual stream.

    Args:
        config: The architecture.
        rngs: Its `params` stream draws the weights, and its `dropout` stream the masks.
        init_std: The standard deviation of the initial weights.
        dropout: The rate for the embedding, the attention patterns and each module's output. It
            applies in training mode, in which a new model starts. `model.eval()` turns it off.

    Attributes:
        config: The architecture.

    Raises:
        InputError: If an argument is invalid.

    >>> config = TransformerConfig(1000, context=16, width=32, layers=2, heads=4, mlp_width=128)
    >>> Transformer(config, rngs=nnx.Rngs(0))([[1, 2, 3]]).shape
    (1, 3, 1000)
    """

    def __init__(self, config: Any, *, rngs: Any, init_std: Any = 0.02, dropout: Any = 0.0) -> None:
        if not isinstance(config, TransformerConfig):
            raise InputError(f"config must be a TransformerConfig; got {config!r:.80}.")
        if not isinstance(rngs, nnx.Rngs):
            raise InputError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0); got {rngs!r:.80}.")
        if not isinstance(init_std, Real) or not float(init_std) > 0:
            raise InputError(f"init_std must be a number above 0; got {init_std!r:.80}.")
        self.config: TransformerConfig = config
        width = config.width
        classes = config.head_rows or config.vocabulary
        is_learned = config.positions == "learned"
        self.embedding = nnx.Param(jnp.zeros((config.vocabulary, width)))
        self.positions = nnx.Param(jnp.zeros((config.context, width))) if is_learned else None
        self.blocks = nnx.List([Block(config) for _ in range(config.layers)])
        self.final_norm = norm_for(config)
        self.head = None if config.tied_head else nnx.Param(jnp.zeros((classes, width)))
        self.head_bias = nnx.Param(jnp.zeros(classes)) if config.head_bias else None
        initialise(self, config, rngs.params(), float(init_std))
        self.deterministic = False  # `train()` and `eval()` set this.
        self.set_dropout(dropout, rngs=rngs)

    @staticmethod
    def from_pretrained(source: Any, **options: Any) -> "Transformer":
        """Load a model in evaluation mode.

        Its dropout rate is the one that its source records, which `model.train()` turns on.

        Args:
            source: Anything that `load` takes: a Hugging Face model, a folder, or a run.
            options: The other arguments of `load`, such as `arm`, `seed`, `revision` or `dtype`.

        Returns:
            A new `Transformer` with the source's weights.

        Raises:
            InputError: If the source cannot be read, or is of an unsupported family.

        >>> Transformer.from_pretrained("runs/smoke", arm="scratch", seed=0).config.layers
        2
        """
        # Run folders are read in a higher layer, so this goes through the public function.
        return jaxfourier.load(source, **options).model

    def __call__(
        self, token_ids: object, mask: object = None, *, features: object = None
    ) -> Float[Array, "batch length classes"]:
        """Return the logits of the next token at every position.

        Args:
            token_ids: Integers (batch, length).
            mask: (batch, length). It is true or 1 at tokens, and false or 0 at padding, which may
                be on either side. Positions count only the tokens. Without a mask, padding on the
                right is still harmless, since no token attends to a later one.
            features: (batch, length, features), for a model whose number encoding adds features
                to the embedding. `dataset` gives them.

        Returns:
            The logits (batch, length, vocabulary). Those at the padding have no meaning.

        Raises:
            InputError: If a shape is wrong, or a token id is out of range. Under `jit`, ids cannot
                be checked, so the logits of a sequence with an invalid id are NaN.

        >>> subject.model([[1, 2, 3], [4, 5, 0]], mask=[[1, 1, 1], [1, 1, 0]]).shape[:2]
        (2, 3)
        """
        return self.run_with_cache(token_ids, mask=mask, features=features)[0]

    def run_with_cache(
        self,
        token_ids: object,
        capture: object = (),
        hooks: object = None,
        *,
        mask: object = None,
        features: object = None,
    ) -> tuple[Float[Array, "batch length classes"], dict[Any, Array]]:
        """Return the logits, and the activations at some sites.

        Args:
            token_ids, mask, features: As in calling the model.
            capture: The sites to keep. Each is a name, for every layer, or (name, layer), or
                (name, layer, attention head). "attn" and "attn_out" are both accepted, as are "mlp"
                and "mlp_out".
            hooks: A dictionary from sites to functions. Each takes the site's array at one layer,
                (batch, length, ...), and returns the array of that shape that replaces it.

        Returns:
            `(logits, cache)`. The cache has an array (batch, length, ...) for each entry of
            `capture`, after any hook. A name alone gives one more leading axis, for the layers.

        Raises:
            InputError: If an input is invalid, a site is unknown, or a hook changes a shape.

        >>> hooks = {("mlp_out", 0): lambda x: 0 * x}
        >>> logits, cache = subject.model.run_with_cache([[1, 2, 3]], ["neurons"], hooks)
        >>> cache["neurons"].shape
        (2, 1, 3, 128)
        """
        batch = inputs.checked(self.config, token_ids, mask, features)
        recorder = sites.Recorder(self.config, batch.tokens.shape, capture, hooks)
        key = None if self.deterministic or self.dropout_rngs is None else self.dropout_rngs()
        forward = inputs.with_automatic_sharding(Transformer._forward, batch, self.embedding[...])
        return forward(self, batch, key, recorder=recorder)

    def _forward(
        self, batch: inputs.Inputs, dropout_key: Array | None, *, recorder: sites.Recorder
    ) -> tuple[Float[Array, "batch length classes"], dict[Any, Array]]:
        # Inside the model, a batch is one list of rows, with a row for each token.
        rows = packing.pad_one(batch.tokens, batch.features)
        dropout = Dropout(self.dropout, dropout_key)
        state = self.embed(BlockContext(rows, dropout=dropout, hooks=recorder.at_layer(0)))
        for layer, block in enumerate(self.blocks):
            context = BlockContext(rows, layer, dropout=dropout, hooks=recorder.at_layer(layer))
            state = block(state, context)
        logits = self.logits(state).reshape(*batch.tokens.shape, -1)
        return jnp.where(batch.is_valid[:, None, None], logits, jnp.nan), recorder.cache()

    @property
    def weights(self) -> dict[str, Array]:
        """Return the parameters by name.

        Returns:
            A dictionary of JAX arrays, with the names and shapes of `Subject.weights`. The matrices
            of the blocks are (inputs, outputs).

        >>> subject.model.weights["blocks.0.mlp_input.weight"].shape
        (32, 128)
        """
        parameters = nnx.to_flat_state(nnx.state(self, nnx.Param))
        return {weight_name(path): parameter[...] for path, parameter in parameters}

    def set_dropout(self, rate: Any, *, rngs: Any) -> None:
        """Change the dropout rate, or the stream of its masks.

        Args:
            rate: From 0 up to, but not including, 1.
            rngs: Its `dropout` stream draws the masks.

        Raises:
            InputError: If the rate is out of range.

        >>> model = Transformer.from_pretrained("runs/smoke/scratch/seed-0")
        >>> model.set_dropout(0.1, rngs=nnx.Rngs(1))
        """
        if not isinstance(rate, Real) or not 0 <= float(rate) < 1:
            raise InputError(f"dropout must be a rate from 0 to below 1; got {rate!r:.80}.")
        self.dropout = float(rate)
        self.dropout_rngs = nnx.data(rngs["dropout"].fork() if rate else None)

    # The sweep and the analyses call `embed` and `logits`, and run the blocks on their own layouts.

    def embed(self, context: BlockContext) -> Float[Array, "rows width"]:
        state = widened(self.embedding[...][context.rows.tokens])
        if self.config.embedding_scale != 1:
            state *= self.config.embedding_scale
        if (features := context.rows.features) is not None:
            state += jnp.pad(features, ((0, 0), (0, state.shape[1] - features.shape[1])))
        if self.positions is not None:
            state += self.positions[...][context.rows.positions]
        return context.hooks("embed", context.dropout.on_rows(state, per_prompt=False))

    def logits(
        self,
        state: Float[Array, "rows width"],
        classes: Int[Array, " classes"] | slice = slice(None),
        precision: Precision = EXACT,
    ) -> Float[Array, "rows classes"]:
        logits = precision.head(self.final_norm(state), self.head_rows[classes])
        return logits if self.head_bias is None else logits + self.head_bias[...][classes]

    @property
    def head_rows(self) -> Float[Array, "classes width"]:
        if self.config.fourier_places:
            return jnp.asarray(fourier_head(self.config.fourier_places, self.config.width))
        return (self.embedding if self.head is None else self.head)[...]
