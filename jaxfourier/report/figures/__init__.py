"""Draws the figures of results."""
