"""The work of a plan with a sweep: senders go ahead, and one judge follows them through the log.

A worker writes a request's last records about a second late, so senders do not wait for every trace. They wait while
there is a suspect: a request that may have the hunted finding, and that the judge has not seen yet.
"""

from __future__ import annotations

import asyncio
import contextlib

from markertrace.plans.recording.events import SweepHit, SweepStarted
from markertrace.plans.recording.halt import Halt
from markertrace.plans.recording.sender import Exchange
from markertrace.plans.run.context import RunContext
from markertrace.plans.run.probe import prepare, require_reply, send_trial
from markertrace.plans.spec.settings import REPEATED_CLOSE
from markertrace.plans.spec.trials import trials_of

#: How long replies gather before the log is read for all of them.
BATCH_S = 1.0


async def send_sweep(context: RunContext) -> None:
    prepare(context)
    context.journal.record_before(SweepStarted(context.plan.request_count))
    await _SweepRun(context).run()


class _SweepRun:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._until = context.plan.sweep.until if context.plan.sweep else None
        self._trials = trials_of(context.plan)
        self._senders_left = min(context.plan.limits.concurrency, context.plan.request_count)
        self._unjudged: list[Exchange] = []
        #: The numbers of the suspects that are not judged yet. `_may_send` is set while there is none.
        self._suspects: set[int] = set()
        self._may_send = asyncio.Event()
        self._may_send.set()
        self._judge_now = asyncio.Event()
        self._has_hit = False
        self._halt: Halt | None = None

    async def run(self) -> None:
        """After a hit or a halt, the requests in flight still end and are judged."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(self._senders_left):
                    tasks.create_task(self._send())
                tasks.create_task(self._judge())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        if self._halt:
            raise self._halt

    async def _send(self) -> None:
        for trial in self._trials:  # all senders draw from the one iterator
            await self._may_send.wait()
            if self._has_hit or self._halt:
                break
            try:
                exchange = await send_trial(self._context, trial)
                require_reply(exchange)
            except Halt as halt:
                self._halt = self._halt or halt
                break
            self._queue(exchange)
        self._senders_left -= 1
        if not self._senders_left:
            self._judge_now.set()

    def _queue(self, exchange: Exchange) -> None:
        self._unjudged.append(exchange)
        if self._is_suspect(exchange):
            self._suspects.add(exchange.sending.number)
            self._may_send.clear()
            self._judge_now.set()

    async def _judge(self) -> None:
        while self._senders_left or self._unjudged:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._judge_now.wait(), BATCH_S)
            self._judge_now.clear()
            batch, self._unjudged = self._unjudged, []
            if batch:
                await self._context.follower.wait_for(batch, self._context.plan.limits.trace_s)
                self._look_for_hit(batch)
            self._suspects -= {exchange.sending.number for exchange in batch}
            if self._has_hit or not self._suspects:
                self._may_send.set()

    def _look_for_hit(self, batch: list[Exchange]) -> None:
        if not self._until or self._has_hit:
            return
        entries = self._context.reconcile(batch, with_requests=True)
        ids = {entry.id for entry in entries for finding in entry.findings if finding.code == self._until}
        if ids:
            self._has_hit = True
            hits = [exchange.sending for exchange in batch if exchange.replied.response_id in ids]
            name = min(hits, key=lambda sending: sending.number).name if hits else "A request"
            self._context.journal.record_after(SweepHit(name, self._until))

    def _is_suspect(self, exchange: Exchange) -> bool:
        if self._until is None or self._has_hit:
            return False
        if self._until != REPEATED_CLOSE:
            return True  # only its trace can clear it
        # The log's header has the marker's id, so closes can be counted before the trace has come.
        return any(len(entry.closes) > 1 for entry in self._context.reconcile([exchange]))
