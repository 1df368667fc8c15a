"""Converts results to JSON documents and CSV tables."""
