"""Pinned changes to an installed vLLM."""
