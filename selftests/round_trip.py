"""Sends a rig's records through the real ring, writer and sink, and has the analyzer judge them."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from markertrace.analyzers.analysis import analyze
from markertrace.format.header import Markers
from markertrace.format.records import sources_digest
from markertrace.runtime_patches.tracer.log import TraceLog, process_identity
from markertrace.runtime_patches.tracer.sinks import Folder
from markertrace.runtime_patches.tracer.tracer import Tracer
from markertrace.selftests.marker_cases import Scenario
from markertrace.selftests.rig import Rig

_WRITER_WAIT_S = 60


def rig_log(folder: Path, markers: Markers, device_type: str, max_bytes: int | None = None) -> TraceLog:
    """A rig has no server. Its header takes the gates as passed, so this log must never be shown as evidence."""
    process = process_identity("00000000", 0)
    log = TraceLog(process, Folder(folder, process, max_bytes))
    gates = {"marker": "passed", "sampling": "waived"}
    summary = {"status": "passed", "device": device_type, "gates": gates, "sources_sha256": sources_digest({})}
    header: dict[str, Any] = {
        "vllm": "rig",
        "unlisted": False,
        "ranks": 1,
        "topology": {"sharded": False},
        "device": {"type": device_type},
        "markers": markers.to_json(),
        "selftest": summary,
        **{name: [] for name in ("patches", "releases", "shaping")},
        **{name: {} for name in ("sources", "roles")},
    }
    log.announce(summary | {"device": header["device"]}, header)
    return log


class RoundTrip:
    def __init__(self, folder: Path, rig: Rig, markers: Markers) -> None:
        self._folder = folder
        log = rig_log(folder / "trace", markers, rig.device.type)
        self._tracer = rig.tracer = Tracer(rig.sampler, markers, rig.shape, log, every_step=True)

    def __enter__(self) -> RoundTrip:
        self._tracer.writer.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._tracer.writer.stop(_WRITER_WAIT_S)

    def problems(self, scenarios: Sequence[Scenario], outputs: Mapping[str, list[int]]) -> Iterator[tuple[str, str]]:
        """`outputs` are the untraced rig's tokens, which stand in for the API's responses."""
        responses = self._folder / "responses.jsonl"
        with responses.open("w") as file:
            for scenario in scenarios:
                choice = {"index": 0, "token_ids": outputs[scenario.name], "finish_reason": "length"}
                print(
                    json.dumps({"id": scenario.name, "prompt_token_ids": scenario.prompt, "choices": [choice]}),
                    file=file,
                )
        receipt = analyze(logs=[self._folder / "trace"], responses=[responses], rules="exact/1")
        for scenario, entry in zip(scenarios, receipt.entries(), strict=True):
            if problem := _problem(scenario, entry):
                yield scenario.name, problem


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
    for store in stores:  # the wanted token holds all but a vanishing part of each row's mass
        if (
            not isinstance(store["probability"], float)
            or abs(store["probability"] - (store["token"] == store["top_token"])) > 1e-3
        ):
            return f"the tracer logged a probability of {store['probability']} on row {store['row']}"
    return ""
