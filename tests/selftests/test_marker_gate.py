"""Each check of the marker gate, seen to fail on a planted fault."""

import numpy as np
import pytest
import torch

from markertrace.errors import MarkertraceError
from markertrace.format.header import Markers
from markertrace.runtime_patches.runners.v2_observer import Observer
from markertrace.runtime_patches.tracer import kernels
from markertrace.runtime_patches.tracer.launchers import DirectLauncher
from markertrace.runtime_patches.tracer.layout import Shape
from markertrace.runtime_patches.tracer.log import TraceLog
from markertrace.runtime_patches.tracer.settings import StepPath
from markertrace.selftests import gates, marker_cases, marker_gate
from markertrace.selftests.marker_scripts import Script
from markertrace.selftests.results import CaseResult, GateResult
from markertrace.selftests.witness import Witness
from tests.selftests.builds import BUILD

BUDGET = "vllm.v1.worker.gpu.sample.thinking_budget"


def short_trial(device, witness=None, ring="copied"):
    """The budget's edge, with and without drafts."""
    markers, gate = Markers((5,), (13,), (13,)), GateResult("marker", 0, 0)
    scenarios = [s for s in marker_cases.for_any_markers(markers, 3) if "the budget" in s.name or "row 1" in s.name]
    script = Script(markers, Shape(8, 4, 256, 64), scenarios)
    trial = marker_gate._Trial(gate, device, script, witness or Witness(device), ring, live=True)
    gate.cases += trial.run()
    return gate, trial


def failure(device, witness=None):
    return short_trial(device, witness)[0].failure


def after_observing(monkeypatch, fault):
    stock = Observer.before_store
    monkeypatch.setattr(Observer, "before_store", lambda self, *args: (stock(self, *args), fault(args[1])))


def test_the_short_trial_passes_with_no_fault(device):
    gate, trial = short_trial(device)
    assert (gate.failure, trial.live_problem) == ("", "")


@pytest.mark.parametrize(
    ("method", "fault", "problem"),
    [
        ("_copy", lambda sender, notes: torch.zeros_like(notes), "is unknown (unobserved_row"),
        ("_select", lambda sender, slots: sender._observer.notes[slots.roll(1)], "forced indices [] and not [0]"),
    ],
    ids=["never landed", "another request's"],
)
def test_live_notes_that_are_not_their_tokens_own(device, monkeypatch, method, fault, problem):
    monkeypatch.setattr(f"markertrace.runtime_patches.live.worker.NoteSender.{method}", fault)
    gate, trial = short_trial(device)
    assert problem in trial.live_problem and not gate.failure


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


@pytest.mark.parametrize("ring", ["copied", "mapped"])
def test_direct_launches_equal_plain_ones(device, ring):
    gate, trial = short_trial(device, ring=ring)
    assert (gate.failure, trial.direct_difference()) == ("", "")


def one_step_late(args):
    args[1] += 1


def changed_logit(args):
    args[5].view(torch.int32)[:, 77].add_(1)


def wrong_budget(args):
    args[11] = args[11] + 1  # no rule reads it, so only the comparison can tell


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (one_step_late, "observed something else"),
        (wrong_budget, "observed something else"),
        (changed_logit, "changed a logit"),
        (list.clear, "met a fault while observing the budget"),
    ],
)
def test_a_planted_difference_in_direct_launches_is_found_and_does_not_fail_the_gate(device, monkeypatch, fault, said):
    stock = DirectLauncher.launch

    def launch(self, programs, variant, args, keywords):
        args = list(args)
        if self._kernel is kernels.note_stores:
            fault(args)
        stock(self, programs, variant, args, keywords)

    monkeypatch.setattr(DirectLauncher, "launch", launch)
    gate, trial = short_trial(device)
    assert gate.failure == ""
    assert said in trial.direct_difference()


@pytest.mark.parametrize(
    ("launches", "problem", "said"),
    [("plain", "", "MARKERTRACE_LAUNCHES=plain is set"), ("direct", "it broke", "did not compare")],
)
def test_direct_launches_are_not_tried_if_unwanted_or_after_a_failure(device, monkeypatch, launches, problem, said):
    monkeypatch.setattr(marker_gate._Trial, "run", lambda self: [CaseResult("a case", problem)])
    monkeypatch.delattr(marker_gate._Trial, "direct_difference")
    options = gates.GateOptions(waive_sampling=True, path=StepPath(launches, "copied"), live=False)
    receipt = gates.run(device, BUILD, options, timed_out=None)
    assert (receipt.launches, receipt.marker.cases[-1].name) == ("plain", "a case")
    assert said in receipt.to_json()["launches"]["reason"]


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
    assert receipt.to_json()["launches"] == {"path": "direct", "reason": None}
    assert state() == before


@pytest.mark.gpu
def test_on_cuda_the_gates_pass_within_their_limits_and_give_their_memory_back(device):
    before = torch.cuda.memory_allocated(device)
    receipt = gates.run(device, BUILD, gates.GateOptions(require_cupy=True), timed_out=None)
    assert (receipt.failure, receipt.summary().device) == ("", "cuda")
    assert receipt.marker.why_not_direct == ""
    assert torch.cuda.memory_allocated(device) <= before


def test_a_full_device_is_not_blamed_on_vllm(device, monkeypatch):
    def full(*args):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(marker_gate, "run", full)
    with pytest.raises(MarkertraceError, match="Free about 1 GiB"):
        gates.run(device, BUILD, gates.GateOptions(), timed_out=None)
