"""Says what went wrong and what to do. No I/O here, and no finding changes a verdict."""
