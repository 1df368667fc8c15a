"""The figures of results."""
