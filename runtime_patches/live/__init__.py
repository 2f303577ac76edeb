"""Verdicts inside vLLM's own outputs: notes travel with the tokens that they describe, and the front end judges."""
