"""The paper's ablation, from the kernels and a hook: python analysis/own_filter.py SOURCE"""

import argparse

import numpy as np

import jaxfourier

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", help="a model, or one run such as runs/desk/frozen/seed-0")
subject = jaxfourier.load(parser.parse_args().source)
prompts, answers = jaxfourier.examples(subject, limit=256)

# With a multiple of 10 numbers, component k = size / 10 has period 10.
size = len(subject.number_embedding()) // 10 * 10
number_ids = np.array([subject.encode(str(number))[-1] for number in range(size)])
unembedding = subject.weights.get("head", subject.weights["embedding"])[number_ids]
first_high = int(np.ceil(size / 10.4))
bands = {
    "low": range(1, first_high),
    "high": range(first_high, size // 2 + 1),
    "modular": range(size // 10, size // 2 + 1, size // 10),  # Periods 10, 5, 3.33, 2.5 and 2.
}

for band, components in bands.items():
    apply = jaxfourier.fourier.projection_filter(unembedding, components)

    def at_answer(states, apply=apply):
        return states.at[:, -1].set(apply(states[:, -1]))

    for site in ("attn_out", "mlp_out"):
        logits = subject.run(prompts, hooks={site: at_answer}).number_logits
        print(f"{band:8} out of {site:8} {(logits.argmax(axis=1) == answers).mean():6.1%}")
