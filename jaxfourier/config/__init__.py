"""Reads and validates studies: their settings, files, grids and presets."""
