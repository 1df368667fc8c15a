"""Replace each module's output by its mean: python analysis/own_intervention.py SOURCE"""

import argparse

import jaxfourier

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", help="a model, or one run such as runs/desk/frozen/seed-0")
subject = jaxfourier.load(parser.parse_args().source)

pairs = [(a, b) for a in range(13) for b in range(a, 13)]
prompts, sums = [f"Calculate {a} + {b}." for a, b in pairs], [a + b for a, b in pairs]
for site, layer in [("attn_out", 0), ("mlp_out", 0), ("attn_out", 1), ("mlp_out", 1)]:
    states = subject.states(prompts, site, layer)  # A NumPy array: do with it what you like.
    logits = subject.patched_logits(prompts, states.mean(axis=0), site, layer)
    print(f"{site} of layer {layer}: {(logits.argmax(axis=1) == sums).mean():6.1%}")
