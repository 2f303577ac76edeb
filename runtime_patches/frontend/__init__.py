"""All that knows the inside of vLLM's Python front end, and the record that it keeps of each output."""
