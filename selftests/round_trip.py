"""Sends a rig's records through the real ring, writer and sink, and has the analyzer judge them."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.logs import InMemory
from markertrace.format.header import PASSED, WAIVED, Build, Device, Header, Markers, SelftestSummary, Topology
from markertrace.runtime_patches.tracer.log import TraceLog, process_identity
from markertrace.runtime_patches.tracer.settings import StepPath
from markertrace.runtime_patches.tracer.sinks import Folder
from markertrace.selftests.marker_cases import Scenario
from markertrace.selftests.v1_rig import AnyRig

_WRITER_WAIT_S = 60


def rig_log(folder: Path, markers: Markers, device_type: str, max_bytes: int | None = None) -> TraceLog:
    """A rig has no server. Its header takes the gates as passed, so this log must never be shown as evidence."""
    process = process_identity("00000000", 0)
    log = TraceLog(process, Folder(folder, process, max_bytes))
    build = Build(vllm="rig", releases=(), unlisted=False, patches=(), sources={})
    device = Device(type=device_type)
    gates = {"marker": PASSED, "sampling": WAIVED}
    selftest = SelftestSummary(status=PASSED, device=device_type, gates=gates, sources_sha256=build.sources_sha256)
    header = Header(
        build=build,
        ranks=1,
        topology=Topology(sharded=False),
        markers=markers,
        shaping=(),
        roles={},
        device=device,
        selftest=selftest,
    )
    log.announce(selftest.to_json() | {"device": device}, header.to_json())
    return log


class RoundTrip:
    """Traces a rig for the length of a `with` block. Ask for its `problems` and `slabs` afterwards."""

    def __init__(self, folder: Path, rig: AnyRig, markers: Markers, path: StepPath) -> None:
        self._trace = folder / "trace"
        log = rig_log(self._trace, markers, rig.device.type)
        self._tracer = rig.trace(markers, log, every_step=True, path=path)
        self.slabs = b""  # all that the device sent
        self._pop = self._tracer.ring.pop
        self._tracer.ring.pop = self._pop_and_keep  # type: ignore[method-assign]

    def _pop_and_keep(self) -> Any:
        slabs = self._pop()
        self.slabs += slabs.tobytes()
        return slabs

    def __enter__(self) -> RoundTrip:
        self._tracer.writer.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._tracer.writer.stop(_WRITER_WAIT_S)

    def problems(self, scenarios: Sequence[Scenario], outputs: Mapping[str, list[int]]) -> Iterator[tuple[str, str]]:
        """`outputs` are the untraced rig's tokens, which stand in for the API's responses."""
        responses = [_response(scenario, outputs[scenario.name]) for scenario in scenarios]
        receipt = analyze(logs=self._trace, responses=responses, rules="exact/1")
        for scenario, entry in zip(scenarios, receipt.entries(), strict=True):
            if problem := _problem(scenario, entry):
                yield scenario.name, problem


def _response(scenario: Scenario, tokens: list[int]) -> InMemory:
    choice = {"index": 0, "token_ids": tokens, "finish_reason": "length"}
    body = {"id": scenario.name, "prompt_token_ids": scenario.prompt, "choices": [choice]}
    return InMemory(scenario.name, json.dumps(body).encode())


def _problem(scenario: Scenario, entry: dict[str, Any]) -> str:
    if entry["reasons"]:
        return "its trace does not reconcile ({code}: {message})".format(**entry["reasons"][0])
    expected = [
        (step, row, token, row < len(turn.commits), turn.wanted[row])
        for step, turn in enumerate(scenario.turns, start=1)
        for row, token in sorted(turn.stores.items())
    ]
    stores = entry["output"]["ranks"][0]["stores"]
    found = [(store["step"], store["row"], store["token"], store["kept"], store["top_token"]) for store in stores]
    if found != expected:
        return f"the tracer logged, as (step, row, token, kept, top token), {found} and not {expected}"
    for store in stores:
        probability = store["probability"]
        # The top token holds all but a vanishing part of each row's mass.
        right = 1.0 if store["token"] == store["top_token"] else 0.0
        if not isinstance(probability, float) or abs(probability - right) > 1e-3:
            return f"the tracer logged a probability of {probability} on row {store['row']}"
    return ""
