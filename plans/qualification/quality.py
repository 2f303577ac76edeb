"""Quality: whether the server gives the one right answer every time."""

from __future__ import annotations

import functools

from markertrace.plans.qualification import lengths
from markertrace.plans.qualification.examiner import Examiner, Trial
from markertrace.plans.qualification.results import Gate
from markertrace.plans.qualification.settings import Quality


async def run(examiner: Examiner, gate: Gate, settings: Quality) -> None:
    gate.skipped = sorted(set(settings.skip))
    for tokens in () if "retrieval" in settings.skip else settings.context_tokens:
        await lengths.find_needle(examiner, gate, f"retrieval-{tokens}", tokens, settings.attempts)
    for case in settings.all_cases:
        await examiner.check(gate, case.name, functools.partial(Trial.answer, case=case), settings.attempts)
