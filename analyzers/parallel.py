"""Large inputs: records wait on disk, and forked workers share the reading and the judging."""

from __future__ import annotations

import gc
import hashlib
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from markertrace.analyzers.inputs import sources
from markertrace.analyzers.inputs.bodies import Body
from markertrace.analyzers.inputs.sources import OnChunk, Source
from markertrace.analyzers.inputs.spool import Spool
from markertrace.analyzers.judging import Judge, Outcome
from markertrace.analyzers.traces.index import Logs, read_in_turn
from markertrace.errors import MarkertraceError

MOST_WORKERS = 8
_BATCH_BYTES = 1 << 20
T = TypeVar("T")

#: A forked worker finds its job here, so that the index is shared and never pickled.
_job: Callable[..., Any]


def _workers() -> int:
    # Forking a process that has other threads can leave the child with a lock that nobody will release.
    if "fork" not in multiprocessing.get_all_start_methods() or threading.active_count() > 1:
        return 1
    if multiprocessing.current_process().daemon:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MOST_WORKERS)


def _become_worker(job: Callable[..., Any]) -> None:
    global _job
    _job = job
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.disable()  # a collection would touch, and so copy, every page that the worker inherited


def _work(*args: Any) -> Any:
    return _job(*args)


@contextmanager
def _pool(workers: int, job: Callable[..., T]) -> Iterator[Callable[..., Future[T]]]:
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _become_worker, (job,))
    try:
        yield lambda *args: pool.submit(_work, *args)
    except BrokenExecutor:
        raise MarkertraceError("A worker process was killed, perhaps for memory. Analyze fewer logs at once.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def read_large_logs(found: Logs, listed: list[Source], tick: OnChunk) -> str | None:
    """Adds the logs to `found`, and returns their hash."""
    workers = min(_workers(), len(listed)) if all(source.size is not None for source in listed) else 1
    shares = _shares(listed, workers)
    spools = [Spool() for _ in shares]
    found.spools += spools

    def read_share(number: int) -> Logs:
        logs = Logs(spools[number].descriptor)
        for source in shares[number]:
            logs.read(source)
        logs.settle(to_spool=True)
        return logs

    if len(shares) == 1:
        logs = Logs(spools[0].descriptor)
        logs_hash = read_in_turn(logs, listed, tick)
        logs.settle(to_spool=True)
        found.absorb(logs)
        return logs_hash
    limits = len(found.limits)
    with _pool(len(shares), read_share) as submit:
        pending = deque(submit(number) for number in range(len(shares)))
        digest = hashlib.sha256()
        for chunk in (chunk for source in listed for chunk in sources.stored_bytes(source, tick)):
            digest.update(chunk)
            if pending[0].done() and pending[0].result().limits:
                break
        while pending:
            found.absorb(pending.popleft().result())
    return None if len(found.limits) > limits else digest.hexdigest()


def _shares(listed: list[Source], workers: int) -> list[list[Source]]:
    """Runs of files of about equal size. They stay in order, as marker-trace/v1 needs."""
    total, done = sum(source.size or 0 for source in listed) + 1, 0
    shares: dict[int, list[Source]] = {}
    for source in listed:
        shares.setdefault((done + (source.size or 0) // 2) * workers // total, []).append(source)
        done += source.size or 0
    return list(shares.values()) or [[]]


def judge_in_batches(judge: Judge, bodies: Iterable[Body]) -> Iterator[Outcome]:
    workers = _workers()
    if workers == 1:
        for batch, before in _batches(bodies):
            yield from judge.bodies(batch, before)
        return
    with _pool(workers, judge.bodies) as submit:
        pending: deque[Future[list[Outcome]]] = deque()
        for batch, before in _batches(bodies):
            pending.append(submit(batch, before))
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def _batches(bodies: Iterable[Body]) -> Iterator[tuple[list[Body], int]]:
    batch, size, before = [], 0, 0
    for body in bodies:
        batch.append(body)
        size += len(body.text) + sum(map(len, body.events or ()))
        if size >= _BATCH_BYTES:
            yield batch, before
            batch, size, before = [], 0, before + len(batch)
    if batch:
        yield batch, before
