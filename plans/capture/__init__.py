"""Follows a server's log, and keeps the records of a plan's own requests."""
