"""States the conclusions of the circuit analysis in words, by the rules in docs/circuit.md."""

from dataclasses import dataclass

from jaxfourier.analyses.core.thresholds import MASTERED
from jaxfourier.analyses.modular.algorithm import PIZZA_IRRELEVANCE, Algorithm
from jaxfourier.analyses.modular.mechanism import Mechanism
from jaxfourier.fourier.moments import share

MEMORISED_BELOW = 0.5
MIN_SURVIVING_SIGNAL = 0.5
MIN_SUM_SHARE = 0.9


@dataclass(frozen=True)
class Answer:
    """One conclusion of the circuit analysis."""

    question: str
    """The question, such as "Clock or Pizza?"."""
    verdict: str
    """The answer as one word, for use in programs."""
    text: str
    """The answer in full sentences, with the figures that support it."""


def answer_questions(
    accuracy: float,
    train_accuracy: float | None,
    test_accuracy: float | None,
    key: list[int],
    mechanism: Mechanism | None,
) -> list[Answer]:
    """Return the conclusions. Without a mechanism, only the first question is answered."""
    first_question = "Is there a Fourier circuit?"
    if mechanism is None:
        return [
            Answer(first_question, *_no_circuit_verdict(accuracy, train_accuracy, test_accuracy))
        ]
    return [
        Answer(first_question, *_circuit_verdict(accuracy, test_accuracy, key, mechanism)),
        Answer("How is a + b formed?", *_source_verdict(mechanism)),
        Answer("Is the trigonometric identity used?", *_identity_verdict(mechanism)),
        Answer("Clock or Pizza?", *_algorithm_verdict(mechanism.algorithm)),
    ]


def _no_circuit_verdict(
    accuracy: float, train: float | None, test: float | None
) -> tuple[str, str]:
    text = (
        "No. This model has no such circuit: its answers do not come from a few frequencies that "
        "each have their own neurons. "
    )
    if train is None or test is None:
        return "none", f"{text}It is right on {accuracy:.1%} of all pairs."
    text += f"It is right on {train:.1%} of the training pairs and {test:.1%} of the test pairs"
    has_memorised = train >= MASTERED and test < MEMORISED_BELOW
    return "none", text + (", so it has only memorised." if has_memorised else ".")


def _circuit_verdict(
    accuracy: float, test: float | None, key: list[int], mechanism: Mechanism
) -> tuple[str, str]:
    kept, dropped = (mechanism.ablations[name].accuracy for name in ("keep_key", "drop_key"))
    is_whole = min(accuracy, kept) >= MASTERED
    unseen = "" if is_whole or test is None else f" and {test:.1%} of the test pairs"
    caution = "" if is_whole else " What follows describes this part, and not the whole model."
    return "whole" if is_whole else "partial", (
        f"{'Yes' if is_whole else 'In part'}. The key "
        f"{'frequencies are' if len(key) > 1 else 'frequency is'} {', '.join(map(str, key))}. The "
        f"model is right on {accuracy:.1%} of all pairs{unseen}. If only the key frequencies are "
        f"kept in its logits, it is right on {kept:.1%}. If they are removed, it is right on "
        f"{dropped:.1%}. The waves cos w(a + b − c) of the key frequencies explain "
        f"{mechanism.logit_fit.explained:.1%} of the logits' variance.{caution}"
    )


def _source_verdict(mechanism: Mechanism) -> tuple[str, str]:
    rows = {(row.attention, row.activation): row for row in mechanism.replacements}
    by_relu, by_attention = (
        rows[variant].signal >= MIN_SURVIVING_SIGNAL
        for variant in (("mean", "relu"), ("own", "linear"))
    )
    verdict, lead = {
        (True, False): ("relu", "Mostly by the ReLU."),
        (False, True): ("attention", "Mostly by attention."),
        (True, True): (
            "either",
            "By attention and by the ReLU, and each alone forms at least half of it.",
        ),
        (False, False): (
            "both",
            "By attention and the ReLU together: neither alone forms half of it.",
        ),
    }[by_relu, by_attention]

    def product_share(stage: str) -> str:
        return f"{sum(_wave_shares(mechanism, stage)):.1%}"

    def remaining_signal(attention: str, activation: str) -> str:
        row = rows[attention, activation]
        return f"{round(100 * row.signal)}% (accuracy {row.accuracy:.1%})"

    return verdict, (
        f"{lead} Products of a wave of a and a wave of b hold {product_share('embedding')} of the "
        f"variance after the embedding, {product_share('attention')} after attention, "
        f"{product_share('before_relu')} before the ReLU and {product_share('after_relu')} after "
        "it. Of the a + b signal in the logits, constant attention leaves "
        f"{remaining_signal('mean', 'relu')}, a straight line in place of the ReLU "
        f"leaves {remaining_signal('own', 'linear')}, and a parabola in its place leaves "
        f"{remaining_signal('own', 'quadratic')}. Constant attention with a parabola leaves "
        f"{remaining_signal('mean', 'quadratic')}."
    )


def _identity_verdict(mechanism: Mechanism) -> tuple[str, str]:
    def sum_share(stage: str) -> float:
        waves = _wave_shares(mechanism, stage)
        return float(share(waves[0], sum(waves)))

    def net_share(*terms: str) -> float:
        rows = [row for row in mechanism.cancellations if row.term in terms]
        return float(share(sum(row.net for row in rows), sum(row.gross for row in rows)))

    in_neurons, in_logits = sum_share("after_relu"), sum_share("logits")
    if in_logits < MIN_SUM_SHARE:
        verdict, lead = "no", "Not cleanly: waves of a − b reach the logits too."
    elif in_neurons < MIN_SUM_SHARE:
        verdict, lead = "together", "Yes, by the neurons together, but not by each alone."
    else:
        verdict, lead = "each", "Yes, and each single neuron already uses it."
    return verdict, (
        f"{lead} The identity combines the products into waves of a + b and leaves none of a − b. "
        f"Waves of a + b are {in_neurons:.0%} of the products in the neurons, and "
        f"{in_logits:.1%} in the logits. When the neurons' outputs are summed, the terms in "
        f"a + b − c keep {net_share('a+b-c'):.0%} of their amplitude, and the terms in a − b keep "
        f"{net_share('a-b-c', 'a-b+c'):.1%}."
    )


def _algorithm_verdict(algorithm: Algorithm) -> tuple[str, str]:
    lead = {"clock": "Clock.", "pizza": "Pizza.", "mixed": "Neither: the two measures disagree."}
    text = f"Distance irrelevance is {algorithm.distance_irrelevance:.2f}"
    text += f" (a Pizza is below {PIZZA_IRRELEVANCE})"
    if (symmetricity := algorithm.gradient_symmetricity) is not None:
        text += f", and gradient symmetricity is {symmetricity:.2f} (a Pizza is near 1)"
    text += f". The embedding's circularity is {algorithm.circularity:.3f}"
    return algorithm.name, f"{lead[algorithm.name]} {text}."


def _wave_shares(mechanism: Mechanism, stage: str) -> tuple[float, float]:
    """Return a stage's variance shares in waves of a + b and of a - b, over all key frequencies."""
    rows = [row for row in mechanism.stages if row.stage == stage]
    return sum(row.sum for row in rows), sum(row.difference for row in rows)
