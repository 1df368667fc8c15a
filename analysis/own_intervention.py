"""Replace each module's output by its mean: python analysis/own_intervention.py SOURCE"""

import argparse

import jaxfourier

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", help="a model, or one run such as runs/desk/frozen/seed-0")
subject = jaxfourier.load(parser.parse_args().source)


def mean_at_answer(states):
    """`states` is (prompts, length, width), and position -1 is the answer's."""
    return states.at[:, -1].set(states[:, -1].mean(axis=0))


prompts, answers = jaxfourier.examples(subject, limit=128)
for layer in range(subject.layers):
    for site in ("attn_out", "mlp_out"):
        logits = subject.run(prompts, hooks={(site, layer): mean_at_answer}).number_logits
        print(f"{site} of layer {layer}: {(logits.argmax(axis=1) == answers).mean():6.1%}")
