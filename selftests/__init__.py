"""The gates that run vLLM's kernels on the device before weights load."""
