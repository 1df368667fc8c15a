"""Turns a study's settings into arms that are ready to train."""
