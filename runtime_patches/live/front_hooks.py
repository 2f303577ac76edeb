"""The hooks that live verdicts need in vLLM's front end, besides those of `frontend/`."""

from __future__ import annotations

import functools
from typing import Any

from markertrace.analyzers.verdicts.live import no_live_verdict
from markertrace.runtime_patches.live.follower import Follower, give_up
from markertrace.runtime_patches.live.offline import MASK_ATTRIBUTE, VERDICT_ATTRIBUTE
from markertrace.runtime_patches.live.verdict import LiveVerdict
from markertrace.runtime_patches.runners.faults import report_fault


def read_notes(processor: Any, follower: Follower) -> None:
    """Have an OutputProcessor show each step's outputs to the follower first."""
    stock, states = processor.process_outputs, processor.request_states

    def process_outputs(engine_core_outputs: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            follower.take_notes(states, engine_core_outputs)
        except Exception as error:
            for output in engine_core_outputs:
                give_up(states.get(output.request_id), error)
        return stock(engine_core_outputs, *args, **kwargs)

    processor.process_outputs = process_outputs


class _MissingVerdict:
    """What a CompletionOutput shows while it has no verdict of its own: None until it ends, and then unknown."""

    def __get__(self, completion: Any, owner: type | None = None) -> dict[str, Any] | None:
        if completion is None or completion.finish_reason is None:
            return None
        return LiveVerdict(reasons=[no_live_verdict()]).to_json()


@functools.cache
def show_verdicts() -> None:
    """Give CompletionOutput its `markertrace` attribute, and keep that when deltas are merged for a slow reader."""
    from vllm.outputs import CompletionOutput, RequestOutput

    stock = RequestOutput.add

    @functools.wraps(stock)
    def add(merged: Any, next_output: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock(merged, next_output, *args, **kwargs)
        try:
            _carry_verdicts(merged.outputs, next_output.outputs)
        except Exception as error:
            report_fault("The front end, while merging outputs,", error)
        return result

    RequestOutput.add = add
    setattr(CompletionOutput, VERDICT_ATTRIBUTE, _MissingVerdict())


def _carry_verdicts(merged: list[Any], added: list[Any]) -> None:
    """vLLM merges a completion field by field, into the earlier one with the same index."""
    for final in added:
        if VERDICT_ATTRIBUTE in vars(final):
            completion = next(earlier for earlier in merged if earlier.index == final.index)
            vars(completion).update({name: vars(final)[name] for name in (VERDICT_ATTRIBUTE, MASK_ATTRIBUTE)})
