"""A sampling step's time on a device, traced and in the other ways of `steps.WAYS`, over the untraced step's."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import steps
from benchmarks.targets import Figure
from markertrace.selftests.rig import Rig

TARGET = 1.05
#: For each number of requests, how many steps are queued with no wait between them, as in serving.
BURSTS = {1: 200, 64: 100, 256: 50}
MIN_ROUNDS = 3


def measure(device: Any, folder: Path, seconds: float) -> Iterator[Figure]:
    if device.type == "cpu":
        rigs = _rigs(device, folder, requests=1)
        _round(rigs, steps.logits_for(device, 1), burst=1)
        yield _dropped(rigs["traced"], requests=1)
        return
    for requests, burst in BURSTS.items():
        yield from _compare(device, folder, requests, burst, seconds / len(BURSTS))


def _compare(device: Any, folder: Path, requests: int, burst: int, seconds: float) -> Iterator[Figure]:
    rigs, logits = _rigs(device, folder, requests), steps.logits_for(device, requests)
    _round(rigs, logits, burst)  # compiles
    rounds: list[dict[str, float]] = []
    deadline = time.monotonic() + seconds
    while len(rounds) < MIN_ROUNDS or time.monotonic() < deadline:
        rounds.append(_round(rigs, logits, burst))
    means = {way: statistics.mean(times[way] for times in rounds) for way in rigs}
    untraced = means.pop("untraced")
    detail = f"{untraced / burst * 1e6:.0f} us untraced, {len(rounds)} rounds"
    for way, mean in means.items():
        limit = TARGET if way == "traced" else None
        yield Figure(f"{requests} requests: {way} step, over untraced", mean / untraced, limit, detail=detail)
    yield _dropped(rigs["traced"], requests)


def _rigs(device: Any, folder: Path, requests: int) -> dict[str, Rig]:
    return {way: steps.prepared(way, device, requests, folder)[0] for way in steps.WAYS}


def _round(rigs: dict[str, Rig], logits: Any, burst: int) -> dict[str, float]:
    """The seconds that one burst takes in each way. The ways take turns, so drift touches all alike.

    Each burst adds its requests anew, so that every one of them has a forced close in it. The writer's work is done
    inside the traced burst, on the same thread, which charges all of it to tracing.
    """
    times = {}
    for way, rig in rigs.items():
        batch = steps.new_requests(rig, way, rig.shape.slots, budget=2 * burst)
        before = time.perf_counter()
        for _ in range(burst):
            rig.sample_and_commit(batch, logits)
        if way == "traced":
            rig.tracer.writer.drain()
        if rig.device.type == "cuda":
            torch.cuda.synchronize(rig.device)
        times[way] = time.perf_counter() - before
    return times


def _dropped(traced: Rig, requests: int) -> Figure:
    """A tracer that has given its requests up is quick for the wrong reason."""
    return Figure(f"{requests} requests: given up by the tracer", traced.tracer.writer.requests_dropped, 0, "")
