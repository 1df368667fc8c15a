"""The one-layer model of modular arithmetic, and the weights files that others publish."""
