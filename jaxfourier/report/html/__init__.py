"""Writes the HTML page of a report."""
