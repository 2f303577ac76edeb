"""One reproducible layer on a pinned image."""
