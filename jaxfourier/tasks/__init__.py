"""Builds the arithmetic problems, tokenizes and splits them, and lays them out in batches."""
