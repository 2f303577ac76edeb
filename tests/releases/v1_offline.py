"""What an RL framework does with `LLM`. test_v1_serving.py runs it in a release's own environment."""

import sys

import markertrace
from tests.live.offline_engines import abort_sleep_and_wake, engine_settings, generate_and_chat

if __name__ == "__main__":
    markertrace.enable()
    from vllm import LLM

    llm = LLM(**engine_settings(sys.argv[1]))
    assert not llm.llm_engine.vllm_config.use_v2_model_runner
    generate_and_chat(llm)
    abort_sleep_and_wake(llm)
