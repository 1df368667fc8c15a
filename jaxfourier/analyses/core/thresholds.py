"""Thresholds that several analyses share."""

MASTERED = 0.99
"""The accuracy from which a task counts as learned."""
CONFIDENCE = 0.95
"""The confidence level of every interval."""
ABOVE_GUESSING = 0.2
"""A model can do a task once it closes this share of the gap between the accuracy of the best
constant answer and 100%."""
