"""Finds the attention heads, the edges between them, and the subspaces that a model uses."""
