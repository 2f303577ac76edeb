"""Traces the steps of vLLM's V1 model runner. Nothing here waits for the device, and nothing raises into vLLM."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any

import torch

from markertrace.format.header import Markers
from markertrace.format.records import LARGEST_BUDGET
from markertrace.runtime_patches.runners.v1_observer import Observer
from markertrace.runtime_patches.runners.v1_writes import LogitsWatch, UnknownWrite
from markertrace.runtime_patches.tracer.disclosure import FULL_DISCLOSURE, Disclosure
from markertrace.runtime_patches.tracer.launchers import LAUNCHERS
from markertrace.runtime_patches.tracer.layout import BYPASSED, DECLINED, SKIPPED, UNSEEN, Shape
from markertrace.runtime_patches.tracer.log import TraceLog
from markertrace.runtime_patches.tracer.ring import Ring, SlabSender
from markertrace.runtime_patches.tracer.settings import PLAIN_PATH, StepPath
from markertrace.runtime_patches.tracer.tracer import OVERFLOW, Placement, Tracer

_NO_SLOT = _NO_BUDGET = -1


class V1Tracer(Tracer):
    """For each step, call `begin_step` before the runner samples, and `commit` straight after.

    V1 moves requests between the rows of its batch, so the tracer gives out slots of its own.
    """

    def __init__(
        self,
        runner: Any,
        markers: Markers,
        shape: Shape,
        log: TraceLog,
        every_step: bool = False,
        path: StepPath = PLAIN_PATH,
        disclosure: Disclosure = FULL_DISCLOSURE,
    ) -> None:
        super().__init__(Ring(shape, pinned=runner.device.type == "cuda"), markers, log, every_step, disclosure)
        self._runner = runner
        self.observer = Observer(shape, runner.device, LAUNCHERS[path.launches])
        self._sender = SlabSender(self.ring, shape, runner.device, path.ring)
        self._places = torch.arange(shape.slots, device=runner.device)
        self._slots: dict[str, int] = {}
        self._free_slots: list[int] = []
        self._prefill_lengths: dict[str, int] = {}
        self._batch: list[str] = []
        self._metadata: Any = None  # the SamplingMetadata of the batch that the observer has
        self._budget: Any = None  # the ThinkingBudgetStateHolder that is hooked
        self._is_sampling = False

    def admit_from_the_runner(self, worker_id: str) -> None:
        """Call once the runner has added the request, or resumed it."""
        try:
            state = self._runner.requests[worker_id]
            prefill = state.prompt_token_ids or [0] * state.num_prompt_tokens  # embeddings have no ids
            if state.output_token_ids:
                prefill = [*prefill, *state.output_token_ids]
            self._prefill_lengths[worker_id] = len(prefill)
            self._metadata = None
            self.admit(worker_id, prefill, state.sampling_params)
        except Exception as error:
            self.fault([worker_id], "while admitting", error)

    def placement(self, worker_id: str) -> Placement:
        if worker_id not in self._slots:
            self._slots[worker_id] = self._free_slots.pop() if self._free_slots else len(self._slots)
        prompt_length = self._runner.requests[worker_id].num_prompt_tokens
        return Placement(self._slots[worker_id], prompt_length, self._runner.max_model_len)

    def finish(self, worker_ids: Iterable[str]) -> None:
        for worker_id in worker_ids:
            super().finish([worker_id])
            self._prefill_lengths.pop(worker_id, None)
            if worker_id in self._slots:
                self._free_slots.append(self._slots.pop(worker_id))

    def begin_step(self, drafts: Any) -> None:
        """`drafts` is the step's SpecDecodeMetadata, or None."""
        observer = self.observer
        observer.begin_step(drafts)
        self._is_sampling = False
        try:
            batch = self._runner.input_batch
            # The runner makes new metadata whenever it has told the budget of a change.
            if batch.sampling_metadata is not self._metadata or batch.req_ids != self._batch:
                self._follow(batch.req_ids, batch.sampling_metadata)
            observer.draft_mark = observer.last_mark = BYPASSED if self._budget.has_tracked_requests() else SKIPPED
            self._is_sampling = True
        except Exception as error:
            self.fault(self._batch, "at the start of a step", error)

    def _follow(self, worker_ids: list[str], metadata: Any) -> None:
        self._batch, self._metadata = list(worker_ids), None
        budget = metadata.thinking_budget_state_holder
        if budget is not self._budget:  # the runner replaces it when it sizes the cache
            budget.apply_to_logits = functools.partial(self._apply_budget, budget.apply_to_logits)
            self._budget = budget
        slots = list(map(self._slots.get, worker_ids, repeat(_NO_SLOT)))
        prefill_lengths = list(map(self._prefill_lengths.get, worker_ids, repeat(0)))
        self.observer.set_batch(slots, prefill_lengths, self._budgets_in_vllms_state())
        self._metadata = metadata

    def _budgets_in_vllms_state(self) -> list[int]:
        """For each request of the batch. A fault of vLLM's can make these differ from what the requests asked for."""
        states, rows = self._budget._state, range(len(self._batch))
        budgets = [states[row]["thinking_token_budget"] if row in states else _NO_BUDGET for row in rows]
        return budgets if max(budgets) <= LARGEST_BUDGET else [min(budget, LARGEST_BUDGET) for budget in budgets]

    def commit(self, sampler_output: Any) -> None:
        """V1 commits on the host, in ways that differ by mode and rank. All of them start from this output."""
        if not self._is_sampling:
            return
        self._is_sampling = False
        try:
            # With async scheduling, the host's lengths assume that every draft was accepted. The device's are right.
            tensors = sampler_output.sampled_token_ids, self._runner.seq_lens, self._runner.discard_request_mask.gpu
            if not self._sender.send(len(self._batch), self.observer.after_sampling, *tensors):
                self.give_up(self._batch, OVERFLOW)
        except Exception as error:
            self.fault(self._batch, "at the commit", error)

    def places_in_notes(self) -> Any:
        """Where each request of the last step is in the observer's notes."""
        return self._places[: len(self._batch)]

    def _apply_budget(
        self, stock: Callable[..., Any], logits: Any, predict_bonus_token: bool, *args: Any, **kwargs: Any
    ) -> Any:
        """Stands in for the budget's `apply_to_logits`, which it calls once, as vLLM would have."""
        if not self._is_sampling:
            return stock(logits, predict_bonus_token, *args, **kwargs)
        of_drafts = self.observer.are_draft_rows(predict_bonus_token)
        watch = LogitsWatch(logits, functools.partial(self.observer.before_write, of_drafts))
        with watch:
            result = stock(logits, predict_bonus_token, *args, **kwargs)
        self._mark_rows(of_drafts, watch.error, result is logits)
        return result

    def _mark_rows(self, of_drafts: bool, error: Exception | None, are_the_same_logits: bool) -> None:
        observer = self.observer
        if not are_the_same_logits:
            error = error or UnknownWrite("the budget returned other logits than it was given")
        if (observer.draft_mark if of_drafts else observer.last_mark) not in (SKIPPED, BYPASSED):
            error = error or UnknownWrite("the budget ran twice on the same rows")
        if error:
            self.fault(self._batch, "while observing the budget", error)
        mark = UNSEEN if error else DECLINED
        if of_drafts:
            observer.draft_mark = mark
        else:
            observer.last_mark = mark
