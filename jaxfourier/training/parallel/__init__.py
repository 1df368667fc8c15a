"""How runs and their arrays are divided among devices."""
