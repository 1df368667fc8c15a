"""Scores the runs that are on the devices, on the validation and the test split."""

from typing import Any, NamedTuple

from jaxfourier.training.parallel.ensemble import Ensemble, Pending, Scores
from jaxfourier.training.setup.data_loader import DataLoader


class Validation(NamedTuple):
    """A validation that was sent to the devices. It also scores a sample of the training split."""

    held_out: Pending[Scores]
    trained_on: Pending[Scores]

    def result(self) -> dict[Any, Scores]:
        held_out, trained_on = self.held_out.result(), self.trained_on.result()
        return {
            run: scores._replace(train_accuracy=trained_on[run].accuracy)
            for run, scores in held_out.items()
        }


class Evaluator:
    def __init__(self, ensemble: Ensemble, loader: DataLoader) -> None:
        self._ensemble, self._loader = ensemble, loader

    def validate(self) -> Validation:
        return Validation(self._evaluate("validation"), self._evaluate("train"))

    def test(self) -> dict[Any, Scores]:
        """Return the test scores, with the accuracy on the clean prompts if some have leaked."""
        scores = self._evaluate("test").result()
        if not self._loader.has_clean_part:
            return scores
        clean = self._evaluate("clean").result()
        return {run: scores[run]._replace(clean_accuracy=clean[run].accuracy) for run in scores}

    def _evaluate(self, split: str) -> Pending[Scores]:
        batches = self._loader.evaluation_batches(self._ensemble.layout.sharding.data)
        return self._ensemble.evaluate(batches[split])
