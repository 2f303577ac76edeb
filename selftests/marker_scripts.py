"""What the marker gate plays on each runner: which scenarios, on which rigs, and in which batches."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from markertrace.format.header import V1, Markers
from markertrace.runtime_patches.tracer.layout import Shape
from markertrace.selftests import marker_cases, v1_cases
from markertrace.selftests.marker_cases import LONG_MARKERS, Scenario, Turn
from markertrace.selftests.rig import Rig
from markertrace.selftests.v1_rig import AnyRig, V1Rig

SLOTS = 8
_WANTED_LOGIT = 60.0
#: A step holds about three copies of its logits on V2, and six on V1.
_MAX_LOGIT_BYTES = {Rig: 12 << 20, V1Rig: 6 << 20}
_SMALL_VOCABULARY = 256
_WITH_THREE_DRAFTS = Shape(SLOTS, 4, _SMALL_VOCABULARY, 64)
_WITH_NO_DRAFTS = Shape(SLOTS, 1, _SMALL_VOCABULARY, 64)


@dataclasses.dataclass(frozen=True)
class Script:
    """Scenarios, and the markers and sizes of the rigs that play them."""

    markers: Markers
    shape: Shape
    scenarios: Sequence[Scenario]
    rig: type[AnyRig] = Rig

    def play(self, rigs: Sequence[AnyRig]) -> Iterator[tuple[dict[str, Turn], Any]]:
        """Yields each step's turns and logits, while those requests are on the rigs. They are the same every time."""
        noise = torch.Generator().manual_seed(0)
        for batch in self._batches():
            for rig in rigs:
                _add_requests(rig, batch)
            for number in range(max(len(scenario.turns) for scenario in batch)):
                playing = [scenario for scenario in batch if number < len(scenario.turns)]
                if number % 2:  # a runner reorders its batch too
                    playing.reverse()
                turns = {scenario.name: scenario.turns[number] for scenario in playing}
                yield turns, self._logits(turns, noise)
            for rig in rigs:
                for scenario in batch:  # the last slot freed is the next one given out
                    rig.remove(scenario.name)

    def _batches(self) -> Iterator[list[Scenario]]:
        """Like steps go together, so that both the plain and the rejection sampler run."""
        max_rows = max(_MAX_LOGIT_BYTES[self.rig] // (self.shape.vocabulary * 4), self.shape.rows)
        batch: list[Scenario] = []
        for scenario in self.scenarios:
            if batch and not _can_join(batch, scenario, max_rows):
                yield batch
                batch = []
            batch.append(scenario)
        yield batch

    def _logits(self, turns: dict[str, Turn], noise: Any) -> Any:
        wanted = [(token, turn.already_huge) for turn in turns.values() for token in turn.wanted]
        logits = torch.randn(len(wanted), self.shape.vocabulary, generator=noise, dtype=torch.float32, device="cpu")
        for row, (token, huge) in enumerate(wanted):
            logits[row, token] = 1e9 if huge else _WANTED_LOGIT
        return logits


def scripts_for(runner: str, device: Any, markers: Markers, served: Shape) -> list[Script]:
    """The first has the server's markers and drafts. The rest have long markers, and whatever the server lacks."""
    # Triton compiles for whether 16 divides a stride, so these sizes warm the kernels that serving will launch.
    longest = 16 * (len(markers.start) + served.rows + 1) + served.max_model_len % 16
    shape = dataclasses.replace(served, slots=SLOTS, max_model_len=longest)
    max_bytes = _MAX_LOGIT_BYTES[V1Rig if runner == V1 else Rig]
    if device.type != "cuda" or shape.rows * shape.vocabulary * 4 > max_bytes:
        markers, shape = _shrunk(markers, shape)
    return _v1_scripts(markers, shape) if runner == V1 else _v2_scripts(markers, shape)


def _v2_scripts(markers: Markers, shape: Shape) -> list[Script]:
    with_long_markers = marker_cases.for_long_markers()
    if shape.rows == 1:
        any_markers = marker_cases.for_any_markers(LONG_MARKERS, drafts=3)
        with_long_markers += [scenario for scenario in any_markers if scenario.turns[0].drafts]
    return [
        Script(markers, shape, marker_cases.for_any_markers(markers, shape.rows - 1)),
        Script(LONG_MARKERS, _WITH_THREE_DRAFTS, with_long_markers),
    ]


def _v1_scripts(markers: Markers, shape: Shape) -> list[Script]:
    long_markers = Script(LONG_MARKERS, _WITH_NO_DRAFTS, v1_cases.for_long_markers(), V1Rig)
    scenarios = v1_cases.without_drafts(markers, alone=shape.rows > 1)
    if shape.rows > 1:
        return [Script(markers, shape, scenarios + v1_cases.with_drafts(markers, shape.rows - 1), V1Rig), long_markers]
    three_drafts = Script(LONG_MARKERS, _WITH_THREE_DRAFTS, v1_cases.with_drafts(LONG_MARKERS, 3), V1Rig)
    return [Script(markers, shape, scenarios, V1Rig), long_markers, three_drafts]


def _shrunk(markers: Markers, shape: Shape) -> tuple[Markers, Shape]:
    """Markers of the same lengths and pattern, in a small vocabulary."""
    ids = sorted({token for sequence in markers for token in sequence})
    small = Markers(*(tuple(_SMALL_VOCABULARY + ids.index(token) for token in sequence) for sequence in markers))
    vocabulary = _SMALL_VOCABULARY + 16 * (len(ids) // 16 + 1) + shape.vocabulary % 16
    return small, dataclasses.replace(shape, vocabulary=vocabulary)


def _can_join(batch: list[Scenario], scenario: Scenario, max_rows: int) -> bool:
    rows = [member.most_rows for member in (*batch, scenario)]
    runs_alone = scenario.follows or batch[0].follows
    same_sampler = (rows[0] == 1) == (rows[-1] == 1)
    return same_sampler and not runs_alone and len(batch) < SLOTS and sum(rows) <= max_rows


def _add_requests(rig: AnyRig, batch: list[Scenario]) -> None:
    for scenario in batch:
        rig.add(
            scenario.name,
            scenario.prompt,
            max_tokens=sum(len(turn.commits) for turn in scenario.turns),
            thinking_token_budget=scenario.budget,
            temperature=scenario.temperature,
        )
