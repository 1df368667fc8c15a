"""Reads the lines that earlier releases wrote into an answers file."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxfourier.errors import InputError

# The settings that a line was asked with if it lacks these keys.
_EARLIER_DEFAULTS = {"route": "chat", "chat": False}
# Digests that earlier lines lack, so that they cannot be compared.
_LATER_DIGESTS = ("fingerprint", "decoding")

logger = logging.getLogger(__name__)


def current_setup(record: Mapping[str, Any], setup: Mapping[str, Any]) -> dict[str, Any]:
    """Return a line with the keys of newer releases filled in, for comparing it with `setup`."""
    return {**_EARLIER_DEFAULTS, **{key: setup.get(key) for key in _LATER_DIGESTS}, **record}


def check_lines_without_fingerprint(
    path: Path, records: Sequence[Mapping[str, Any]], weights: Mapping[str, Any]
) -> None:
    """Check that the lines without a fingerprint were answered by a model with these weights.

    Such lines have only a digest of the model's gains and biases.
    """
    if not (old_records := [record for record in records if "fingerprint" not in record]):
        return
    vectors = (np.asarray(weight) for _, weight in sorted(weights.items()) if weight.ndim == 1)
    digest = hashlib.sha256(b"".join(vector.tobytes() for vector in vectors)).hexdigest()[:12]
    if any(record.get("weights") != digest for record in old_records):
        raise InputError(
            f"{path} holds answers that were asked with other weights. Choose another --out for "
            "this model."
        )
    logger.warning(
        "%d answers in %s have no fingerprint, so only the gains and biases could be compared. "
        "If the model has changed since, or its tokenizer adds a space or an end token, "
        "choose another --out.",
        len(old_records),
        path,
    )
