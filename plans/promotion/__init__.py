"""Switches traffic to a qualified candidate, and back."""
