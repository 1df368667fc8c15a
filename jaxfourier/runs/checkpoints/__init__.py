"""A run's checkpoints: which of them count, and how one is written and read."""

from jaxfourier.runs.checkpoints.store import Checkpoint, Checkpoints, RunState

__all__ = ["Checkpoint", "Checkpoints", "RunState"]
