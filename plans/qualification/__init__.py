"""The checks that qualify a serving image."""
