"""Connects vLLM's front end to the features that listen to it: in an API server, AsyncLLM and the offline LLM.

Only the engines' constructors are wrapped at first. The other hooks wait until an engine exists and its functions
are recognised. A feature that cannot be had is turned off, with a warning, and the server starts.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from markertrace.errors import MarkertraceError, Refused
from markertrace.runtime_patches.builds.comparison import why_unrecognised
from markertrace.runtime_patches.builds.needs import FRONT_END
from markertrace.runtime_patches.frontend.outputs import Listener, Outputs, guarded
from markertrace.runtime_patches.runners.refusals import say
from markertrace.runtime_patches.tracer.stop_ids import note_stale_stop_ids

#: Makes a feature's listener for a new AsyncLLM or LLMEngine, or None to pass over that engine.
#: It may raise Refused to stop the start. Any other exception only turns its feature off.
ListenerFactory = Callable[[Any], Listener | None]

_factories: dict[str, ListenerFactory] = {}


class _StopIdNoter(Listener):
    def admitted(self, state: Any, params: Any) -> None:
        note_stale_stop_ids(params)


def subscribe(feature: str, factory: ListenerFactory) -> None:
    """Call before the engine is made. `feature` names it in warnings, as in "going on without the server's record"."""
    _factories[feature] = factory
    _hook_engines()


def listen(processor: Any, listeners: Sequence[Listener]) -> None:
    """Tell the listeners of the outputs that this OutputProcessor admits from now on."""
    _hook_outputs()
    processor.markertrace_outputs = Outputs(listeners)


@functools.cache
def _hook_engines() -> None:
    try:
        from vllm.v1.engine.async_llm import AsyncLLM
        from vllm.v1.engine.llm_engine import LLMEngine
    except ImportError as error:
        _go_without(list(_factories), f"this vLLM's front end is not recognised: {error}.")
        return
    for engine_class in (AsyncLLM, LLMEngine):
        engine_class.__init__ = _then_attach(engine_class.__init__)


def _then_attach(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def init(engine: Any, *args: Any, **kwargs: Any) -> None:
        stock(engine, *args, **kwargs)
        try:
            _attach(engine)
        except Refused as error:
            say(str(error))
            raise
        except Exception as error:
            _go_without(list(_factories), f"the front end could not be hooked: {error!r}.")

    return init


def _attach(engine: Any) -> None:
    if differences := why_unrecognised(FRONT_END):
        _go_without(list(_factories), f"this vLLM's front end is not recognised: {differences}.")
        return
    is_in_process = type(engine.engine_core).__name__ == "InprocClient"
    listeners: list[Listener] = [_StopIdNoter()] if is_in_process else []
    for feature, factory in _factories.items():
        try:
            if listener := factory(engine):
                listeners.append(listener)
        except Refused:
            raise
        except Exception as error:
            _go_without([feature], str(error) if isinstance(error, MarkertraceError) else f"it raised {error!r}.")
    if listeners:
        listen(engine.output_processor, listeners)


def _go_without(features: Sequence[str], cause: str) -> None:
    say(f"Going on without {' and '.join(features)}: {cause}")


@functools.cache
def _hook_outputs() -> None:
    """These go on the classes: on each RequestState, a hook would be a cycle that keeps its prompt in memory."""
    from vllm.v1.engine.output_processor import OutputProcessor, RequestState

    add, abort, release = OutputProcessor.add_request, OutputProcessor.abort_requests, OutputProcessor._finish_request
    new_completion = RequestState._new_completion_output

    @functools.wraps(add)
    def add_request(processor: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        result = add(processor, request, *args, **kwargs)
        if outputs := _outputs_of(processor):
            guarded(outputs.admit, processor, request)
        return result

    @functools.wraps(new_completion)
    def new_completion_output(state: Any, token_ids: Any, finish_reason: Any, stop_reason: Any) -> Any:
        completion = new_completion(state, token_ids, finish_reason, stop_reason)
        if finish_reason is not None and (outputs := _outputs_of(state)):
            guarded(outputs.complete, state, completion)
        return completion

    @functools.wraps(release)
    def finish_request(processor: Any, req_state: Any, *args: Any, **kwargs: Any) -> Any:
        if outputs := _outputs_of(processor):
            guarded(outputs.release, req_state)
        return release(processor, req_state, *args, **kwargs)

    @functools.wraps(abort)
    def abort_requests(processor: Any, *args: Any, **kwargs: Any) -> Any:
        worker_ids = abort(processor, *args, **kwargs)
        if outputs := _outputs_of(processor):
            guarded(outputs.abort, worker_ids)
        return worker_ids

    OutputProcessor.add_request = add_request
    OutputProcessor.abort_requests = abort_requests
    OutputProcessor._finish_request = finish_request
    RequestState._new_completion_output = new_completion_output


def _outputs_of(owner: Any) -> Outputs | None:
    return getattr(owner, "markertrace_outputs", None)
