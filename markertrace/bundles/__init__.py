"""Sealed evidence of a run."""
