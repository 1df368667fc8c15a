"""Reads the attention patterns of one prompt."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxfourier.analyses.circuits.graph import Graph
from jaxfourier.analyses.core.result import Result
from jaxfourier.errors import InputError
from jaxfourier.inference import running
from jaxfourier.inference.model import Model
from jaxfourier.inference.subject import encode_prompts


class AttentionPatterns(Result[None]):
    """Where some attention heads look, in one prompt.

    Attributes:
        tokens: The text of each token.
        heads: The names of the attention heads, such as "a5.h1".
        pattern: (heads, query, key): how much each token attends to each other.
    """

    tokens: list[str]
    heads: list[str]
    pattern: Float[np.ndarray, "heads query key"]

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each attention head, query and key, with the two tokens' texts."""
        head, query, key = np.nonzero(np.tril(np.ones(self.pattern.shape, bool)))
        tokens = np.array(self.tokens, object)
        return pd.DataFrame(
            {
                "head": np.array(self.heads, object)[head],
                "query": query,
                "key": key,
                "query_token": tokens[query],
                "key_token": tokens[key],
                "attention": self.pattern[head, query, key],
            }
        )


def read_patterns(model: Model, prompt: str, heads: object) -> AttentionPatterns:
    graph = Graph(model.config)
    is_chosen = graph.choose_senders(heads)
    keys = {}
    for site, nodes in graph.sender_sites.items():
        for head in np.flatnonzero(is_chosen[nodes]).tolist():
            name = graph.senders[nodes.start + head]
            if site.name != "head_out":
                raise InputError(f"{name} is not an attention head, so it has no pattern.")
            keys[name] = "attn_pattern", site.layer, head
    ids = encode_prompts(model, [prompt])
    cache = running.run(model, ids, list(keys.values()), {}).cache
    return AttentionPatterns(
        tokens=[model.tokenizer.decode([token], True) for token in ids[0].tolist()],
        heads=list(keys),
        pattern=np.concatenate([cache[key] for key in keys.values()]),
    )
