"""`budget-row` on each release's own budget. tests/releases/test_v1_serving.py has it on a real server."""

import runpy
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from markertrace.runtime_patches.patches import overlay
from markertrace.runtime_patches.patches.catalog import select
from scripts.wheels import unpacked
from tests.patches.trees import EVERY_RELEASE, markertrace, small_copy

(PATCH,) = select(["budget-row"])
(BUDGET,) = PATCH.paths
OPEN, CLOSE, VOCABULARY = 1, 2, 4


def budget_class(site):
    """The class itself, without the half minute that importing vLLM takes."""
    imports = {
        "vllm.platforms": SimpleNamespace(current_platform=SimpleNamespace(is_rocm=lambda: False)),
        "vllm.utils.torch_utils": SimpleNamespace(async_tensor_h2d=torch.tensor, PIN_MEMORY=False),
        "vllm.v1.sample.logits_processor.interface": SimpleNamespace(BatchUpdate=object, MoveDirectionality=object),
    }
    with mock.patch.dict(sys.modules, imports):
        return runpy.run_path(site / BUDGET)["ThinkingBudgetStateHolder"]


def stored_rows(site, drafts, calls):
    """One step of three requests, of which the last two have spent their budget.

    Each call is a sampler's: how many rows its logits have, and whether they are the bonus rows.
    """
    markers = SimpleNamespace(reasoning_start_token_ids=[OPEN], reasoning_end_token_ids=[CLOSE])
    budget = budget_class(site)(markers, 8, 3, torch.device("cpu"), False)
    added = [(row, SimpleNamespace(thinking_token_budget=n), [OPEN], []) for row, n in enumerate([None, 0, 0])]
    budget.sync_batch(SimpleNamespace(added=added, removed=[], moved=[]))
    budget.update_state([[], [], []], drafts)
    results = [budget.apply_to_logits(torch.zeros(rows, VOCABULARY), is_bonus, drafts) for rows, is_bonus in calls]
    return [logits[:, CLOSE].nonzero().flatten().tolist() for logits in results]


@pytest.mark.parametrize("version", [each for each in EVERY_RELEASE if each.values[0] in PATCH.releases])
def test_only_a_plain_step_with_no_drafts_changes(version, tmp_path):
    overlay.apply(small_copy(version, tmp_path), [PATCH])

    def stock_and_patched(drafts, calls):
        return [stored_rows(site, drafts, calls) for site in (unpacked(version), tmp_path)]

    assert stock_and_patched([[], [], []], [(3, False)]) == [[[0]], [[1, 2]]]
    assert stock_and_patched([[3, 3], [], [3]], [(3, True), (3, False)]) == [[[1], [2]]] * 2
    # From 0.32, a step with no drafts goes through the verifier too.
    assert stock_and_patched([[], [], []], [(3, True), (0, False)]) == [[[1, 2], []]] * 2


def test_a_release_with_no_v1_runner_does_not_need_it(tmp_path):
    said = markertrace("patch", "apply", "budget-row", "--site-packages", small_copy("0.35.0", tmp_path))
    assert "budget-row: not needed" in said
