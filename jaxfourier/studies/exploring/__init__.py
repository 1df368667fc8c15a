"""Computes what the explorer shows of each model. `report.explorer` writes the page."""
