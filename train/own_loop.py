"""Train five seeds in your own loop, and draw their spectra: python train/own_loop.py out.png"""

import argparse

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx

import jaxfourier

SEEDS, BATCH_SIZE = 5, 32


@nnx.vmap(in_axes=(0, None))
def initialise(key, config):
    model = jaxfourier.Transformer(config, rngs=nnx.Rngs(key))
    return model, nnx.Optimizer(model, optax.adamw(1e-3, weight_decay=0.01), wrt=nnx.Param)


@nnx.jit
@nnx.vmap(in_axes=(0, 0, None))
def train_step(model, optimizer, batch):
    tokens, lengths, targets = batch

    def loss_of(model):
        logits = model(tokens)[np.arange(len(tokens)), lengths - 1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def batch_sharding():
    """Every device has all the weights, and takes its part of each batch."""
    mesh = jax.sharding.Mesh(jax.devices()[: np.gcd(jax.device_count(), BATCH_SIZE)], "batch")
    return jax.NamedSharding(mesh, jax.P("batch"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", help="the image file to write")
    parser.add_argument("--study", default="smoke", help="gives the task and the model's size")
    parser.add_argument("--steps", type=int, default=2_000)
    arguments = parser.parse_args()
    data = jaxfourier.dataset(arguments.study, split="train")
    models, optimizers = initialise(jax.vmap(jax.random.key)(np.arange(SEEDS)), data.config)

    random, sharding = np.random.default_rng(0), batch_sharding()
    for step in range(1, arguments.steps + 1):
        chosen = random.integers(len(data), size=BATCH_SIZE)
        batch = data.tokens[chosen], data.lengths[chosen], data.targets[chosen]
        losses = train_step(models, optimizers, jax.device_put(batch, sharding))
        if step % 200 == 0:
            print(f"step {step}: losses", *(f"{loss:.3f}" for loss in losses))

    figure, axes = plt.subplots(layout="constrained")
    for seed in range(SEEDS):
        model = jax.tree.map(lambda array, seed=seed: array[seed], models)
        subject = jaxfourier.Subject.from_model(model, data.tokenizer, task=data.task)
        print(f"seed {seed}: test accuracy {jaxfourier.answer_errors(subject).accuracy:.1%}")
        answers = subject.number_embedding()[: data.answers.max() + 1]
        magnitudes = np.linalg.norm(jaxfourier.fourier.spectrum(answers, axis=0), axis=1)
        frequencies = np.linspace(0, 0.5, len(magnitudes))
        axes.plot(frequencies[1:], magnitudes[1:], label=f"seed {seed}")
    axes.set(xlabel="Frequency (1 / period)", ylabel="Magnitude in the number embedding")
    axes.legend()
    figure.savefig(arguments.figure)


if __name__ == "__main__":
    main()
