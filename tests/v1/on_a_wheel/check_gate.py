"""V1's marker gate, seen to fail on planted faults. MARKERTRACE_TEST_VLLM_SOURCE names the unpacked wheel."""

import pytest
import torch

from markertrace.format.header import V1, Markers
from markertrace.runtime_patches.runners import v1_kernels
from markertrace.runtime_patches.runners.v1_observer import Observer
from markertrace.runtime_patches.runners.v1_tracer import V1Tracer
from markertrace.runtime_patches.tracer.launchers import DirectLauncher
from markertrace.runtime_patches.tracer.layout import Shape
from markertrace.selftests import gates, marker_gate, v1_cases
from markertrace.selftests.marker_scripts import Script
from markertrace.selftests.results import GateResult
from markertrace.selftests.v1_rig import V1Rig
from markertrace.selftests.witness import Witness
from tests.selftests.builds import BUILD
from tests.tracer.rigs import MARKERS


@pytest.fixture
def budget(device):
    from vllm.v1.sample.thinking_budget_state import ThinkingBudgetStateHolder

    return ThinkingBudgetStateHolder


def short_trial(device):
    """A store after one draft, and on the first two of three."""
    gate = GateResult("marker", 0, 0)
    script = Script(MARKERS, Shape(8, 4, 256, 64), v1_cases.with_drafts(MARKERS, 3)[:3], V1Rig)
    trial = marker_gate._Trial(gate, device, script, Witness(device), "copied", live=True)
    gate.cases += trial.run()
    return gate, trial


def failure(device):
    return short_trial(device)[0].failure


def wrap(monkeypatch, owner, name, faulty):
    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: faulty(stock, *args))


def test_the_short_trial_passes_with_no_fault(device):
    gate, trial = short_trial(device)
    assert (gate.failure, trial.live_problem, trial.direct_difference()) == ("", "", "")


@pytest.mark.parametrize("error", [-1, 1])
def test_a_budget_off_by_one(device, monkeypatch, budget, error):
    wrap(monkeypatch, budget, "_init_state_entry", lambda stock, self, prompt, size: stock(self, prompt, size + error))
    assert "the stores, as [row, token], are" in failure(device)


def test_a_budget_that_miscounts_its_neighbours_drafts(device, monkeypatch, budget):
    def reversed_layout(stock, self, logits, is_bonus, drafts):
        return stock(self, logits, is_bonus, drafts[::-1])

    wrap(monkeypatch, budget, "_apply_forcing_to_logits", reversed_layout)
    assert "the stores, as [row, token], are" in failure(device)


def test_a_budget_that_writes_in_an_unknown_way(device, monkeypatch, budget):
    def through_a_view(stock, self, logits, *rest):
        stock(self, logits[:], *rest)
        return logits

    wrap(monkeypatch, budget, "_apply_forcing_to_logits", through_a_view)
    assert "the budget called __getitem__ on the logits" in failure(device)


def test_an_observer_that_changes_a_logit_by_one_bit(device, monkeypatch):
    monkeypatch.setattr(Observer, "before_write", lambda *args: args[2].view(torch.int32)[:, 77].add_(1))
    assert "tracing changed a logit" in failure(device)


def test_an_observer_that_changes_the_budgets_state(device, monkeypatch):
    monkeypatch.setattr(V1Tracer, "commit", lambda self, output: self._budget._state[0].update(scan_offset=1))
    assert "tracing changed the budget's cache" in failure(device)


def test_an_observer_that_changes_a_token(device, monkeypatch):
    wrap(monkeypatch, V1Tracer, "commit", lambda _, self, output: output.sampled_token_ids[:, 0].fill_(99))
    assert "tracing changed the tokens from [5] to [99]" in failure(device)


def test_an_observer_that_misses_the_stores(device, monkeypatch):
    monkeypatch.setattr(Observer, "before_write", lambda *args: None)
    gate, trial = short_trial(device)
    assert "the tracer logged" in gate.failure and "forced indices []" in trial.live_problem


def test_an_observer_that_takes_the_drafts_rows_for_another_requests(device, monkeypatch):
    def rows_reversed(stock, self, of_drafts, logits, write):
        stock(self, of_drafts, logits, write._replace(rows=len(logits) - 1 - write.rows))

    wrap(monkeypatch, Observer, "before_write", rows_reversed)
    assert "the tracer logged" in failure(device)


def test_an_observer_that_misses_a_swap(device, monkeypatch):
    wrap(monkeypatch, V1Tracer, "_follow", lambda stock, self, worker_ids, more: stock(self, sorted(worker_ids), more))
    assert "The tracer is not exact here" in failure(device)


def test_a_difference_in_direct_launches_is_found_and_does_not_fail_the_gate(device, monkeypatch):
    def one_step_late(stock, self, programs, variant, args, keywords):
        is_late = self._kernel is v1_kernels.note_write
        stock(self, programs, variant, (args[0], args[1] + 1, *args[2:]) if is_late else args, keywords)

    wrap(monkeypatch, DirectLauncher, "launch", one_step_late)
    gate, trial = short_trial(device)
    assert gate.failure == "" and "observed something else" in trial.direct_difference()


@pytest.mark.parametrize("rows", [1, 3])
def test_the_gate_passes_on_odd_markers_and_leaves_the_global_generator_alone(device, rows):
    before = torch.get_rng_state().tolist()
    markers = Markers(start=(21, 198), forced_end=(198, 20, 198, 700), natural_end=(700,))
    options = gates.GateOptions(markers, Shape(8, rows, 1024, 500), waive_sampling=True, runner=V1)
    receipt = gates.run(device, BUILD, options, timed_out=None)
    assert (receipt.failure, receipt.status, receipt.launches) == ("", "passed", "direct")
    assert torch.get_rng_state().tolist() == before
