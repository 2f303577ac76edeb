"""The GPU kit: one folder that checks markertrace on a machine with a GPU and no vLLM. See docs/guides/gpu-ci.md."""
