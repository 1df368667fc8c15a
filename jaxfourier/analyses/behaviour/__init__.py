"""Analyses of a model's answers: its accuracy, and the errors that it makes."""
