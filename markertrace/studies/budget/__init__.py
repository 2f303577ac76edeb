"""Estimates the share of requests that any thinking budget would force."""
