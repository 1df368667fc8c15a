"""Analyses that change activations and measure the effect on the answer."""
