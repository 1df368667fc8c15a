"""`Transformer`, `dataset` and `Subject.from_model`, through the public API alone."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers
from flax import nnx

import jaxfourier
from jaxfourier import InputError, Subject, Transformer, TransformerConfig
from tests.support import TINY_SHAPES, save_tiny, save_tiny_gpt2

CONFIG = TransformerConfig(vocabulary=50, context=8, width=16, layers=2, heads=2, mlp_width=24)
IDS = np.random.default_rng(0).integers(50, size=(4, 6))
MASK = np.array([[1] * 6, [0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0], [0, 1, 1, 1, 1, 0]])
RUN_COLUMNS = ["name", "arm", "seed", "step", "status"]
FONE = {"task": {"digits": 2, "examples": 200, "number_tokens": "fourier", "max_operand": None}}


@nnx.jit
def logits_of(model, *arguments):
    return model(*arguments)


@pytest.fixture(scope="module")
def model():
    return Transformer(CONFIG, rngs=nnx.Rngs(0), init_std=0.3)


@pytest.fixture(scope="module")
def data():
    return jaxfourier.dataset("smoke")


@pytest.mark.parametrize("family", TINY_SHAPES)
def test_every_family_matches_transformers_with_padding_on_either_side(family, tmp_path):
    theirs, mask = save_tiny(tmp_path, family), torch.from_numpy(MASK)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    with torch.no_grad():
        expected = theirs(torch.from_numpy(IDS), attention_mask=mask, position_ids=positions).logits
    ours = logits_of(Transformer.from_pretrained(tmp_path), np.where(MASK, IDS, -1), MASK)
    np.testing.assert_allclose(ours[MASK == 1], expected[mask == 1], atol=3e-5)


def test_it_starts_as_a_study_does(smoke, data):
    ours = Transformer(data.config, rngs=nnx.Rngs(0)).weights
    theirs = jaxfourier.load(smoke, step=0).weights
    assert ours.keys() == theirs.keys()
    ours, theirs = jax.device_get((ours, dict(theirs)))
    for name, weight in ours.items():
        assert weight.std() == pytest.approx(theirs[name].std(), rel=0.15), name
        assert weight.mean() == pytest.approx(theirs[name].mean(), abs=3e-3), name


def test_a_sweeps_packed_steps_are_those_of_a_plain_loop(tmp_path):
    changes = {
        "seeds": [0],
        "task.max_operand": 9,
        "model": {"positions": "rotary", "norm": "rms", "gated_mlp": True, "tied_head": False},
        "train": {"epochs": 3, "batch_size": "full", "schedule": "constant", "head": "vocabulary"},
    }
    jaxfourier.sweep("smoke", tmp_path, overrides=changes, arms="scratch", report=False)
    data = jaxfourier.dataset("smoke", overrides=changes)
    model = Transformer.from_pretrained(tmp_path, step=0)
    optimizer = nnx.Optimizer(model, optax.adamw(3e-3, weight_decay=0.01), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        def loss(model):
            logits = model(data.tokens)[np.arange(len(data)), data.lengths - 1]
            return optax.softmax_cross_entropy_with_integer_labels(logits, data.targets).mean()

        optimizer.update(model, nnx.grad(loss)(model))

    for _ in range(3):
        step(model, optimizer)
    expected = jaxfourier.load(tmp_path).logits(data.tokens)
    np.testing.assert_allclose(logits_of(model, data.tokens), expected, atol=1e-3)


def test_seeds_under_vmap_are_the_seeds_alone(model):
    models = nnx.vmap(lambda seed: Transformer(CONFIG, rngs=nnx.Rngs(seed), init_std=0.3))(
        jax.vmap(jax.random.key)(jnp.arange(2))
    )
    first, second = nnx.jit(nnx.vmap(lambda model: model(IDS)))(models)
    np.testing.assert_allclose(first, logits_of(model, IDS), atol=1e-5)
    assert np.abs(first - second).max() > 0.1
    with pytest.raises(InputError, match="one of several seeds"):
        Subject.from_model(models, "unused")


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_it_runs_and_trains_on_a_mesh(model, kind):
    mesh = jax.make_mesh((2,), ("data",), (getattr(jax.sharding.AxisType, kind),))
    step = nnx.jit(nnx.value_and_grad(lambda model, ids: jnp.square(model(ids)).mean()))
    expected = step(model, IDS)
    ids = jax.device_put(IDS, jax.NamedSharding(mesh, jax.P("data")))
    for logits in (logits_of(model, ids), model(ids)):
        assert [len(part.data) for part in logits.addressable_shards] == [2, 2]

    def split(weight):
        return jax.device_put(
            weight, jax.NamedSharding(mesh, jax.P(*[None] * (weight.ndim - 1), "data"))
        )

    with jax.set_mesh(mesh):
        found = step(jax.tree.map(split, model), ids)
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-5), found, expected)


def test_dropout_follows_the_mode(tmp_path):
    save_tiny_gpt2(tmp_path, resid_pdrop=0.3)
    model, expected = Transformer.from_pretrained(tmp_path), jaxfourier.load(tmp_path).logits(IDS)
    np.testing.assert_allclose(logits_of(model, IDS), expected, atol=1e-5)
    model.train()
    first, second = logits_of(model, IDS), logits_of(model, IDS)
    assert np.abs(first - expected).max() > 0.1 < np.abs(first - second).max()
    model.eval()
    np.testing.assert_allclose(logits_of(model, IDS), expected, atol=1e-5)


def test_its_cache_and_hooks_are_those_of_a_subject(tiny_gpt2):
    subject, prompts = jaxfourier.load(tiny_gpt2), ["Total of 3 and 4", "Add 5"]
    hooks = {("mlp", 0): lambda x: x.at[:, -1].mul(-2), "attn_pattern": lambda x: x**2}
    sites = ["embed", "neurons", "attn_pattern", ("attn", -1)]
    expected = subject.run(prompts, sites, hooks)
    ids = np.zeros(expected.mask.shape, int)
    ids[expected.mask] = [token for prompt in prompts for token in subject.encode(prompt)]
    run = nnx.jit(lambda model: model.run_with_cache(ids, sites, hooks, mask=expected.mask))
    logits, cache = run(subject.model)
    np.testing.assert_allclose(logits[:, -1], expected.logits, atol=1e-5)
    for site in sites:
        assert cache[site].shape == expected.cache[site].shape
        at_answer = cache[site][..., -1, :], expected.cache[site][..., -1, :]
        np.testing.assert_allclose(*at_answer, atol=1e-5)


def test_an_invalid_id_under_jit_gives_nan_for_its_sequence(model):
    ids = IDS.copy()
    ids[1, 2], ids[3, 0] = 50, -1
    assert np.isnan(logits_of(model, ids)).all(axis=(1, 2)).tolist() == [False, True, False, True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"token_ids": [1, 2]}, "token_ids must be a .batch, length"),
        ({"token_ids": [[1.0]]}, "array of integers"),
        ({"token_ids": [[1], [1, 2]]}, "token_ids must be an array"),
        ({"token_ids": [[50]]}, r"token_ids must lie in 0\.\.49; got 50"),
        ({"token_ids": [[-1]]}, "got -1"),
        ({"token_ids": [[1] * 9]}, "length 9, and the model's context is 8"),
        ({"mask": [[1]]}, "mask must have the shape"),
        ({"mask": MASK - 1}, "mask must be true or 1"),
        ({"features": np.ones((4, 6, 2))}, "takes no features"),
        ({"capture": ["neuron"]}, "Did you mean 'neurons'"),
        ({"hooks": {"embed": lambda x: x[0]}}, "returned shape"),
    ],
)
def test_bad_inputs_are_named(model, arguments, message):
    with pytest.raises(InputError, match=message):
        model.run_with_cache(**{"token_ids": IDS} | arguments)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"heads": 3}, "heads = 3 does not divide width = 16"),
        ({"width": 0}, "width must be a whole number"),
        ({"layers": -1}, "layers must be"),
        ({"mlp_width": -4}, "mlp_width must be"),
        ({"heads_per_key": 4}, "heads_per_key = 4 does not divide"),
        ({"activation": "swish"}, "no activation 'swish'"),
        ({"positions": "alibi"}, "no positions 'alibi'"),
        ({"positions": "rotary", "width": 6}, "even number"),
        ({"windows": (3,)}, "windows needs an entry"),
    ],
)
def test_impossible_configs_are_named(changes, message):
    with pytest.raises(InputError, match=message):
        dataclasses.replace(CONFIG, **changes)


def test_a_dataset_has_the_examples_of_the_sweep(smoke):
    subject, test = jaxfourier.load(smoke), jaxfourier.dataset("smoke", split="test")
    prompts, answers = jaxfourier.examples(subject)
    assert test.prompts == prompts and test.answers.tolist() == answers.tolist()
    assert test.tokens[3, : test.lengths[3]].tolist() == subject.encode(prompts[3])
    assert [subject.decode(token) for token in test.targets] == list(map(str, answers))

    ragged = jaxfourier.dataset(
        "smoke", overrides={"task.templates": ["{a}+{b}", "Add {a} and {b}."]}
    )
    assert len(set(ragged.lengths)) == 2 and not ragged.tokens[~ragged.mask].any()
    with pytest.raises(InputError, match="Choose one with arm="):
        jaxfourier.dataset("smoke", overrides={"arms.frozen.task.max_operand": 20})


def test_a_users_model_gets_the_analyses_of_a_run(smoke, data):
    run = jaxfourier.load(smoke)
    model = Transformer.from_pretrained(smoke)
    subject = Subject.from_model(model, data.tokenizer, task=data.task)
    model.embedding[...] *= 0  # The subject has its own copy.
    found = [jaxfourier.analyze(each, only="errors,lens,spectra") for each in (subject, run)]
    for name in ("errors", "lens", "spectra"):
        tables = [
            each[name].to_frame().drop(columns=RUN_COLUMNS, errors="ignore") for each in found
        ]
        assert tables[0].equals(tables[1]) and len(tables[0])
    assert subject.generate(data.prompts[:2]) == run.generate(data.prompts[:2])


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"positions": "none", "norm": "none"},
        {"positions": "rotary", "norm": "rms", "gated_mlp": True, "activation": "silu"},
    ],
    ids=str,
)
def test_a_users_model_is_exported(data, tmp_path, changes):
    model = Transformer(dataclasses.replace(data.config, **changes), rngs=nnx.Rngs(0), init_std=0.2)
    jaxfourier.export(Subject.from_model(model, data.tokenizer, task=data.task), tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with torch.no_grad():
        expected = theirs(torch.from_numpy(IDS)).logits
    np.testing.assert_allclose(logits_of(model, IDS), expected, atol=1e-4)


def test_a_model_that_reads_features():
    data = jaxfourier.dataset("smoke", overrides=FONE)
    model = Transformer(data.config, rngs=nnx.Rngs(0))
    logits = nnx.jit(lambda model: model(data.tokens[:4], features=data.features[:4]))(model)
    subject = Subject.from_model(model, data.tokenizer, task=data.task)
    np.testing.assert_allclose(logits[:, -1], subject.run(data.prompts[:4]).logits, atol=1e-5)
    with pytest.raises(InputError, match="needs features="):
        model(data.tokens)
    with pytest.raises(InputError, match="give task="):
        Subject.from_model(model, data.tokenizer)


def test_a_model_that_the_analyses_would_misdescribe_is_refused(model, data):
    class Doubled(Transformer):
        def __call__(self, *arguments, **options):
            return 2 * super().__call__(*arguments, **options)

    with pytest.raises(InputError, match="computes other logits"):
        Subject.from_model(Doubled(CONFIG, rngs=nnx.Rngs(0)), data.tokenizer)
    larger = nnx.clone(model)
    larger.scale = nnx.Param(jnp.ones(1))
    with pytest.raises(InputError, match=r"other parameters .*: scale"):
        Subject.from_model(larger, data.tokenizer)
    with pytest.raises(InputError, match=r"tokenizer has .* only 50"):
        Subject.from_model(model, data.tokenizer)


def test_a_changed_config_still_rotates_whole_attention_heads():
    rotary = dataclasses.replace(CONFIG, positions="rotary")
    assert dataclasses.replace(rotary, width=64).rotary.width == 32
    assert dataclasses.replace(rotary, positions="none").rotary is None


def test_analyses_work_while_the_users_mesh_is_set(smoke, data):
    expected = jaxfourier.logit_lens(subject := jaxfourier.load(smoke))
    model, prompts = subject.model, data.prompts[:3]
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        inside = Subject.from_model(model, data.tokenizer, task=data.task)
        np.testing.assert_array_equal(jaxfourier.logit_lens(inside).exact, expected.exact)
        logits = inside.run(prompts, hooks={"mlp": lambda x: x}).number_logits
    np.testing.assert_allclose(logits, subject.number_logits(prompts), atol=1e-4)


def test_an_export_has_the_models_dropout_and_not_that_of_the_tokenizers_source(
    tiny_gpt2, tmp_path
):
    model = Transformer.from_pretrained(tiny_gpt2)
    model.set_dropout(0.3, rngs=nnx.Rngs(0))
    jaxfourier.export(Subject.from_model(model, tiny_gpt2), tmp_path)
    assert Transformer.from_pretrained(tmp_path).dropout == 0.3


def test_embeddings_takes_a_subject(smoke):
    subject = jaxfourier.load(smoke, arm="scratch", seed=0)
    assert jaxfourier.embeddings(subject) == jaxfourier.embeddings(smoke / "scratch/seed-0")
    for choice in ({"step": 0}, {"revision": ["a", "b"]}):
        with pytest.raises(InputError, match="loaded already"):
            jaxfourier.embeddings(subject, **choice)
