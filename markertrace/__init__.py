"""Says whether vLLM's thinking budget forced a reasoning close or the model sampled it."""

__version__ = "0.1.0"
