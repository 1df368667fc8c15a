"""Levels that several analyses share."""

MASTERED = 0.99
"""The accuracy from which a task counts as learned."""
CONFIDENCE = 0.95
"""Of every interval."""
ABOVE_GUESSING = 0.2
"""A model can do a task once it is this far from the best constant answer's accuracy to 100%."""
