"""Analyses of single MLP neurons."""
