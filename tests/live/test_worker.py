"""The worker's hop, on vLLM's real sampler."""

from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.tracer.rigs import CLOSE, R, Traced


@pytest.fixture
def worker(device):
    from markertrace.runtime_patches.live import worker  # it imports vLLM, which `device` chooses

    return worker


@pytest.fixture
def stepped(device, tmp_path):
    """One step, in which the budget stored for "due" and not for "free". Returns the tracer and their slots."""
    traced = Traced(device, tmp_path)
    traced.add("due", 1)
    traced.add("free", 50)
    traced.step("due", "free")
    return traced.tracer, traced.rig.batch({"due": [], "free": []}).idx_mapping


def letters(notes):
    from markertrace.runtime_patches.live.notes import Note

    if torch.cuda.is_available():
        torch.cuda.synchronize()  # as vLLM does for the tokens
    noted = notes.attach(["due", "free"], [[CLOSE], [R]])
    return {name: Note.decode(text).observations for name, text in noted.notes.items()}


def test_a_step_costs_one_selection_and_one_copy_and_never_waits(worker, stepped):
    calls = []

    class Calls(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append((function.__name__, kwargs or {}))
            return function(*args, **(kwargs or {}))

    tracer, slots = stepped
    sender = worker.NoteSender(tracer)
    with Calls():
        notes = sender.send(slots)
    assert calls == [("index_select", {}), ("unsqueeze", {}), ("to", {"non_blocking": True})]
    assert letters(notes) == {"due": "F"}


def test_a_note_of_an_earlier_step_is_no_evidence(worker, stepped):
    from markertrace.format.records import UNSEEN

    tracer, slots = stepped
    tracer.begin_step(["due", "free"])
    assert letters(worker.NoteSender(tracer).send(slots)) == {"due": UNSEEN, "free": UNSEEN}


def test_under_sharding_each_request_takes_the_note_of_the_rank_that_sampled_it(worker, stepped):
    def gather(notes):
        by_rank = torch.cat([notes, notes])
        by_rank[0, 0] = by_rank[1, 1] = 0
        return by_rank

    tracer, slots = stepped
    assert letters(worker.NoteSender(tracer, gather).send(slots)) == {"due": "F"}


@pytest.mark.parametrize("keeps", [True, False])
def test_a_rank_that_has_failed_still_gathers(worker, stepped, monkeypatch, keeps):
    (tracer, slots), gathered = stepped, []
    sender = worker.NoteSender(tracer, lambda notes: gathered.append((notes.shape, notes.dtype)) or notes, keeps)
    sender.send(slots)
    monkeypatch.setattr(sender, "_select", lambda slots: 1 / 0)
    sender.send(slots)
    assert gathered == [gathered[0]] * 2
    assert "while selecting the live notes" in tracer.first_fault  # which would stop a start, in warm-up


def test_a_step_that_fails_in_vllm_still_raises_and_gives_its_kv_output(worker, stepped):
    tracer, slots = stepped
    failing = SimpleNamespace(get_output=lambda: 1 / 0, get_kv_connector_output=lambda: "transfers")
    output = worker.NotedOutput(failing, worker.NoteSender(tracer).send(slots), tracer)
    with pytest.raises(ZeroDivisionError):
        output.get_output()
    assert output.get_kv_connector_output() == "transfers"


def test_the_traces_drops_travel_with_the_tokens(worker, stepped):
    tracer, slots = stepped
    tracer.give_up(["free"], "planted")
    result = SimpleNamespace(req_ids=["due", "free"], sampled_token_ids=[[CLOSE], [R]])
    notes = worker.NoteSender(tracer).send(slots)
    tokens = (
        worker.NotedOutput(SimpleNamespace(get_output=lambda: result), notes, tracer).get_output().sampled_token_ids
    )
    assert (tokens, tokens.dropped) == ([[CLOSE], [R]], 1)
