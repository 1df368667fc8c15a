"""Handles runs that start from other runs, and test problems that those were trained on."""
