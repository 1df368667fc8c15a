"""Replace each module's output by its mean: python analysis/own_intervention.py SOURCE"""

import argparse

import jaxfourier

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", help="a model, or one run such as runs/desk/frozen/seed-0")
subject = jaxfourier.load(parser.parse_args().source)

prompts, answers = jaxfourier.examples(subject, limit=128)
for layer in range(subject.layers):
    for site in ("attn_out", "mlp_out"):
        states = subject.states(prompts, site, layer)  # A NumPy array: do with it what you like.
        logits = subject.patched_logits(prompts, states.mean(axis=0), site, layer)
        print(f"{site} of layer {layer}: {(logits.argmax(axis=1) == answers).mean():6.1%}")
