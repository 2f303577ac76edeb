"""Starts, inspects, swaps and restores the servers that a plan uses."""
