"""What goes into vLLM: the tracer plugin, source patches and the image layer."""
