"""Answers as text: collecting them into a file, and reading such files. None of it needs JAX."""
