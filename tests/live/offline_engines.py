"""What an RL engineer does with vLLM's Python engines. test_offline.py runs each function in a process of its own."""

import asyncio
import pickle
import sys
from pathlib import Path
from unittest import mock

import markertrace
from markertrace.analyzers.analysis import analyze
from markertrace.errors import MarkertraceError
from tests.server.client import CLOSE

PROMPT = {"prompt_token_ids": [71, 72, 30]}


def engine_settings(model):
    from vllm.config import ReasoningConfig

    return {
        "model": model,
        "dtype": "float32",
        "max_model_len": 512,
        "max_num_seqs": 8,
        "kv_cache_memory_bytes": 128 << 20,
        "enforce_eager": True,
        "compilation_config": {"custom_ops": ["none"]},
        "logprobs_mode": "processed_logits",
        "reasoning_parser": "qwen3",
        "reasoning_config": ReasoningConfig(reasoning_start_str="<think>", reasoning_end_str="</think>"),
    }


def params(budget, **more):
    from vllm import SamplingParams

    return SamplingParams(**{"temperature": 0, "max_tokens": 6, "logprobs": 0, "thinking_token_budget": budget} | more)


def assert_masks_what_vllm_forced(last, forced, parts=None):
    """vLLM's own logits say which tokens were forced. `parts` are the deltas, if `last` is one."""
    pairs = [pair for part in parts or [last] for pair in zip(part.token_ids, part.logprobs, strict=True)]
    witnessed = [index for index, (token, logits) in enumerate(pairs) if logits[token].logprob > 1e8]
    assert (last.markertrace["status"], last.markertrace["forced_indices"], witnessed) == ("observed", forced, forced)
    assert markertrace.loss_mask(last) == [int(index not in forced) for index in range(len(pairs))]


def generate_and_chat(llm):
    budgets = [params(2), params(None), params(1, n=2, temperature=1, seed=1), params(0, detokenize=False)]
    capped, free, pair, bare = (result.outputs for result in llm.generate([PROMPT] * 4, budgets, use_tqdm=False))
    (chat,) = llm.chat([{"role": "user", "content": "hi"}], params(3), use_tqdm=False)[0].outputs
    for output, forced in zip([*capped, *free, *pair, *bare, chat], [[3], [], [2], [2], [1], [4]], strict=True):
        assert_masks_what_vllm_forced(output, forced)
    assert markertrace.loss_mask(pickle.loads(pickle.dumps(chat))) == [1, 1, 1, 1, 0, 1]


def abort_sleep_and_wake(llm):
    llm.llm_engine.add_request("aborted", PROMPT, params(1, max_tokens=50))
    for _ in range(4):
        llm.llm_engine.step()
    llm.llm_engine.abort_request(["aborted"])
    llm.sleep(level=1)
    llm.wake_up()
    assert_masks_what_vllm_forced(llm.generate(PROMPT, params(2), use_tqdm=False)[0].outputs[0], [3])


#: A function under each hook, and the reason that its failure gives.
FAULTS = {
    "runners.v2_observer.Observer.before_store": "unobserved_row",
    "live.worker.NoteSender._select": "unobserved_row",
    "live.worker.NoteSender._copy": "unobserved_row",
    "live.worker.StepNotes.attach": "unobserved_row",
    "live.engine.stamp": "unobserved_row",
    "frontend.outputs.Outputs.admit": "tracer_gave_up",
    "live.follower.PromptReader": "tracer_gave_up",
    "live.follower.Follower.take_notes": "tracer_gave_up",
    "live.ledger.Ledger.take": "tracer_gave_up",
    "frontend.outputs.Outputs.complete": "tracer_gave_up",
    "live.judging.judge": "tracer_gave_up",
    "live.follower.Follower.returned": "tracer_gave_up",
}


def fail(*args, **kwargs):
    raise RuntimeError("planted")


def plant_a_fault_in_each_hook(llm):
    def generate():
        return llm.generate(PROMPT, params(0, max_tokens=2), use_tqdm=False)[0].outputs[0]

    tokens = generate().token_ids
    assert tokens[1] == CLOSE
    for target, reason in FAULTS.items():
        with mock.patch(f"markertrace.runtime_patches.{target}", fail):
            output = generate()
        verdict = output.markertrace
        assert (output.token_ids, markertrace.loss_mask(output)) == (tokens, None), target
        assert (verdict["status"], verdict["reasons"], verdict["findings"]) == ("unknown", [reason], []), target
        assert_masks_what_vllm_forced(generate(), [1])


def in_process(model):
    markertrace.enable()
    from vllm import LLM

    llm = LLM(**engine_settings(model))
    generate_and_chat(llm)
    abort_sleep_and_wake(llm)
    plant_a_fault_in_each_hook(llm)
    try:
        markertrace.enable(log_dir="too-late")
    except MarkertraceError as error:
        print(error)


def external_launcher(model):
    """Each rank has an engine of its own, and so needs its own verdicts."""
    markertrace.enable()
    from vllm import LLM

    llm = LLM(
        **engine_settings(model), tensor_parallel_size=2, distributed_executor_backend="external_launcher", seed=0
    )
    generate_and_chat(llm)
    print("this rank has its verdicts", flush=True)


def asynchronous(model):
    markertrace.enable(log_dir="trace")
    asyncio.run(_use_async_llm(model))
    entries = {entry["id"]: entry for entry in analyze(logs=[Path("trace")]).entries()}
    assert [(close["index"], close["verdict"]) for close in entries["whole"]["closes"]] == [(3, "forced")]


async def _use_async_llm(model):
    from vllm import AsyncEngineArgs
    from vllm.sampling_params import RequestOutputKind
    from vllm.v1.engine.async_llm import AsyncLLM

    drafts = {"method": "mtp", "num_speculative_tokens": 2}
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(**engine_settings(model), speculative_config=drafts))

    async def read(name, sampling, after_each):
        parts = []
        async for result in engine.generate(PROMPT, sampling, name):
            parts += result.outputs
            await after_each(name, parts)
        return parts

    async def go_on(name, parts):
        assert (parts[-1].markertrace is None) == (parts[-1].finish_reason is None)

    async def fall_behind(name, parts):
        while engine.output_processor.external_req_ids.get(name):
            await asyncio.sleep(0.05)

    async def abort_after_the_close(name, parts):
        if CLOSE in parts[-1].token_ids:
            await engine.abort(name)

    delta = RequestOutputKind.DELTA
    whole, deltas, merged, aborted = await asyncio.gather(
        read("whole", params(2), go_on),
        read("deltas", params(1, output_kind=delta, n=2, temperature=1, seed=1), go_on),
        read("merged", params(2, output_kind=delta, max_tokens=10), fall_behind),
        read("aborted", params(1, max_tokens=200, ignore_eos=True), abort_after_the_close),
    )
    assert_masks_what_vllm_forced(whole[-1], [3])
    for index in (0, 1):
        parts = [part for part in deltas if part.index == index]
        assert_masks_what_vllm_forced(parts[-1], [2], parts)
    assert (len(merged), aborted[-1].finish_reason) == (2, "abort")
    assert_masks_what_vllm_forced(merged[-1], [3], merged)
    assert_masks_what_vllm_forced(aborted[-1], [2])

    await engine.sleep(level=1)
    await engine.wake_up()
    assert_masks_what_vllm_forced((await read("awake", params(2), go_on))[-1], [3])
    engine.shutdown()


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
