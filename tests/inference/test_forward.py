"""The pass that runs one layer at a time. The whole decoder is its reference."""

import jax
import numpy as np
from flax import nnx

import jaxfourier
from jaxfourier.inference.patching import Patcher
from jaxfourier.inference.subject import encode_prompts, model_of
from jaxfourier.models.context import Site
from tests.support import NUMBER_IDS, save_tiny_gpt2

PROMPTS = ["Total of 3 and 4", "Total of 5 and 7"]


def test_a_deeper_model_compiles_no_more(tmp_path, caplog):
    for depth in (2, 5):
        folder = tmp_path / str(depth)
        save_tiny_gpt2(folder, n_layer=depth, scale_attn_by_inverse_layer_idx=True)
        subject = jaxfourier.load(folder)
        tokens = np.array(list(map(subject.encode, PROMPTS)))
        whole = np.array(nnx.jit(lambda model, ids: model(ids))(subject.model, tokens))
        with jax.log_compiles(depth == 5):
            logits = subject.number_logits(PROMPTS)
        np.testing.assert_allclose(logits, whole[:, -1, NUMBER_IDS], atol=1e-5)
    assert "Compiling" not in caplog.text


def test_a_patch_starts_at_its_layer_with_the_right_prompts_states(tiny_gpt2):
    subject, site = jaxfourier.load(tiny_gpt2), Site("mlp_out", 1)
    patcher = Patcher(model_of(subject), 2)
    for prompts in (PROMPTS, PROMPTS[::-1], [*PROMPTS, "Total of 1 and 2"]):
        tokens, own = encode_prompts(model_of(subject), prompts), subject.states(prompts, *site)
        patched = patcher.logits(tokens, site, tokens.shape[1] - 1, own)
        np.testing.assert_allclose(patched, subject.number_logits(prompts), atol=1e-5)
