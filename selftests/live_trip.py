"""Sends a rig's notes the way that a live server does, and has the front end's judge read them."""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from markertrace.format.header import Markers
from markertrace.runtime_patches.live.judging import LiveJudge
from markertrace.runtime_patches.live.ledger import Ledger
from markertrace.runtime_patches.live.notes import NO_STORE, NotedTokens
from markertrace.runtime_patches.live.verdict import LiveVerdict
from markertrace.runtime_patches.tracer.describe import settings_of
from markertrace.selftests.marker_cases import Scenario
from markertrace.selftests.v1_rig import AnyRig

if TYPE_CHECKING:
    from markertrace.runtime_patches.live.worker import StepNotes


class NotedOutputs:
    """Stands in for the engine and the front end: it keeps each request's tokens and ledger, and judges them."""

    def __init__(self, markers: Markers, max_length: int) -> None:
        self._judge, self._max_length = LiveJudge(markers, roles={}), max_length
        self._ledgers: dict[str, Ledger] = defaultdict(Ledger)
        self.tokens: dict[str, list[int]] = defaultdict(list)

    def take(self, names: Sequence[str], sent: list[list[int]]) -> None:
        """`sent` are a step's tokens as they leave the worker."""
        received = pickle.loads(pickle.dumps(sent))
        for name, tokens in zip(names, received, strict=True):
            note = received.notes.get(name, NO_STORE) if isinstance(received, NotedTokens) else None
            self._ledgers[name].take(len(tokens), note)
            self.tokens[name] += tokens

    def verdict(self, name: str, prompt: Sequence[int], budget: int | None) -> LiveVerdict:
        """As if the request were aborted now."""
        from vllm.sampling_params import SamplingParams

        params = SamplingParams(thinking_token_budget=budget, max_tokens=self._max_length)
        settings = settings_of(np.array(prompt, np.uint32), params, self._max_length, self._judge.markers, {})
        tokens = self.tokens[name]
        return self._judge.judge(self._ledgers[name].records(settings, tokens), tokens, "abort", None)


class LiveTrip:
    """For a rig that is traced already. Call `take` after each of its steps, and `problem` at the end."""

    def __init__(self, rig: AnyRig, markers: Markers) -> None:
        # It imports vLLM, which must wait until the caller has chosen a copy.
        from markertrace.runtime_patches.live.worker import NoteSender

        assert rig.tracer
        self._rig, self._sender = rig, NoteSender(rig.tracer)
        self._outputs = NotedOutputs(markers, rig.shape.max_model_len)
        self._in_flight: StepNotes | None = None
        rig.after_sampling = self._send

    def _send(self, batch: Any, output: Any) -> None:
        self._in_flight = self._sender.send(self._rig.places_in_notes(batch))

    def take(self, commits: dict[str, list[int]]) -> None:
        names, tokens = list(commits), list(commits.values())
        self._outputs.take(names, self._in_flight.attach(names, tokens) if self._in_flight else tokens)

    def problem(self, scenarios: Sequence[Scenario]) -> str:
        """The first scenario whose live verdict is wrong, or nothing."""
        for scenario in scenarios:
            verdict = self._outputs.verdict(scenario.name, scenario.prompt, scenario.budget)
            if verdict.reasons:
                return f'"{scenario.name}" is unknown ({verdict.reasons[0].code}: {verdict.reasons[0].message})'
            expected = _forced_indices(scenario)
            if verdict.forced_indices != expected:
                return f'"{scenario.name}" has the forced indices {verdict.forced_indices} and not {expected}'
        return ""


def _forced_indices(scenario: Scenario) -> list[int]:
    was_stored = [row in turn.stores for turn in scenario.turns for row in range(len(turn.commits))]
    return [index for index, stored in enumerate(was_stored) if stored]
