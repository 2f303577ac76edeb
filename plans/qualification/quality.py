"""The quality gate: whether the server gives the one right answer every time."""

from __future__ import annotations

import functools

from markertrace.plans.qualification import lengths
from markertrace.plans.qualification.check_runner import Attempt, CheckRunner
from markertrace.plans.qualification.results import GateOutcome
from markertrace.plans.qualification.settings import QualitySettings


async def run(runner: CheckRunner, gate: GateOutcome, settings: QualitySettings) -> None:
    gate.skipped = sorted(set(settings.skip))
    if "retrieval" not in settings.skip:
        for tokens in settings.context_tokens:
            await lengths.check_needle(runner, gate, f"retrieval-{tokens}", tokens, settings.attempts)
    for case in settings.all_cases:
        await runner.run_check(gate, case.name, functools.partial(Attempt.answer, case=case), settings.attempts)
