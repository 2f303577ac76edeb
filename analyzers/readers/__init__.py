"""Turns logs and responses, as people have them, into the model that the rules judge."""
