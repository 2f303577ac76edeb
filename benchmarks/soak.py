"""Looks for a race in the ring: many steps are in flight while the writer's thread reads.

Every request has a token and a budget of its own, so a slab that is lost, torn or mixed up cannot pass.
"""

from __future__ import annotations

import dataclasses
import json
import random
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import steps
from benchmarks.fleet import CLOSE, OPEN, ROWS
from benchmarks.targets import Figure
from markertrace.analyzers.analysis import analyze
from markertrace.format.header import COPIED
from markertrace.runtime_patches.tracer.settings import DEFAULT_PATH
from markertrace.runtime_patches.tracer.tracer import Tracer
from markertrace.selftests.rig import Rig

MAX_ARRIVAL_S = 10
_PAUSE_S = 0.0005
#: About a tenth of a second. With no model to run, the device would otherwise keep up with the host.
_HEAD_START_CYCLES = 200_000_000


class WaveSize(NamedTuple):
    requests: int
    steps: int


ON_A_GPU = WaveSize(requests=64, steps=100)
ON_A_CPU = WaveSize(requests=2, steps=2)


class SoakRequest(NamedTuple):
    name: str
    token: int  # all that its model says
    forced_at: int

    @property
    def budget(self) -> int:
        return self.forced_at + 1  # its prompt has spent one token


class _EagerReader:
    """Runs the writer's rounds back to back, where a server runs one or two a second, so that reads meet writes."""

    def __init__(self, tracer: Tracer) -> None:
        self._ring, self._writer = tracer.ring, tracer.writer
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._read)
        self.reads = 0
        self.early_reads = 0  # those that stopped at a slab which was queued and had not arrived

    def __enter__(self) -> _EagerReader:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopping.set()
        self._thread.join()
        self._writer.drain(everything=True)

    def catches_up(self) -> bool:
        deadline = time.monotonic() + MAX_ARRIVAL_S
        while self._ring.tail < self._ring.head and time.monotonic() < deadline:
            time.sleep(_PAUSE_S)
        return self._ring.tail == self._ring.head

    def _read(self) -> None:
        while not self._stopping.wait(_PAUSE_S):
            queued = self._ring.head
            self._writer.drain()
            self.reads += 1
            self.early_reads += self._ring.tail < queued


def measure(device: Any, folder: Path, seconds: float, ring: str = COPIED) -> Iterator[Figure]:
    size, seconds = (ON_A_CPU, 0) if device.type == "cpu" else (ON_A_GPU, seconds)
    rig = empty_rig(device, folder / "trace", size, ring)
    forced_at, detail = {}, f"{ring} ring"
    with _EagerReader(rig.tracer) as reader, (folder / "responses").open("w") as responses:
        for requests in waves(size, seconds):
            for response in run_wave(rig, requests, size.steps):
                print(json.dumps(response), file=responses)
            forced_at |= {request.name: request.forced_at for request in requests}
            if not reader.catches_up():
                detail += f"; slab {rig.tracer.ring.tail} never arrived"
                break

    receipt = analyze(logs=folder / "trace", responses=folder / "responses", rules="exact")
    right = sum(_is_right(entry, forced_at[entry["id"]]) for entry in receipt.entries())
    yield Figure(f"soak: requests lost or mixed, of {len(forced_at)}", len(forced_at) - right, 0, "", detail)
    if device.type == "cuda":  # a CPU finishes each step before it returns
        met = f"{reader.early_reads} of {reader.reads} reads did"
        yield Figure("soak: no read met a slab in flight", int(reader.early_reads == 0), 0, "", met)


def empty_rig(device: Any, folder: Path, size: WaveSize, ring: str = COPIED) -> Rig:
    """Traced, and with no request yet."""
    path = dataclasses.replace(DEFAULT_PATH, ring=ring)
    rig, _ = steps.prepared("traced", device, size.requests, folder, path=path)
    for name in list(rig.histories):
        rig.remove(name)
    return rig


def waves(size: WaveSize, seconds: float) -> Iterator[list[SoakRequest]]:
    """One wave that compiles, and then more until the time is up: at least one, which uses the slots again."""
    chance = random.Random(0)

    def wave() -> list[SoakRequest]:
        return [
            SoakRequest(f"{chance.getrandbits(64):x}", chance.randrange(100, OPEN), chance.randrange(size.steps))
            for _ in range(size.requests)
        ]

    yield wave()
    deadline = time.monotonic() + seconds
    yield wave()
    while time.monotonic() < deadline:
        yield wave()


def run_wave(rig: Rig, requests: list[SoakRequest], step_count: int) -> Iterator[dict[str, Any]]:
    """Yields each request's tokens, from vLLM's own history, in the form of a response."""
    logits = torch.zeros(len(requests), ROWS, rig.shape.vocabulary, device=rig.device)
    for number, request in enumerate(requests):
        rig.add(
            request.name, [OPEN, request.token], thinking_token_budget=request.budget, temperature=0.0, max_tokens=4096
        )
        logits[number, :, request.token] = 30.0
    logits = logits.flatten(end_dim=1)
    batch = rig.batch({request.name: [request.token] * (ROWS - 1) for request in requests})
    if rig.device.type == "cuda":
        torch.cuda._sleep(_HEAD_START_CYCLES)
    for _ in range(step_count):
        rig.sample_and_commit(batch, logits)

    for name, token, _ in requests:
        slot = rig.states.req_id_to_index[name]
        length = int(rig.states.total_len.gpu[slot])  # waits for the device
        tokens = rig.states.all_token_ids.gpu[slot, 2:length].tolist()
        choice = {"index": 0, "token_ids": tokens, "finish_reason": "abort"}
        yield {"id": name, "prompt_token_ids": [OPEN, token], "choices": [choice]}
        rig.remove(name)


def _is_right(entry: dict[str, Any], forced_at: int) -> bool:
    return entry["forced_indices"] == [forced_at] and entry["output"]["token_ids"].index(CLOSE) == forced_at
