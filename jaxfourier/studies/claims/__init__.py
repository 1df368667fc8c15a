"""Tests the claims of the papers against the runs. docs/claims.md states every rule."""
