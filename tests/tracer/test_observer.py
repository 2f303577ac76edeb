"""The tracer on vLLM's real kernels."""

import hashlib
import math
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from markertrace.format import records
from markertrace.format.header import Markers
from markertrace.runtime_patches.runners.v2_observer import scratch_stride
from markertrace.runtime_patches.tracer.describe import _last_position, describe_request
from markertrace.runtime_patches.tracer.disclosure import Disclosure
from markertrace.runtime_patches.tracer.pacing import Pacer
from markertrace.runtime_patches.tracer.requests import Request, SlotTenure
from markertrace.runtime_patches.tracer.settings import DEFAULT_PATH, PLAIN_PATH, StepPath
from tests.tracer.rigs import CLOSE, MARKERS, OPEN, R, Traced, calls_of_a_step


@pytest.fixture
def traced(device, tmp_path):
    return Traced(device, tmp_path)


def test_a_store_onto_a_logit_that_is_huge_already_is_seen_and_a_huge_logit_alone_is_not(traced):
    for name, budget in (("due", 1), ("not due", 50)):
        traced.add(name, budget, logit_bias={CLOSE: 1e9})
    traced.step("due", "not due")
    assert {name: entry["closes"][0]["verdict"] for name, entry in traced.entries().items()} == {
        "due": "forced",
        "not due": "sampled",
    }


def test_the_logit_and_probability_are_those_just_before_the_store(device, tmp_path):
    traced = Traced(device, tmp_path, vocabulary=9001)
    logits = torch.randn(4, 9001, generator=torch.Generator().manual_seed(1)) * 3
    logits[:, 100:5000] = logits[3, CLOSE] = float("-inf")
    traced.add("a", 1)
    traced.step("a", drafts=3, logits=logits)
    stores = traced.entries()["a"]["output"]["ranks"][0]["stores"]
    assert [store["probability"] for store in stores] == pytest.approx(logits.softmax(1)[:, CLOSE].tolist(), rel=1e-4)
    assert [store["logit"] for store in stores] == [*(pytest.approx(x) for x in logits[:3, CLOSE].tolist()), "-inf"]
    assert [store["top_token"] for store in stores] == logits.argmax(1).tolist()


def test_rows_are_numbered_within_their_verification_chunk(traced, monkeypatch):
    monkeypatch.setattr("vllm.v1.worker.gpu.spec_decode.rejection_sampler.MAX_CHUNK_BYTES", 4 * 256 * 4)
    for name, budget in (("a", 3), ("none", None), ("b", 1)):
        traced.add(name, budget)
    traced.step("a", "none", "b", drafts=3)
    assert {name: entry["output"]["seen"] for name, entry in traced.entries().items()} == {
        "a": "LLF",
        "none": "SSSS",
        "b": "F",
    }


def test_a_stage_that_is_bypassed_despite_a_budget_is_unknown_and_named(traced):
    traced.add("a", 1)
    traced.rig.sampler.needs_logits_processing[:] = False
    traced.step("a")
    entry = traced.entries()["a"]
    assert entry["reasons"][0]["code"] == "unobserved_row"
    assert (entry["findings"][0]["code"], entry["findings"][0]["evidence"]["stage"]) == (
        "budget_not_applied",
        "bypassed",
    )


def test_a_note_from_an_earlier_step_is_no_evidence(traced):
    traced.add("a", 2)
    traced.step("a", drafts=3)
    del traced.rig.sampler.apply_sampling_params  # as if another rank owned the next step
    traced.step("a", drafts=3)
    assert traced.entries()["a"]["output"]["seen"] == "LFNNNN"


def test_a_stale_cache_makes_a_store_that_was_not_due(traced):
    traced.add("a", 2, prompt=[R, R, R, R])
    traced.step("a")
    traced.rig.sampler.thinking_budget_state.cached_last_start.fill_(0)
    traced.step("a")
    finding = next(f for f in traced.entries()["a"]["findings"] if f["code"] == "force_not_due")
    assert finding["evidence"]["state"] == {"budget": 2, "last_open": 0, "last_close": -1}


def test_vllm_cuts_a_forced_end_short_at_its_natural_close(device, tmp_path):
    traced = Traced(device, tmp_path, Markers((OPEN,), (CLOSE, 40, 41), (CLOSE,)))
    traced.add("a", 1)
    traced.step("a")
    traced.step("a")
    assert [(f["code"], f["index"]) for f in traced.entries()["a"]["findings"]][-1] == ("forced_sequence_broken", 1)


def test_a_resumption_voids_what_the_scheduler_dropped(traced):
    traced.add("a", 3)
    traced.step("a", drafts=3)
    traced.outputs["a"] = [R]
    traced.rig.add("a", [OPEN, R], [R], thinking_token_budget=3, temperature=0.0)
    traced.step("a")
    entry = traced.entries()["a"]
    assert (entry["status"], entry["output"]["token_ids"], entry["forced_indices"]) == ("reconciled", [R, R], [])


def test_a_prompt_that_grows_is_given_up(traced):
    traced.add("a", 3)
    traced.step("a")
    traced.rig.add("a", [OPEN, R, R, R])
    assert traced.reasons() == {"a": ["tracer_gave_up"]}


def test_a_length_that_moves_unobserved_is_given_up(traced):
    traced.add("a", 9)
    traced.rig.tracer = None
    traced.step("a")
    traced.rig.tracer = traced.tracer
    traced.step("a")
    assert traced.reasons() == {"a": ["tracer_gave_up"]}


@pytest.mark.parametrize(("part", "budget"), [("before_store", 1), ("no_launch", None), ("after_commit", 1)])
def test_a_fault_never_reaches_vllm_and_touches_only_that_step(traced, monkeypatch, part, budget):
    traced.add("hit", budget)
    traced.add("spared", 1)
    with monkeypatch.context() as patch:
        patch.setattr(traced.tracer.observer, part, lambda *args: 1 / 0)
        traced.step("hit")
    traced.step("spared")
    assert traced.outputs["hit"] == [CLOSE if budget else R]
    assert traced.reasons() == {"hit": ["tracer_gave_up"], "spared": []}
    assert "ZeroDivisionError" in traced.tracer.first_fault


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_logits_that_a_processor_narrows_are_traced(traced, dtype):
    class Narrowing:
        def apply(self, logits, context):
            return logits.to(dtype)

    traced.add("a", 2)
    traced.rig.sampler.logits_processors.append(Narrowing())
    logits = traced.logits(1)
    logits[:, CLOSE] = 29.0
    for _ in range(2):
        traced.step("a", logits=logits)
    entry = traced.entries()["a"]
    (store,) = entry["output"]["ranks"][0]["stores"]
    assert (entry["reasons"], entry["output"]["seen"], store["logit"], store["top_token"]) == ([], "LF", 29.0, R)
    assert store["probability"] == pytest.approx(1 / (1 + math.e), rel=1e-4)


def test_a_prompt_is_described_alike_as_a_list_or_as_vllms_array_however_long(device):
    from vllm.sampling_params import SamplingParams
    from vllm.v1.request import TokenBuffer

    prompt = [*range(100, 40_000), OPEN, R, R]

    def described(prefill):
        tenure = SlotTenure(Request("id", 1, len(prompt)), 0, 0, len(prefill), prefill, SamplingParams(), 1 << 20)
        settings = describe_request(tenure, MARKERS, Disclosure(), Pacer())
        return settings.prompt_digest, settings.last_open, settings.last_close

    expected = (hashlib.sha256(struct.pack(f"<{len(prompt)}I", *prompt)).hexdigest()[:32], len(prompt) - 3, -1)
    resumed = [*prompt, CLOSE]
    assert described(resumed) == described(TokenBuffer(resumed)) == expected


@given(st.lists(st.integers(0, 2), max_size=9), st.lists(st.integers(0, 2), min_size=1, max_size=3))
def test_a_prompts_last_marker_is_found_where_the_analyzer_finds_it(prompt, marker):
    assert _last_position(np.array(prompt, np.uint32), marker) == max(records.occurrences(prompt, marker), default=-1)


@pytest.mark.parametrize("ids", [[0], [13], [154842], [0, 2, 4, 6], [40, 41, 13, 1 << 17]])
@pytest.mark.parametrize("aligned", [False, True])
def test_no_two_stores_can_share_a_cell_of_the_scratch(ids, aligned):
    stride = scratch_stride(ids, aligned)
    assert len({row * stride + token for row in range(2000) for token in ids}) == 2000 * len(ids)
    assert (stride % 16 == 0) == aligned


@pytest.mark.parametrize(("budget", "drafts", "launches"), [(1, 3, 3), (1, 0, 3), (None, 3, 2)])
@pytest.mark.parametrize(("path", "copies"), [(DEFAULT_PATH, 1), (PLAIN_PATH, 1), (StepPath("direct", "mapped"), 0)])
def test_a_step_costs_three_launches_and_one_copy_and_never_waits(
    device, tmp_path, monkeypatch, path, copies, budget, drafts, launches
):
    """Counts all that tracing adds on the worker's thread. Whatever is not in the list below could wait."""

    def count(tracer):
        traced.rig.tracer = tracer
        return calls_of_a_step(traced, drafts, monkeypatch)

    traced = Traced(device, tmp_path, path=path)
    traced.add("a", budget)
    count(traced.tracer)  # a direct launcher looks each kernel up once
    with_tracer = count(traced.tracer)
    del traced.rig.sampler.apply_sampling_params
    added = with_tracer - count(None)
    assert (added.pop("launch"), added.pop("copy_", 0)) == (launches, copies)
    assert set(added) <= {"__get__", "__getitem__", "stride", "as_strided", "data_ptr"}  # shapes, views, addresses


@pytest.mark.gpu
def test_on_cuda_a_traced_step_passes_the_sync_debug_mode(traced):
    traced.add("a", 2)
    traced.step("a", drafts=3)  # compiles
    batch, logits = traced.rig.batch({"a": [R] * 3}), traced.logits(4)
    torch.cuda.set_sync_debug_mode("error")
    try:
        traced.rig.sample_and_commit(batch, logits)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert traced.reasons() == {"a": []}  # a wait inside the tracer would have raised, and been logged as a fault


def test_tracing_draws_from_no_global_generator(traced):
    before = np.random.get_state()[1].tolist(), np.random.get_state()[2], torch.get_rng_state().tolist()
    traced.add("a", 1, temperature=0.6)
    traced.step("a", drafts=3)
    assert traced.reasons() == {"a": []}
    assert (np.random.get_state()[1].tolist(), np.random.get_state()[2], torch.get_rng_state().tolist()) == before
