"""The server's own record of each output, by which a log reconciles with no client's response."""

from __future__ import annotations

import itertools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from markertrace.format import records
from markertrace.format.header import Dropped, Markers
from markertrace.format.masking import marker_lead
from markertrace.format.names import request_name
from markertrace.format.served import OUTPUT, ServedOutput
from markertrace.runtime_patches.frontend.outputs import FinishedOutput, Listener
from markertrace.runtime_patches.runners.faults import report_fault
from markertrace.runtime_patches.tracer.disclosure import Disclosure, Mask
from markertrace.runtime_patches.tracer.encoding import encode
from markertrace.runtime_patches.tracer.exits import once_or_at_exit
from markertrace.runtime_patches.tracer.header import markers_of, roles_of
from markertrace.runtime_patches.tracer.log import process_identity
from markertrace.runtime_patches.tracer.pacing import Pacer
from markertrace.runtime_patches.tracer.requests import ids_are_randomised, split_worker_id
from markertrace.runtime_patches.tracer.settings import TracerSettings
from markertrace.runtime_patches.tracer.sinks import FRONT_END_FILES, Sink
from markertrace.runtime_patches.tracer.stop_ids import stop_ids_of

ROUND_S = 0.25
#: How much may wait for the thread, in tokens. An output counts as its own and _QUEUED_OVERHEAD more.
MAX_QUEUED = 8_000_000
_QUEUED_OVERHEAD = 100
#: Keeps one write far below the smallest cap on the files.
_LINES_IN_A_WRITE = 64


class _Queued(NamedTuple):
    output: FinishedOutput
    lead: Sequence[int]  # of its prompt
    time: int


class Recorder(Listener):
    """The event loop only queues an output. A thread makes the records and writes them, so a disk stalls nobody."""

    def __init__(self, process: str, sink: Sink, markers: Markers, disclosure: Disclosure) -> None:
        self._process, self._sink, self._markers, self._disclosure = process, sink, markers, disclosure
        self._ids_are_randomised = ids_are_randomised()
        self._queue: deque[_Queued] = deque()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="markertrace-recorder", daemon=True)
        # Moved by the event loop.
        self._size_offered = 0
        self._outputs_refused = 0
        # Moved by the thread.
        self._size_taken = 0
        self._outputs_spoilt = 0
        self._lines_dropped = 0
        self._reported = Dropped(requests=0, lines=0)
        self._sequence = 0
        self._serials = itertools.count(1)

    def finished(self, state: Any, output: FinishedOutput) -> None:
        if self._size_offered - self._size_taken > MAX_QUEUED:
            self._outputs_refused += 1
            return
        lead = marker_lead(state.prompt_token_ids or (), self._markers) if self._disclosure.markers_only else ()
        self._size_offered += _queued_size(output)
        self._queue.append(_Queued(output, lead, int(time.time())))

    def start(self) -> None:
        self._thread.start()

    def ask_to_stop(self) -> None:
        self._stopping.set()

    def stop(self, timeout_s: float = 2.0) -> None:
        """Write all that is queued. A disk that hangs is not allowed to hold up an exit."""
        self.ask_to_stop()
        self._thread.join(timeout_s)

    def _run(self) -> None:
        while not self._stopping.wait(ROUND_S):
            self.drain()
        self.drain()

    def drain(self) -> None:
        """One round."""
        pacer = Pacer()
        pacer.begin_turn()
        self._sink.tidy()
        lines: list[bytes] = []
        for _ in range(len(self._queue)):
            pacer.pause_if_due()
            lines += self._record(self._queue.popleft())
            if len(lines) >= _LINES_IN_A_WRITE:
                self._write(lines)
                lines = []
        if lines:
            self._write(lines)
        self._report_drops()

    def _record(self, queued: _Queued) -> list[bytes]:
        self._size_taken += _queued_size(queued.output)
        try:
            client_id, suffix = split_worker_id(queued.output.worker_id, self._ids_are_randomised)
            return self._lines(OUTPUT, request_name(client_id), self._describe(queued, suffix).to_json())
        except Exception as error:
            self._outputs_spoilt += 1
            report_fault("The server's record of an output", error)
            return []

    def _describe(self, queued: _Queued, suffix: str | None) -> ServedOutput:
        output = queued.output
        served = ServedOutput(suffix, queued.time, len(output.tokens), output.finish_reason, output.stop_reason)
        if not self._disclosure.markers_only:
            return served._replace(digest=records.digest_of(output.tokens))
        mask = Mask(self._markers, stop_ids_of(output.params), self._disclosure.roles, start=0)
        mask.go_on_after(queued.lead)
        return served._replace(marks=mask.marks(0, output.tokens), stop_reason=_stop_reason_without_text(output))

    def _lines(self, kind: str, name: str, body: Any) -> list[bytes]:
        serial = next(self._serials)
        lines = records.lines(self._process, self._sequence, kind, name, serial, 0, encode(body), records.SERVER_PREFIX)
        self._sequence += len(lines)
        return lines

    def _write(self, lines: list[bytes]) -> None:
        self._lines_dropped += self._sink.write(lines)

    def _report_drops(self) -> None:
        """A report that cannot be written is tried again in the next round."""
        counts = Dropped(self._outputs_refused + self._outputs_spoilt, self._lines_dropped)
        if counts == self._reported:
            return
        if not self._sink.write(self._lines("dropped", records.NO_REQUEST, counts.to_json())):
            self._reported = counts


def _stop_reason_without_text(output: FinishedOutput) -> int | str | None:
    if not isinstance(output.stop_reason, str):
        return output.stop_reason
    return "" if output.finish_reason == "stop" else None


def _queued_size(output: FinishedOutput) -> int:
    return len(output.tokens) + _QUEUED_OVERHEAD


def recorder_for(engine: Any) -> Recorder:
    """Made once the engine is, and so after vLLM has forked. Each API server has its own, and its own files."""
    settings, config = TracerSettings.read(os.environ), engine.vllm_config
    process = process_identity(os.urandom(4).hex(), rank=0)
    disclosure = Disclosure(settings.markers_only, roles_of(config.model_config))
    recorder = Recorder(process, settings.open_sink(process, FRONT_END_FILES), markers_of(config), disclosure)
    recorder.start()
    once_or_at_exit(recorder.stop)
    weakref.finalize(engine.output_processor, recorder.ask_to_stop)  # a script may make engine after engine
    return recorder
