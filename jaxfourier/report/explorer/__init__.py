"""Writes the explorer: one HTML file with its data, its script and Plotly inside."""
