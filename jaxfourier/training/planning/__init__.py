"""Estimates of memory and time, and the choice of a layout for the devices."""
