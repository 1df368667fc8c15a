"""The transformer, its weights, and the sources that they are loaded from."""
