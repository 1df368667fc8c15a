"""Collects a model's answers as text in a file, and reads such files. It does not need JAX."""
