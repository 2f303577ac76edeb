"""Turns files into trace lines and API bodies, whatever carried them."""
