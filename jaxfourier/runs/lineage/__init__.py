"""Runs that start from other runs, and the test problems that their parents were trained on."""
