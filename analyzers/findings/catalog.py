"""Runs every finding that the evidence allows."""

from __future__ import annotations

from itertools import islice

from markertrace.analyzers.facts.client import RequestedBudget
from markertrace.analyzers.findings import budget, structure
from markertrace.analyzers.findings.finding import Finding
from markertrace.analyzers.findings.output import TracedOutput
from markertrace.analyzers.findings.text_split import text_split_mismatch
from markertrace.analyzers.findings.vocabulary import Vocabulary

MAX_OF_A_KIND = 20


def find(output: TracedOutput, requested: RequestedBudget | None, vocabulary: Vocabulary) -> list[Finding]:
    """Faults in the order of their indices, and then the tail."""
    kinds = [
        structure.repeated_close(output),
        structure.reasoning_exhausted(output),
        structure.missing_stop_token(output),
    ]
    if output.settings.budget is not None:
        kinds += [budget.budget_not_applied(output), budget.budget_spent_by_prompt(output)]
    if output.stores:
        kinds += [
            budget.force_lost(output),
            budget.force_not_due(output),
            budget.forced_sequence_broken(output),
            budget.forced_in_tool_call(output),
        ]
    if requested:
        kinds.append(budget.budget_not_received(output, requested))
    if vocabulary.has_text:
        kinds.append(text_split_mismatch(output, vocabulary))

    faults = [finding for kind in kinds for finding in islice(kind, MAX_OF_A_KIND)]
    faults.sort(key=lambda finding: finding.index or 0)
    return [*faults, *structure.post_stop_tail(output)]
