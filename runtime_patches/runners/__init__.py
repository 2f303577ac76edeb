"""All that knows the inside of a vLLM model runner: the hooks, and what is refused."""
