"""Turns facts into reasons and verdicts."""
