"""The pass that runs one layer at a time. The whole decoder is its reference."""

from functools import partial

import jax
import numpy as np

import jaxfourier
from jaxfourier.inference import forward
from jaxfourier.inference.patching import Patcher
from jaxfourier.inference.subject import encode_prompts, model_of
from jaxfourier.models.context import Site
from jaxfourier.tasks import packing
from tests.support import NUMBER_IDS, plain_transformer, save_tiny_gpt2

PROMPTS = ["Total of 3 and 4", "Total of 5 and 7"]


def test_a_deeper_model_compiles_no_more(tmp_path):
    programs = []
    for depth in (2, 5):
        folder = tmp_path / str(depth)
        save_tiny_gpt2(folder, n_layer=depth, scale_attn_by_inverse_layer_idx=True)
        subject = jaxfourier.load(folder)
        model, tokens = model_of(subject), np.array([list(map(subject.encode, PROMPTS))])
        plain = jax.jit(partial(plain_transformer, model.config, answers_only=True))
        whole = plain(model.weights_on_one_device, packing.joined(packing.pad(tokens)))[1][
            :, NUMBER_IDS
        ]
        np.testing.assert_allclose(subject.number_logits(PROMPTS), whole, atol=1e-5)
        programs.append(forward._compiled_layer._cache_size())
    assert programs[0] == programs[1]


def test_a_patch_starts_at_its_layer_with_the_right_prompts_states(tiny_gpt2):
    subject, site = jaxfourier.load(tiny_gpt2), Site("mlp_out", 1)
    patcher = Patcher(model_of(subject), 2)
    for prompts in (PROMPTS, PROMPTS[::-1], [*PROMPTS, "Total of 1 and 2"]):
        tokens, own = encode_prompts(model_of(subject), prompts), subject.states(prompts, *site)
        patched = patcher.logits(tokens, site, tokens.shape[1] - 1, own)
        np.testing.assert_allclose(patched, subject.number_logits(prompts), atol=1e-5)
