"""Finds the subspace that carries a variable, by distributed alignment search."""
