"""Scores the right answers, and differentiates those scores."""
