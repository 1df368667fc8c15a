"""Reads and writes the run folder.

No other package knows its format, which docs/run-folder.md describes.
"""
