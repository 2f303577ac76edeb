"""Large inputs: records wait on disk, and forked workers share the reading and the judging."""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from itertools import chain
from typing import Any, TypeVar

from markertrace.analyzers.inputs.bodies import Body
from markertrace.analyzers.inputs.sources import Digest, OnChunk, Source, ignore, stored_bytes
from markertrace.analyzers.judging import Judge, JudgedChoice
from markertrace.analyzers.spool import Spool
from markertrace.analyzers.traces.index import RecordIndex, index_and_hash, index_logs
from markertrace.errors import MarkertraceError

MAX_WORKERS = 8
BATCH_BYTES = 1 << 20
#: A larger body, such as one JSON list of all the responses, is judged here. A worker would need two more copies of it.
MAX_SENT_BYTES = 16 << 20
T = TypeVar("T")

#: A forked worker finds its job here, so that the index is shared and never pickled.
_job: Callable[..., Any]


def _workers() -> int:
    # Forking a process that has other threads can leave the child with a lock that nobody will release.
    if not (hasattr(os, "fork") and hasattr(os, "pread")) or threading.active_count() > 1:
        return 1
    if multiprocessing.current_process().daemon:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_WORKERS)


def _become_worker(job: Callable[..., Any]) -> None:
    global _job
    _job = job
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, signal.SIG_DFL)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    gc.disable()  # a collection would touch, and so copy, every page that the worker inherited


def _end_with_the_parent() -> None:
    """A worker that outlived a killed analyzer would wait for ever, and hold its stdout open."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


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


def index_large_logs(files: Sequence[Source], on_chunk: OnChunk) -> tuple[RecordIndex, str | None]:
    """The index, and the hash of the files unless reading stopped at a limit."""
    has_a_pipe = any(source.size is None for source in files)  # a pipe cannot be read once more for the hash
    shares = _shares(files, 1 if has_a_pipe else min(_workers(), len(files)))
    spools = [Spool() for _ in shares]
    if len(shares) == 1:
        index, sha256 = index_and_hash(files, on_chunk, spools[0])
    else:
        index, sha256 = _index_in_workers(shares, spools, on_chunk)
    index.spools += spools
    return index, sha256


def _index_in_workers(
    shares: list[list[Source]], spools: list[Spool], on_chunk: OnChunk
) -> tuple[RecordIndex, str | None]:
    """This process hashes the files meanwhile."""

    def index_share(number: int) -> RecordIndex:
        return index_logs(shares[number], spool=spools[number])

    index, digest = RecordIndex(), Digest(on_chunk)
    with _pool(len(shares), index_share) as submit:
        pending = deque(submit(number) for number in range(len(shares)))
        files = chain.from_iterable(shares)
        for chunk in chain.from_iterable(stored_bytes(source, ignore) for source in files):
            digest.update(chunk)
            if pending[0].done() and pending[0].result().survey.limits_passed:
                break
        while pending:
            index.merge(pending.popleft().result())
    return index, None if index.survey.limits_passed else digest.hexdigest()


def _shares(files: Sequence[Source], workers: int) -> list[list[Source]]:
    """Runs of files of about equal size. They stay in order, as the older format needs."""
    total = sum(source.size or 0 for source in files) + 1
    shares: dict[int, list[Source]] = {}
    bytes_before = 0
    for source in files:
        middle = bytes_before + (source.size or 0) // 2
        shares.setdefault(middle * workers // total, []).append(source)
        bytes_before += source.size or 0
    return list(shares.values()) or [[]]


def judge_in_batches(judge: Judge, bodies: Iterable[Body]) -> Iterator[JudgedChoice]:
    """The same results as `judge.judge_bodies`, in the same order."""
    workers = _workers()
    if workers == 1:
        yield from judge.judge_bodies(bodies)
        return

    def judge_batch(batch: list[Body], bodies_before: int) -> list[JudgedChoice]:
        return list(judge.judge_bodies(batch, bodies_before))

    with _pool(workers, judge_batch) as submit:
        pending: deque[Future[list[JudgedChoice]]] = deque()
        bodies_before = 0
        for batch in _batches(bodies):
            if len(batch[-1].text) > MAX_SENT_BYTES:
                while pending:
                    yield from pending.popleft().result()
                yield from judge.judge_bodies(batch, bodies_before)
            else:
                pending.append(submit(batch, bodies_before))
            bodies_before += len(batch)
            if len(pending) > 2 * workers:  # enough to keep them busy, and no more in memory
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def _batches(bodies: Iterable[Body]) -> Iterator[list[Body]]:
    batch, size = [], 0
    for body in bodies:
        batch.append(body)
        size += len(body.text) + sum(map(len, body.events or ()))
        if size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
