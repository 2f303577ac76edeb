"""Compares two receipts or bundles. `comparison.compare` puts the parts together."""
