"""The V1 tracer on a release's own budget and samplers. MARKERTRACE_TEST_VLLM_SOURCE names the unpacked wheel."""

import math
import random
from collections import Counter

import pytest
import torch

from markertrace.format.bodies import Stores
from markertrace.format.header import Markers
from markertrace.runtime_patches.runners.v1_observer import Observer
from markertrace.runtime_patches.tracer.disclosure import Disclosure
from markertrace.runtime_patches.tracer.settings import DEFAULT_PATH, PLAIN_PATH, StepPath
from markertrace.selftests.live_trip import LiveTrip
from markertrace.selftests.v1_rig import V1Rig
from tests.tracer.rigs import CLOSE, MARKERS, OPEN, R, Traced, calls_of_a_step

PHRASE = 30
WITH_A_PHRASE = Markers((OPEN,), (PHRASE, CLOSE), (CLOSE,))


@pytest.fixture
def new(device, tmp_path):
    """Makes a traced rig that allows three drafts."""
    return lambda **options: Traced(device, tmp_path, rig=V1Rig, **options)


def stores_of(traced):
    """Ends every request, which must reconcile. Each one's stores, as (position, token, budget)."""
    assert not any(traced.reasons().values())
    logged = {name: map(Stores.from_json, traced.logged(name, "stores")) for name in traced.outputs}
    return [[(row.position, row.token, row.budget) for each in found for row in each.rows] for found in logged.values()]


def only_reason(entry):
    (reason,) = entry["reasons"]
    return f"{reason['code']}: {reason['message']}"


def test_a_store_has_the_logit_and_probability_from_before_it(new):
    traced = new()
    traced.add("a", 1)
    logits = torch.zeros(1, 256)
    logits[0, R], logits[0, CLOSE] = 30.0, 29.0
    traced.step("a", logits=logits)
    (store,) = traced.entries()["a"]["output"]["ranks"][0]["stores"]
    assert (store["logit"], store["top_token"]) == (29.0, R)
    assert store["probability"] == pytest.approx(1 / (1 + math.e), rel=1e-4)


def test_a_store_that_vllm_puts_on_another_requests_row_is_logged_there(new):
    traced = new()
    traced.add("bystander", None)
    traced.add("spent", 1)
    traced.step("bystander", "spent")
    assert traced.outputs == {"bystander": [CLOSE], "spent": [R]}
    assert stores_of(traced) == [[(2, CLOSE, -1)], []]


def test_two_different_stores_on_a_row_make_only_its_request_unknown(new):
    traced = new(markers=WITH_A_PHRASE)
    live = LiveTrip(traced.rig, WITH_A_PHRASE)
    traced.add("first", 1)
    traced.add("second", 1)
    live.take(traced.step("first"))
    live.take(traced.step("first", "second"))  # vLLM puts both stores on the first row
    entries = traced.entries()
    assert "the budget stored two different tokens on one of its rows" in only_reason(entries["first"])
    assert entries["second"]["reasons"] == []
    assert live._outputs.verdict("first", [OPEN, R], 1).reasons[0].code == "unobserved_row"


def test_the_same_store_twice_on_a_row_is_one_store(new):
    traced = new()
    traced.add("first", 1)
    traced.add("second", 0)
    traced.step("first", "second")
    assert stores_of(traced) == [[(2, CLOSE, 1)], []]


def test_a_step_with_no_drafts_through_the_rejection_sampler(new):
    traced = new()
    traced.rig.always_verifies = True
    traced.add("bystander", None)
    traced.add("spent", 1)
    traced.step("bystander", "spent")
    assert [entry["output"]["seen"] for entry in traced.entries().values()] == ["L", "F"]


def test_a_budget_is_skipped_or_bypassed(new, monkeypatch):
    traced = new()
    traced.add("free", None)
    traced.step("free")
    traced.add("bypassed", 1)
    monkeypatch.setattr(traced.rig.sampler, "apply_logits_processors", lambda logits, *_: logits)
    traced.step("bypassed")
    assert [entry["output"]["seen"] for entry in traced.entries().values()] == ["S", "B"]


def cells(*values):
    return torch.tensor(values)


def write_with(traced, write):
    """Has the budget call `write` on the logits, in place of its own write."""

    def forcing(logits, *_):
        result = write(logits)
        return result if torch.is_tensor(result) and result.shape == logits.shape else logits

    traced.rig.budget._apply_forcing_to_logits = forcing


def put(logits, rows=(0,), tokens=(CLOSE,), value=1e9, **options):
    indices = (cells(*rows).to(logits.device), cells(*tokens).to(logits.device))
    logits.index_put_(indices, logits.new_full((len(rows),), value), **options)


UNKNOWN_WRITES = {
    "called view": lambda logits: logits.view(-1).index_fill_(0, cells(CLOSE).to(logits.device), 1e9),
    "called __setitem__": lambda logits: logits.__setitem__((0, CLOSE), 1e9),
    "called index_put_": lambda logits: put(logits, accumulate=True),
    "called __get__": lambda logits: put(logits.data),
    "called _foreach_add_": lambda logits: torch._foreach_add_(
        [logits], [torch.eye(256).to(logits.device)[[CLOSE]] * 1e9]
    ),
    "wrote twice": lambda logits: (put(logits), put(logits)),
    "returned other logits": lambda logits: torch.eye(256).to(logits.device)[[CLOSE]],
}


@pytest.mark.parametrize("said", UNKNOWN_WRITES)
def test_a_write_that_is_not_understood_goes_through_and_its_request_is_unknown(new, said):
    traced = new()
    live = LiveTrip(traced.rig, MARKERS)
    traced.add("a", 9)
    write_with(traced, UNKNOWN_WRITES[said])
    live.take(traced.step("a"))
    assert traced.outputs["a"] == [CLOSE]
    assert f"the budget {said}" in only_reason(traced.entries()["a"])
    assert live._outputs.verdict("a", [OPEN, R], 9).reasons[0].code == "unobserved_row"


def test_a_write_that_forces_nothing_is_not_taken_for_a_store(new):
    traced = new()
    traced.add("a", 9)
    write_with(traced, lambda logits: put(logits, tokens=(R,), value=50.0))
    traced.step("a")
    assert "a value that forces nothing" in only_reason(traced.entries()["a"])


@pytest.mark.parametrize(
    "write",
    [
        lambda logits: logits.__setitem__((cells(1).to(logits.device), cells(CLOSE).to(logits.device)), 1e9),
        lambda logits: put(logits, rows=(-1,), tokens=(CLOSE - 256,)),
        lambda logits: put(logits, rows=(1,) * 15, tokens=(CLOSE,) * 15),
    ],
    ids=["as in vLLM 0.21", "from the end", "repeated"],
)
def test_other_spellings_of_the_write_are_understood(new, write):
    traced = new()
    traced.add("a", 9)
    traced.add("b", 8)
    write_with(traced, write)
    traced.step("a", "b")
    assert stores_of(traced) == [[], [(2, CLOSE, 8)]]


@pytest.mark.parametrize("method", ["set_batch", "before_write", "after_sampling"])
def test_a_fault_of_the_tracer_changes_no_token_and_spares_later_requests(new, monkeypatch, method):
    traced = new()
    traced.add("hit", 1)
    with monkeypatch.context() as patch:
        patch.setattr(Observer, method, lambda *args: 1 / 0)
        traced.step("hit")
    traced.add("later", 1)
    traced.step("later")
    assert traced.outputs == {"hit": [CLOSE], "later": [CLOSE]}
    assert traced.reasons() == {"hit": ["tracer_gave_up"], "later": []}


def test_a_length_that_moves_unobserved_gives_the_request_up(new):
    traced = new()
    traced.add("a", None)
    traced.step("a")
    traced.rig.requests["a"].output_token_ids.clear()  # as after a failed load of the KV cache
    traced.step("a")
    assert "its length changed outside the steps" in only_reason(traced.entries()["a"])


def test_a_gap_among_the_sampled_tokens_gives_the_request_up(new, monkeypatch):
    traced = new()
    traced.add("a", None)
    traced.step("a")
    commit = traced.tracer.commit
    monkeypatch.setattr(
        traced.tracer, "commit", lambda output: (output.sampled_token_ids[:, 1].fill_(-1), commit(output))
    )
    traced.step("a", drafts=3)
    assert traced.reasons() == {"a": ["tracer_gave_up"]}


def test_a_budget_that_the_runner_replaces_is_followed(new, device):
    traced = new()
    traced.add("before", None)
    traced.step("before")
    traced.rig.budget = V1Rig(device, MARKERS, traced.rig.shape).budget
    traced.add("after", 1)
    traced.step("after")
    assert traced.entries()["after"]["output"]["seen"] == "F"


def test_slots_are_reused_and_nothing_is_kept_of_an_ended_request(new):
    traced = new()
    for number in range(6):
        traced.add(f"r{number}", 1)
        traced.step(f"r{number}")
        traced.rig.remove(f"r{number}")
    assert (traced.tracer._free_slots, traced.tracer._slots, traced.tracer._prefill_lengths) == ([0], {}, {})
    assert stores_of(traced) == [[(2, CLOSE, 1)]] * 6


def test_a_batch_of_more_requests_and_stores_than_a_kernel_reads_at_once(new):
    traced = new(slots=140)
    names = [f"r{number}" for number in range(140)]
    for number, name in enumerate(names):
        traced.add(name, 1 << 40 if number < 3 else 1)  # the first is more than the kernels' integers hold
    drafts = {name: [R] * (1 + number % 2) for number, name in enumerate(names)}
    for name, tokens in traced.rig.step(drafts, traced.logits(sum(map(len, drafts.values())) + 140)).items():
        traced.outputs[name] += tokens
    assert stores_of(traced) == [[]] * 3 + [[(2, CLOSE, 1)]] * 137


def test_markers_only_shows_the_store_and_no_text(new):
    traced = new(disclosure=Disclosure(markers_only=True))
    traced.add("a", 3)
    traced.step("a")
    traced.step("a", drafts=3)
    traced.rig.remove("a")
    traced.tracer.writer.drain(everything=True)
    ((position, seen, marks),) = [record.values() for record in traced.logged("a", "marks")]
    assert (position, seen, marks, traced.logged("a", "commit")) == (2, "2LF", [[4, CLOSE]], [])


@pytest.mark.parametrize("seed", range(4))
def test_in_random_batches_the_trace_has_exactly_the_cells_that_vllm_wrote(new, seed):
    """Swaps, pauses, preemptions, early prefill chunks and uneven drafts, with all of the release's faults."""
    chance, names = random.Random(seed), ["a", "b", "c", "d"]
    traced = new(path=StepPath("direct", ("copied", "mapped")[seed % 2]))
    rig, written, prefilling = traced.rig, {name: set() for name in names}, set(names)
    for name in names:
        traced.add(name, chance.choice([None, 1, 3, 6]))
    for _ in range(14):
        if chance.random() < 0.2:
            name = chance.choice(names)
            budget = rig.requests[name].sampling_params.thinking_token_budget
            rig.add(name, traced.prompts[name], traced.outputs[name], thinking_token_budget=budget, temperature=0.0)
            prefilling.add(name)
        batch = chance.sample(names, chance.randint(2, 4))
        unfinished = [name for name in batch if name in prefilling and chance.random() < 0.3]
        counts = [0 if name in prefilling else chance.choice([0, 0, 1, 3]) for name in batch]
        drafts = {name: chance.choices([R, R, R + 1], k=n) for name, n in zip(batch, counts, strict=True)}
        shown = []
        with rig.showing_logits(lambda logits, shown=shown: shown.append(logits.cpu().clone())):
            commits = rig.step(drafts, traced.logits(sum(counts) + len(batch)), unfinished)
        rows = iter(torch.cat(shown)[rig.order_shown() or slice(None)])
        for name in batch:
            is_stored = [bool(next(rows)[CLOSE] == 1e9) for _ in range(len(drafts[name]) + 1)]
            first = len(traced.outputs[name])
            written[name] |= {first + row for row in range(len(commits[name])) if is_stored[row]}
            traced.outputs[name] += commits[name]
        prefilling -= set(batch) - set(unfinished)
    entries = traced.entries()
    assert any(written.values()) and not any(entry["reasons"] for entry in entries.values())
    seen = {name: entry["output"]["seen"] for name, entry in entries.items()}
    assert {name: {at for at, letter in enumerate(seen[name]) if letter == "F"} for name in names} == written


@pytest.mark.parametrize(("budget", "drafts", "stores"), [(1, 3, 1), (1, 0, 1), (9, 3, 0), (None, 3, 0)])
@pytest.mark.parametrize(("path", "copies"), [(DEFAULT_PATH, 1), (PLAIN_PATH, 1), (StepPath("direct", "mapped"), 0)])
@pytest.mark.parametrize("batch_changed", [False, True])
def test_a_step_costs_one_launch_and_one_copy_and_never_waits(
    new, monkeypatch, batch_changed, path, copies, budget, drafts, stores
):
    """A store adds a launch, and a change of batch an upload. Whatever is not listed could wait."""

    def count(tracer) -> Counter:
        traced.rig.tracer = tracer
        if batch_changed:
            traced.rig.input_batch.sampling_metadata = None
        return calls_of_a_step(traced, drafts, monkeypatch)

    traced = new(path=path)
    traced.add("a", budget)
    count(traced.tracer)  # a direct launcher looks each kernel up once
    added = count(traced.tracer) - count(None)
    uploads = int(batch_changed)
    assert (added.pop("launch"), added.pop("copy_", 0), added.pop("to", 0)) == (1 + stores, copies, uploads)
    assert added.pop("pin_memory", 0) == (uploads if traced.device.type == "cuda" else 0)
    assert set(added) <= {"__get__", "stride", "as_strided", "data_ptr", "frombuffer"}  # shapes, views, addresses


@pytest.mark.gpu
def test_on_cuda_a_traced_step_passes_the_sync_debug_mode(new):
    traced = new()
    traced.add("a", 1)
    batch, logits = traced.rig.batch({"a": [R] * 3}), traced.logits(4)
    traced.rig.sample_and_commit(batch, logits)  # compiles
    traced.tracer._metadata = None  # so that the batch is uploaded again

    def strictly(method):  # only the tracer, as the stand-in for vLLM's own uploads waits
        def call(*args):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return method(*args)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return call

    tracer = traced.tracer
    for owner, name in ((tracer, "begin_step"), (tracer.observer, "before_write"), (tracer, "commit")):
        setattr(owner, name, strictly(getattr(owner, name)))
    traced.rig.sample_and_commit(batch, logits)
    assert traced.tracer.first_fault == ""  # a wait inside the tracer would have raised, and been kept there
