"""The logit lens, which shows after which layer the residual stream holds the answer."""

import numpy as np
from jaxtyping import Float

from jaxfourier.analyses.core.observers import Labels
from jaxfourier.analyses.core.result import Result
from jaxfourier.devices import to_host
from jaxfourier.inference.decoding import Completion
from jaxfourier.inference.forward import unembed
from jaxfourier.inference.model import Model
from jaxfourier.models.sites import stream_sites

_TOLERANCES = np.array([0, 2, 10])


class Lens(Result[None]):
    """The accuracy of the logit lens at each depth.

    Entry 0 is for the embedding, and entry i + 1 for the residual stream after layer i. With
    classes, distances are counted in classes. With other words they are unknown, and so NaN.
    """

    AXES = {"after_layer": -1}

    exact: Float[np.ndarray, " depths"]
    """The share of prompts whose top number is the correct answer."""
    within_2: Float[np.ndarray, " depths"]
    """The share of prompts whose top number is at most 2 away from the correct answer."""
    within_10: Float[np.ndarray, " depths"]
    """The share of prompts whose top number is at most 10 away from the correct answer."""


class LensObserver:
    def __init__(self, model: Model, is_ordered: bool = True) -> None:
        self._is_ordered = is_ordered
        self._model = model
        self._sites = stream_sites(model.config)
        self._hits = np.zeros((len(_TOLERANCES), len(self._sites)))
        self._count = 0

    def add(self, completion: Completion, labels: Labels) -> None:
        model, numbers = self._model, self._model.number_classes
        # Each state passes the final norm with its own scale, as if the model ended there.
        logits = (unembed(model, completion.states[site], numbers) for site in self._sites)
        top = np.stack([to_host(site_logits).argmax(axis=-1) for site_logits in logits])
        distances = np.abs(top - labels.answers)[:, labels.counted]
        self._hits += (distances <= _TOLERANCES[:, None, None]).sum(axis=-1)
        self._count += distances.shape[1]

    def result(self) -> Lens:
        exact, within_2, within_10 = self._hits / self._count
        if not self._is_ordered:
            within_2 = within_10 = np.full(len(exact), np.nan)
        return Lens(exact=exact, within_2=within_2, within_10=within_10)
