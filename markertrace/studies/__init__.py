"""Questions about many requests at once: how two builds differ, and which budget to choose."""
