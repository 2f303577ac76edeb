"""Reconciles worker traces with API responses. Needs only the standard library."""
