"""Frozen, bounded plans and the code that runs them."""
