"""Checks that a step's live notes are on the host by the time its tokens are, though nothing waits for them.

vLLM's own AsyncOutput copies the tokens on a stream of its own, and another thread reads each step as soon as that lets
it. Notes that had not landed would be those of another step, and their request would come out unknown.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks import soak, steps
from benchmarks.targets import Figure
from markertrace.runtime_patches.live.worker import NotedOutput, NoteSender
from markertrace.selftests.live_trip import NotedOutputs
from markertrace.selftests.rig import Rig, call_with_accepted


class _OutputThread:
    """Does for a rig what the runner's `sample_tokens` and the worker's output thread do for a server."""

    def __init__(self, rig: Rig, pool: ThreadPoolExecutor) -> None:
        self._rig, self._pool, self._sender = rig, pool, NoteSender(rig.tracer)
        self._copy_stream = torch.Stream(rig.device)
        self._reads: list[Future[None]] = []
        self.outputs = NotedOutputs(steps.MARKERS, rig.shape.max_model_len)
        self.early_reads = 0  # those that began before the device had finished their step
        rig.after_sampling = self._send

    def _send(self, batch: Any, sampled: Any) -> None:
        from vllm.v1.outputs import ModelRunnerOutput
        from vllm.v1.worker.gpu.async_utils import AsyncOutput

        notes = self._sender.send(batch.idx_mapping)
        output = call_with_accepted(
            AsyncOutput,
            model_runner_output=call_with_accepted(ModelRunnerOutput, req_ids=batch.req_ids, req_id_to_index={}),
            sampler_output=sampled,
            num_sampled_tokens=sampled.num_sampled,
            main_stream=torch.accelerator.current_stream(),
            copy_stream=self._copy_stream,
            check_ep_fault=False,
            pending_aux_output=None,
        )
        noted = NotedOutput(output, notes, self._rig.tracer) if notes else output
        self._reads.append(self._pool.submit(self._read, noted, output.copy_event))

    def _read(self, output: Any, copied: Any) -> None:
        self.early_reads += not copied.query()
        result = output.get_output()
        self.outputs.take(result.req_ids, result.sampled_token_ids)

    def wait(self) -> None:
        while self._reads:
            self._reads.pop().result()


def measure(device: Any, folder: Path, seconds: float) -> Iterator[Figure]:
    size, seconds = (soak.ON_A_CPU, 0) if device.type == "cpu" else (soak.ON_A_GPU, seconds)
    rig = soak.empty_rig(device, folder, size)
    total = wrong = 0
    with _streams_of(device), ThreadPoolExecutor(max_workers=1) as pool:
        thread = _OutputThread(rig, pool)
        for requests in soak.waves(size, seconds):
            responses = list(soak.run_wave(rig, requests, size.steps))
            thread.wait()
            rig.tracer.writer.drain()
            total += len(requests)
            wrong += sum(not _is_right(thread.outputs, *pair) for pair in zip(requests, responses, strict=True))
    yield Figure(f"live notes: requests unknown or wrong, of {total}", wrong, 0, "")
    if device.type == "cuda":  # a CPU finishes each step before it returns
        met = f"{thread.early_reads} reads did"
        yield Figure("live notes: no read met a step in flight", int(thread.early_reads == 0), 0, "", met)


def _is_right(outputs: NotedOutputs, request: soak.SoakRequest, response: dict[str, Any]) -> bool:
    verdict = outputs.verdict(request.name, response["prompt_token_ids"], request.budget)
    is_vllms_history = outputs.tokens[request.name] == response["choices"][0]["token_ids"]
    return is_vllms_history and verdict.forced_indices == [request.forced_at]


@contextlib.contextmanager
def _streams_of(device: Any) -> Iterator[None]:
    """A CPU has no streams or events, so a rehearsal stands in for them, as vLLM's own CPU worker does."""
    with contextlib.ExitStack() as stack:
        if device.type == "cpu":
            for name in ("Event", "Stream", "accelerator.set_stream", "accelerator.current_stream"):
                stack.enter_context(mock.patch(f"torch.{name}"))
        yield
