"""Pairs of prompts, and plain ways to patch them: whole padded prompts through `Transformer`."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxfourier
from tests.support import NUMBER_IDS, save_tiny

# They differ in length, and in how much they share. One pair shares nothing.
ROWS = [
    ("What is the sum of 3 and 4?", 7, "What is the sum of 9 and 4?", 13),
    ("Total of 12 and 9.", 21, "Total of 12 and 3.", 15),
    ("5 + 6", 11, "7 + 6", 13),
    ("Add together 1 and 2.", 3, "Add together 30 and 2.", 32),
    ("Total 7", 7, "Total 8", 8),
]
PAIRS = [
    dict(zip(("prompt", "answer", "corrupt_prompt", "corrupt_answer"), row, strict=True))
    for row in ROWS
]
# A serial block, a parallel one, shared keys with a window, and a norm after attention.
FAMILIES = {
    "gpt2": {},
    "gpt_neox": {"num_attention_heads": 2},
    "mistral": {"sliding_window": 3},
    "olmo2": {"attention_bias": True},
}
INPUTS = {"q": "query_in", "k": "key_in", "v": "value_in"}


def tiny_subject(folder, family):
    save_tiny(folder, family, **FAMILIES[family])
    return jaxfourier.load(folder)


class Plain:
    def __init__(self, subject):
        self.model, self.config = subject.model, subject.model.config
        encoded = [[subject.encode(row[column]) for row in ROWS] for column in (0, 2)]
        length = max(map(len, encoded[0]))
        self.clean, self.corrupt = np.array(
            [[[-1] * (length - len(ids)) + ids for ids in version] for version in encoded]
        )

    def run(self, ids, capture=(), hooks=None):
        """The mean logit difference, and the cache."""
        logits, cache = self.model.run_with_cache(ids, capture, hooks, mask=ids >= 0)
        right, wrong = (
            logits[np.arange(len(ids)), -1, np.array([NUMBER_IDS[row[column]] for row in ROWS])]
            for column in (1, 3)
        )
        mean = (right - wrong).mean()
        return mean if isinstance(mean, jax.core.Tracer) else float(mean), cache

    def outputs(self, ids):
        """Each sender's output, by its name."""
        cache = self.run(ids, ["embed", "head_out", "mlp_out"])[1]
        outputs = {"embed": cache["embed"]}
        for layer in range(self.config.layers):
            outputs |= self._by_head(layer, cache["head_out"][layer])
            outputs[f"m{layer}"] = cache["mlp_out"][layer]
        return outputs

    def with_patched_edges(self, edges, amounts, embedding=None):
        """Move each edge by its amount of the way to its sender's corrupt output.

        With `embedding`, the pass starts from that, and the way is from the clean outputs.
        """
        corrupt = self.outputs(self.corrupt)
        current = {} if embedding is None else self.outputs(self.clean)

        def sent(name, layer):
            def hook(value):
                if embedding is not None:
                    return embedding if name == "embed" else value
                by_name = self._by_head(layer, value) if name == "heads" else {name: value}
                current.update(by_name)
                return value

            return hook

        def change(receiver):
            indices = [index for index, edge in enumerate(edges) if edge[1] == receiver]
            moves = [corrupt[edges[index][0]] - current[edges[index][0]] for index in indices]
            return jnp.tensordot(amounts[np.array(indices)], jnp.stack(moves), 1)

        def received_by_heads(layer, letter):
            names = [f"a{layer}.h{head}.{letter}" for head in range(self.config.heads)]
            return lambda value: value + jnp.stack(list(map(change, names)), axis=2)

        hooks = {"embed": sent("embed", 0), ("resid", -1): lambda x: x + change("logits")}
        for layer in range(self.config.layers):
            hooks["head_out", layer] = sent("heads", layer)
            hooks["mlp_out", layer] = sent(f"m{layer}", layer)
            hooks["mlp_in", layer] = lambda x, layer=layer: x + change(f"m{layer}")
            for letter, site in INPUTS.items():
                hooks[site, layer] = received_by_heads(layer, letter)
        return self.run(self.clean, hooks=hooks)[0]

    def patcher(self, edges):
        """`with_patched_edges`, for a matrix with a row of amounts for each pass."""
        return jax.jit(jax.vmap(lambda amounts: self.with_patched_edges(edges, amounts)))

    def _by_head(self, layer, value):
        return {f"a{layer}.h{head}": value[:, :, head] for head in range(self.config.heads)}
