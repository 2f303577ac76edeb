"""Reads what workers logged, in both formats."""
