"""The circuit cases on GPT-2-small: patching every attention head, and EAP-IG."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jaxfourier
from jaxfourier.inference.subject import encode_prompts, model_of
from jaxfourier.models.hf.families.gpt2 import SMALLEST
from jaxfourier.training.planning.costs import layer_products
from scripts.benchmarks import circuit_peer, own_circuits
from scripts.benchmarks.hosts import Host, Maker, note
from scripts.benchmarks.machine import Cost
from scripts.benchmarks.own_circuits import STEPS, SubjectMaker
from scripts.benchmarks.race import OURS, Race

PAIRS = {"head-patching": 64, "eap-ig": 256}
_OURS = {"head-patching": own_circuits.head_patching, "eap-ig": own_circuits.edge_attribution}
_PEER = "TransformerLens"
_PEER_BATCH = {"head-patching": 128, "eap-ig": 32}
_GPT2 = partial(jaxfourier.load, SMALLEST)


def head_patching(rounds: int) -> dict[str, Any]:
    return _against_transformer_lens("head-patching", rounds)


def eap_ig(rounds: int) -> dict[str, Any]:
    return _against_transformer_lens("eap-ig", rounds)


def scale(_rounds: int) -> dict[str, Any]:
    """Our peak memory in both cases, and with ten times the pairs. Each runs once."""
    peaks: dict[str, dict[int, float]] = {case: {} for case in PAIRS}
    for case, usual in PAIRS.items():
        for count in (usual, 10 * usual):
            note(f"{case}, {count:,} pairs")
            host = Host(partial(_OURS[case], _GPT2, count))
            host.start().result()
            peaks[case][count] = host.peak_bytes() / 1e9
            host.close()
    return {"circuits-scale": {"peak_gigabytes": peaks}}


def sides(
    case: str, make: SubjectMaker, network: Callable[[], Any], count: int, peer_batch: int
) -> tuple[Maker, Maker, Cost]:
    """Our side and the peer's on the same pairs, and the least work that they need."""
    subject = make()
    model, problems = model_of(subject), own_circuits.pairs_of(subject, count)
    clean, corrupt, right, wrong = (
        encode_prompts(model, texts)
        for texts in (
            problems.prompts,
            problems.corrupt_prompts,
            problems.answers,
            problems.corrupt_answers,
        )
    )
    pairs = circuit_peer.Pairs(clean, corrupt, right[:, -1], wrong[:, -1])
    # Only the tokens from a pair's first difference on count, and in the last layer only the last.
    rows = int(((clean >= 0).sum(axis=1) - (clean != corrupt).argmax(axis=1)).sum())
    keys_and_values, others = layer_products(model.config)
    layer, last = rows * (keys_and_values + others), rows * keys_and_values + count * others
    layers = model.config.layers
    if case == "head-patching":
        peer = partial(circuit_peer.head_patching, network, pairs, peer_batch)
        products = model.config.heads * sum(later * layer + last for later in range(layers))
    else:
        peer = partial(circuit_peer.edge_attribution, network, pairs, peer_batch, STEPS)
        products = (1 + 2 * STEPS) * ((layers - 1) * layer + last)
    return partial(_OURS[case], make, count), peer, Cost(2.0 * products)


def _against_transformer_lens(case: str, rounds: int) -> dict[str, Any]:
    network = partial(circuit_peer.Lens, SMALLEST)
    ours, peer, cost = sides(case, _GPT2, network, PAIRS[case], _PEER_BATCH[case])
    with Race(cost, "call") as race:
        race.enter(OURS, [ours])
        race.enter(_PEER, [peer])
        race.run(rounds)
        return {case: race.result([OURS], [_PEER])}
