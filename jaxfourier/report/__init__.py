"""Turns results into figures, tables and one HTML page. No analysis is computed here."""
