"""The first hop: the observer's notes leave the worker with the tokens that they describe.

vLLM's AsyncOutput makes its copy stream wait for the main one, and later waits for that stream itself. A copy that is
queued on the main stream before then has landed by the time the tokens have, so nothing here waits for the device.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.v1.outputs import AsyncModelRunnerOutput

from markertrace.runtime_patches.live.notes import Note, NotedTokens
from markertrace.runtime_patches.runners.faults import report_fault
from markertrace.runtime_patches.runners.v1_tracer import V1Tracer
from markertrace.runtime_patches.runners.v2_tracer import V2Tracer
from markertrace.runtime_patches.tracer import layout
from markertrace.runtime_patches.tracer.collate import Words, letters_of, store_row

#: Takes this rank's tensor, and returns every rank's, joined along the first axis. Each rank must call it at each step.
Gather = Callable[[Any], Any]


class StepNotes(NamedTuple):
    """One step's notes, on their way to the host."""

    copy: Any  # int32[ranks, requests, FIELDS, rows]
    step: int

    def attach(self, worker_ids: Sequence[str], tokens: list[list[int]]) -> NotedTokens:
        """Call only once the step's tokens are on the host."""
        notes = self._of_the_sampling_rank()
        is_fresh = notes[:, layout.NOTED_STEP] == self.step
        marks = np.where(is_fresh, notes[:, layout.MARK], layout.UNSEEN)
        counts = np.fromiter(map(len, tokens), np.int32, len(tokens))
        is_committed = np.arange(marks.shape[1]) < counts[:, None]
        is_unusual = is_committed & (marks != layout.DECLINED) & (marks != layout.SKIPPED)

        noted = NotedTokens(tokens)
        noted.notes, noted.dropped = {}, 0
        for request in set(is_unusual.nonzero()[0].tolist()):
            noted.notes[worker_ids[request]] = _note(notes[request], marks[request, : counts[request]]).encode()
        return noted

    def _of_the_sampling_rank(self) -> Words:
        """Under sharded sampling, that is whichever rank noted the request in this step."""
        by_rank = self.copy.numpy()
        if len(by_rank) == 1:
            return np.asarray(by_rank[0])
        owners = (by_rank[:, :, layout.NOTED_STEP, 0] == self.step).argmax(axis=0)
        return np.asarray(by_rank[owners, np.arange(len(owners))])


def _note(slab: Words, committed_marks: Words) -> Note:
    stored_rows = np.flatnonzero(committed_marks == layout.STORED).tolist()
    # No verdict depends on the number of a request's step, which only the writer counts.
    stores = [store_row(slab, row, rows_kept=len(committed_marks), step=0) for row in stored_rows]
    return Note(letters_of(committed_marks), stores)


class NoteSender:
    """Starts each step's copy. `gather` is for sharded sampling. Only a rank whose tokens are used `keeps` notes."""

    def __init__(self, tracer: V1Tracer | V2Tracer, gather: Gather | None = None, keeps: bool = True) -> None:
        self._tracer, self._observer, self._gather, self._keeps = tracer, tracer.observer, gather, keeps
        self._blank = torch.zeros_like(self._observer.notes)  # no step has the number 0

    def send(self, slots: Any) -> StepNotes | None:
        """Call after sampling, on the main stream. It never raises, and None leaves the step's tokens unobserved."""
        if not (self._keeps or self._gather):
            return None
        try:
            notes = self._select_or_blank(slots).unsqueeze(0)
            if self._gather:
                notes = self._gather(notes)
            return StepNotes(self._copy(notes), self._observer.step) if self._keeps else None
        except Exception as error:
            self._fault("while copying the live notes", error)
            return None

    def _select_or_blank(self, slots: Any) -> Any:
        """A rank that has failed still needs something to gather, or the others would wait for it for ever."""
        try:
            return self._select(slots)
        except Exception as error:
            self._fault("while selecting the live notes", error)
            return self._blank[: slots.shape[0]]

    def _select(self, slots: Any) -> Any:
        return self._observer.notes.index_select(0, slots)  # a new tensor, which the next step cannot touch

    def _copy(self, notes: Any) -> Any:
        return notes.to("cpu", non_blocking=True)

    def _fault(self, when: str, error: Exception) -> None:
        self._tracer.fault((), when, error)  # it spoils no trace, but in warm-up it stops the start
        report_fault(f"The worker, {when},", error)


def _attach(notes: StepNotes, output: Any, tracer: V1Tracer | V2Tracer) -> Any:
    """Returns the ModelRunnerOutput, with its notes unless that fails."""
    try:
        noted = notes.attach(output.req_ids, output.sampled_token_ids)
        noted.dropped = tracer.writer.records_dropped
        output.sampled_token_ids = noted
    except Exception as error:
        report_fault("The worker, while reading the live notes,", error)
    return output


class NotedOutput(AsyncModelRunnerOutput):  # type: ignore[misc]
    """Stands in for a step's output. vLLM may read it on another thread, and after the next step has begun."""

    def __init__(self, output: Any, notes: StepNotes, tracer: V1Tracer | V2Tracer) -> None:
        self._output, self._notes, self._tracer = output, notes, tracer

    def get_output(self) -> Any:
        return _attach(self._notes, self._output.get_output(), self._tracer)

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output()


def install(runner: Any, tracer: V1Tracer | V2Tracer) -> None:
    """These hooks go on the runner, and not the worker, which vLLM 0.30's Ray executor goes around."""
    sender, sample_tokens = _sender_for(runner, tracer), runner.sample_tokens
    in_flight: StepNotes | None = None

    def send(places: Any) -> None:
        nonlocal in_flight
        in_flight = sender.send(places)

    def sample_tokens_with_notes(*args: Any, **kwargs: Any) -> Any:
        nonlocal in_flight
        in_flight = None
        output = sample_tokens(*args, **kwargs)
        if in_flight is None:
            return output
        if isinstance(output, AsyncModelRunnerOutput):
            return NotedOutput(output, in_flight, tracer)
        # Without async scheduling, V1 has just waited for the tokens, on the stream that the notes went ahead on.
        return _attach(in_flight, output, tracer) if isinstance(tracer, V1Tracer) else output

    if isinstance(tracer, V1Tracer):
        _send_after_v1_samples(runner, tracer, send)
    else:
        _send_after_v2_samples(runner, send)
    runner.sample_tokens = sample_tokens_with_notes


def _send_after_v1_samples(runner: Any, tracer: V1Tracer, send: Callable[[Any], None]) -> None:
    sample = runner._sample

    def sample_then_send(*args: Any, **kwargs: Any) -> Any:
        result = sample(*args, **kwargs)
        send(tracer.places_in_notes())
        return result

    runner._sample = sample_then_send


def _send_after_v2_samples(runner: Any, send: Callable[[Any], None]) -> None:
    sample = runner.sample

    def sample_then_send(hidden_states: Any, input_batch: Any, *args: Any, **kwargs: Any) -> Any:
        result = sample(hidden_states, input_batch, *args, **kwargs)
        send(input_batch.idx_mapping)
        return result

    runner.sample = sample_then_send


def _sender_for(runner: Any, tracer: V1Tracer | V2Tracer) -> NoteSender:
    from vllm.distributed import get_tp_group

    group = get_tp_group()
    is_sharded = getattr(runner, "batch_sharder", None) is not None  # only V2 shards, from vLLM 0.29
    gather = (lambda notes: group.all_gather(notes, dim=0)) if is_sharded else None
    has_its_own_engine = runner.parallel_config.distributed_executor_backend == "external_launcher"
    return NoteSender(tracer, gather, keeps=group.rank_in_group == 0 or has_its_own_engine)
