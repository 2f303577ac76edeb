"""Follows one engine's outputs from admission to their end, and tells its listeners of each end exactly once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from markertrace.runtime_patches.runners.faults import report_fault

ABORT, ERROR = "abort", "error"


class FinishedOutput(NamedTuple):
    """One choice as vLLM handed it on: after a stop string's cut, and before any parser."""

    worker_id: str  # as the workers know it, with a sample's number and vLLM's random suffix
    params: Any
    tokens: list[int]  # a copy, as vLLM gives its own list to the caller
    finish_reason: str
    stop_reason: int | str | None
    prompt_grew: bool  # by streaming input, so the tokens do not all follow one prompt


class Listener:
    """Hears of the outputs of one engine, on the thread that processes them. In a server that is the event loop.

    `state` is vLLM's RequestState, of which each choice has its own. A listener may keep its notes on it.
    """

    def admitted(self, state: Any, params: Any) -> None:
        """Called in the context of the caller who sent the request, and never for a pooling request."""

    def finished(self, state: Any, output: FinishedOutput) -> None:
        """Called once for each output, but not if the engine died or turned the request away on arrival."""

    def returned(self, state: Any, completion: Any) -> None:
        """Called after `finished` with each final CompletionOutput. An offline abort has none, and verl's has two."""


def guarded(call: Callable[..., None], *args: Any) -> None:
    """An exception would end vLLM's output handler, so it is only reported."""
    try:
        call(*args)
    except Exception as error:
        report_fault(call.__qualname__, error)


class _Ending(NamedTuple):
    finish_reason: str
    stop_reason: int | str | None


@dataclass(slots=True)
class _Followed:
    state: Any
    params: Any
    prompt_length: int  # on admission
    last_chunk_ending: _Ending | None = None  # with streaming input
    has_finished: bool = False


class Outputs:
    """The outputs that one OutputProcessor holds. The hooks call its methods through `guarded`."""

    def __init__(self, listeners: Sequence[Listener]) -> None:
        self._listeners = listeners
        self._followed: dict[str, _Followed] = {}

    def admit(self, processor: Any, request: Any) -> None:
        state, params = processor.request_states.get(request.request_id), request.sampling_params
        known = self._followed.get(request.request_id)
        is_another_chunk = known is not None and known.state is state
        if state is None or params is None or is_another_chunk:
            return
        self._followed[request.request_id] = _Followed(state, params, state.prompt_len)
        state.markertrace_outputs = self
        for listener in self._listeners:
            guarded(listener.admitted, state, params)

    def complete(self, state: Any, completion: Any) -> None:
        """vLLM made a CompletionOutput that has a finish reason."""
        followed = self._followed.get(state.request_id)
        if followed is not None and followed.state is state:
            ending = _Ending(completion.finish_reason, completion.stop_reason)
            if state.streaming_input and ending.finish_reason not in (ABORT, ERROR):
                followed.last_chunk_ending = ending  # more input may follow
                return
            self._finish(followed, ending)
        for listener in self._listeners:
            guarded(listener.returned, state, completion)

    def release(self, state: Any) -> None:
        """vLLM is done with the request. Streaming input can end so, after its last output."""
        followed = self._followed.pop(state.request_id, None)
        if followed is not None and followed.last_chunk_ending is not None:
            self._finish(followed, followed.last_chunk_ending)

    def abort(self, worker_ids: Iterable[str]) -> None:
        """vLLM dropped these requests. Offline, it makes no output for them."""
        for worker_id in worker_ids:
            if followed := self._followed.pop(worker_id, None):
                self._finish(followed, _Ending(ABORT, None))

    def _finish(self, followed: _Followed, ending: _Ending) -> None:
        if followed.has_finished:
            return
        followed.has_finished = True
        state = followed.state
        output = FinishedOutput(
            worker_id=state.request_id,
            params=followed.params,
            tokens=list(state.detokenizer.output_token_ids),
            finish_reason=ending.finish_reason,
            stop_reason=ending.stop_reason,
            prompt_grew=state.prompt_len != followed.prompt_length,
        )
        for listener in self._listeners:
            guarded(listener.finished, state, output)
