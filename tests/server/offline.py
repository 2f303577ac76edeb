"""Run as `python -m tests.server.offline MODEL OPTIONS_JSON`: generates with vLLM's LLM, and exits at once."""

import json
import sys

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    llm = LLM(
        sys.argv[1],
        dtype="float32",
        max_model_len=512,
        max_num_seqs=8,
        kv_cache_memory_bytes=128 << 20,
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},
        kernel_config={"enable_jit_warmup": False},
        reasoning_parser="qwen3",
        **json.loads(sys.argv[2]),
    )
    engine = llm.llm_engine
    engine.add_request("aborted", "hi?", SamplingParams(temperature=0, max_tokens=50, thinking_token_budget=0))
    while not any(len(output.outputs[0].token_ids) >= 2 for output in engine.step()):
        pass
    engine.abort_request(["aborted"])
    (result,) = llm.generate("hi?", SamplingParams(temperature=0, max_tokens=7, thinking_token_budget=1))
    print("RESULT", json.dumps([result.request_id, result.outputs[0].token_ids, result.outputs[0].finish_reason]))
