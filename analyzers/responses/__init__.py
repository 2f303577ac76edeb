"""Reads what clients sent and received."""
