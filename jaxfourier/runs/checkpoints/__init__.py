"""Writes and reads a run's checkpoints, and tracks which of them are complete."""

from jaxfourier.runs.checkpoints.store import Checkpoint, Checkpoints, RunState

__all__ = ["Checkpoint", "Checkpoints", "RunState"]
