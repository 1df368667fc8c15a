"""Analyses of what can be read from a model's activations."""
