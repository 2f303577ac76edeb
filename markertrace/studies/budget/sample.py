"""Gathers the requests that an estimate rests on, and accounts for all the others."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from markertrace.analyzers.verdicts.codes import FORCED, NOT_RECONCILED
from markertrace.studies.budget.accuracy import Accuracy, accuracy_by_budget
from markertrace.studies.budget.curve import Need
from markertrace.studies.budget.inputs import Build, Input, Record, read_input
from markertrace.studies.budget.needs import LeftOut, is_unknown, need_of, rests_on_a_guess, usually_held_by_prompt
from markertrace.studies.budget.repeats import distinct_draws, distinct_requests


@dataclass
class Sample:
    inputs: list[Input]
    accuracy: list[Accuracy]
    builds: Counter[Build]
    #: The server starts whose build no input names.
    unnamed_starts: int
    given_twice: int
    same_draw: int
    left_out: Counter[LeftOut]
    needs: list[Need] = field(default_factory=list)
    forced_and_left_out: int = 0
    not_reconciled: int = 0
    #: How many old rows were taken to have each number of reasoning tokens in their prompts.
    guesses: Counter[int] = field(default_factory=Counter)

    def add(self, records: Sequence[Record]) -> None:
        """They are of one input, so their prompts most likely share a template."""
        rows = [record.row for record in records]
        held_by_prompt = usually_held_by_prompt(rows)
        for row in rows:
            need = need_of(row, held_by_prompt)
            if isinstance(need, LeftOut):
                self.left_out[need] += 1
                self.forced_and_left_out += FORCED in row.verdicts
                continue
            self.needs.append(need)
            self.not_reconciled += row.status == NOT_RECONCILED
            if rests_on_a_guess(row):
                self.guesses[held_by_prompt] += 1


def gather(paths: Sequence[Path]) -> Sample:
    inputs = [read_input(path, number) for number, path in enumerate(paths)]
    given = [record for each in inputs for record in each.records]
    requests = distinct_requests(given)
    known = [record for record in requests if not is_unknown(record.row)]
    draws = distinct_draws(known)
    not_judged = {each.sha256: each.not_judged for each in inputs if each.not_judged}

    sample = Sample(
        inputs=inputs,
        accuracy=accuracy_by_budget(requests),
        builds=Counter(record.build for record in known),
        unnamed_starts=len({record.row.engine or record.input_number for record in known if not record.build.vllm}),
        given_twice=len(given) - len(requests),
        same_draw=len(known) - len(draws),
        left_out=Counter({LeftOut.UNKNOWN: len(requests) - len(known), LeftOut.NOT_JUDGED: sum(not_judged.values())}),
    )
    by_input: defaultdict[int, list[Record]] = defaultdict(list)
    for record in draws:
        by_input[record.input_number].append(record)
    for records in by_input.values():
        sample.add(records)
    return sample
