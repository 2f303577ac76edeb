"""Runs a plan, from its preparation to its sealed bundle."""
