"""Real vLLM on a CPU, through Triton's interpreter. It proves logic, never CUDA."""
