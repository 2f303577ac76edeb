"""Each check of the marker gate, seen to fail on a planted fault."""

import numpy as np
import pytest
import torch

from markertrace.errors import MarkertraceError
from markertrace.format.header import Markers
from markertrace.runtime_patches.runners.v2_observer import Observer
from markertrace.runtime_patches.tracer.layout import Shape
from markertrace.runtime_patches.tracer.log import TraceLog
from markertrace.selftests import gates, marker_cases, marker_gate
from markertrace.selftests.results import GateResult
from markertrace.selftests.witness import Witness
from tests.selftests.builds import BUILD

BUDGET = "vllm.v1.worker.gpu.sample.thinking_budget"


def failure(device, witness=None):
    """Of a short trial: the budget's edge, with and without drafts."""
    markers, gate = Markers((5,), (13,), (13,)), GateResult("marker", 0, 0)
    scenarios = [s for s in marker_cases.for_any_markers(markers, 3) if "the budget" in s.name or "row 1" in s.name]
    gate.cases += marker_gate._Trial(gate, device, markers, Shape(8, 4, 256, 64), witness or Witness(device)).run(
        scenarios
    )
    return gate.failure


def after_observing(monkeypatch, fault):
    stock = Observer.before_store
    monkeypatch.setattr(Observer, "before_store", lambda self, *args: (stock(self, *args), fault(args[2])))


def test_the_short_trial_passes_with_no_fault(device):
    assert failure(device) == ""


def test_a_store_on_the_wrong_row(device, monkeypatch):
    stock = __import__(BUDGET, fromlist=["_"]).apply_thinking_budget

    def one_row_late(logits, *args):
        shadow = torch.zeros_like(logits)
        stock(shadow, *args)
        logits.copy_(torch.where(shadow.roll(1, 0) > 0, shadow.roll(1, 0), logits))

    monkeypatch.setattr(f"{BUDGET}.apply_thinking_budget", one_row_late)
    assert "the stores, as [row, token], are [[0, 13]] and should be []" in failure(device)


@pytest.mark.parametrize("error", [-1, 1])
def test_a_budget_off_by_one(device, monkeypatch, error):
    stock = __import__(BUDGET, fromlist=["_"]).apply_thinking_budget
    monkeypatch.setattr(
        f"{BUDGET}.apply_thinking_budget", lambda x, a, b, budget, *rest: stock(x, a, b, budget + error, *rest)
    )
    assert 'failed at "one under the budget": the stores' in failure(device)


def test_an_observer_that_changes_a_logit_by_one_bit(device, monkeypatch):
    after_observing(monkeypatch, lambda args: args[0].view(torch.int32)[:, 77].add_(1))
    assert "tracing changed a logit" in failure(device)


def test_an_observer_that_changes_the_budgets_cache(device, monkeypatch):
    after_observing(monkeypatch, lambda args: args[10].fill_(-2))
    assert "tracing changed the budget's cache" in failure(device)


def test_an_observer_that_changes_a_token(device, monkeypatch):
    def overwrite(self, slots, tokens, counts):
        self._states.all_token_ids.gpu[int(slots[0]), int(self._states.total_len.gpu[slots[0]]) - 1] = 99

    monkeypatch.setattr("markertrace.runtime_patches.runners.v2_tracer.V2Tracer.commit", overwrite)
    assert "tracing changed the tokens from [20] to [99]" in failure(device)


def test_an_observer_that_misses_the_stores(device, monkeypatch):
    stock = Observer.__init__
    monkeypatch.setattr(Observer, "__init__", lambda self, *args: (stock(self, *args), self._ids.fill_(0), None)[2])
    assert "the tracer logged" in failure(device)


def test_a_dropped_record(device, monkeypatch):
    stock = TraceLog.flush

    def lossy(self, *args):
        self._lines = [line for line in self._lines if b" stores " not in line]
        stock(self, *args)

    monkeypatch.setattr(TraceLog, "flush", lossy)
    assert "does not reconcile (missing_record" in failure(device)


def test_a_witness_that_reads_something_else(device):
    class Blind:
        present = True

        def read(self, logits, floor):
            return [[0, 0]] * len(logits)

    assert "CuPy read back" in failure(device, Blind())


def test_too_much_memory(device, monkeypatch):
    monkeypatch.setattr(marker_gate, "run", lambda *args: iter(()))
    monkeypatch.setattr(gates.MemoryMeter, "peak", lambda self: 65 << 20)
    receipt = gates.run(device, BUILD, gates.GateOptions(), timed_out=None)
    assert (receipt.status, receipt.sampling.status) == ("failed", "not_run")
    assert "65 MiB, above the limit of 64" in receipt.failure


def test_the_gates_pass_on_odd_markers_and_leave_the_global_generators_alone(device):
    def state():
        return np.random.get_state()[1].tolist(), np.random.get_state()[2], torch.get_rng_state().tolist()

    before = state()
    markers = Markers(start=(21, 198), forced_end=(198, 20, 198, 700), natural_end=(700,))
    receipt = gates.run(device, BUILD, gates.GateOptions(markers, Shape(8, 1, 1024, 500)), timed_out=None)
    assert (receipt.failure, receipt.status) == ("", "passed")
    assert state() == before


@pytest.mark.gpu
def test_on_cuda_the_gates_pass_within_their_limits_and_give_their_memory_back(device):
    before = torch.cuda.memory_allocated(device)
    receipt = gates.run(device, BUILD, gates.GateOptions(require_cupy=True), timed_out=None)
    assert (receipt.failure, receipt.summary().device) == ("", "cuda")
    assert torch.cuda.memory_allocated(device) <= before


def test_a_full_device_is_not_blamed_on_vllm(device, monkeypatch):
    def full(*args):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(marker_gate, "run", full)
    with pytest.raises(MarkertraceError, match="Free about 1 GiB"):
        gates.run(device, BUILD, gates.GateOptions(), timed_out=None)
