"""The second hop: the engine core puts each output's note in `trace_headers`, a map that every output already has.

vLLM reads only the W3C trace context from that map, and no response shows it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from markertrace.runtime_patches.live.notes import DROPPED_KEY, NO_STORE_HEADERS, NOTE_KEY, NotedTokens
from markertrace.runtime_patches.runners.faults import report_fault


def stamp(outputs: Iterable[Any], tokens: NotedTokens) -> None:
    """Give each EngineCoreOutput of a step its note."""
    notes = tokens.notes
    for output in outputs:
        ours = {NOTE_KEY: notes[output.request_id]} if output.request_id in notes else NO_STORE_HEADERS
        # A map that is there is the request's own, so it is copied.
        output.trace_headers = {**output.trace_headers, **ours} if output.trace_headers else ours


def stamp_step(scheduler: Any, outputs_by_client: Any, tokens: Any) -> None:
    if not isinstance(tokens, NotedTokens):
        return
    for batch in outputs_by_client.values():
        stamp(batch.outputs, tokens)
        if tokens.dropped and batch.outputs:
            _pass_on_drops(scheduler, batch.outputs[0], tokens.dropped)


def _pass_on_drops(scheduler: Any, output: Any, total: int) -> None:
    """Each drop is told to one front end only, so that the sum over several is exact."""
    if untold := total - getattr(scheduler, "markertrace_drops_told", 0):
        output.trace_headers = {**output.trace_headers, DROPPED_KEY: str(untold)}
        scheduler.markertrace_drops_told = total


@functools.cache
def install() -> None:
    """The hook goes on the base class, which the asynchronous scheduler calls too."""
    from vllm.v1.core.sched.scheduler import Scheduler

    stock = Scheduler.update_from_output

    @functools.wraps(stock)
    def update_from_output(scheduler: Any, scheduler_output: Any, model_runner_output: Any) -> Any:
        outputs_by_client = stock(scheduler, scheduler_output, model_runner_output)
        try:
            stamp_step(scheduler, outputs_by_client, model_runner_output.sampled_token_ids)
        except Exception as error:
            report_fault("The engine, while passing on the live notes,", error)
        return outputs_by_client

    Scheduler.update_from_output = update_from_output
