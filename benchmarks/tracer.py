"""The tracer's cost on the host, with no GPU: python -m benchmarks.tracer [host] [gil] [bytes] [memory]

Kernels are compiled for sm_90 and go through all of Triton's launch path but the driver's call. The logits are
narrow, as no kernel reads them. The driver's own time for a launch or a copy, and any wait, is not in these figures.
"""

import itertools
import random
import resource
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import torch

from benchmarks import absent_gpu
from benchmarks.figures import machine, show
from benchmarks.fleet import BUDGET, CLOSE, MARKERS, OPEN, OUTPUT, PROMPT, ROLES, STOP, Traffic, modelless_tracer
from benchmarks.steps import WAYS, logits_for, prepared
from markertrace.runtime_patches.frontend.outputs import FinishedOutput
from markertrace.runtime_patches.frontend.recorder import Recorder
from markertrace.runtime_patches.tracer.disclosure import Disclosure
from markertrace.runtime_patches.tracer.log import process_identity
from markertrace.runtime_patches.tracer.sinks import Folder

#: Requests -> the decode step that the tracer's time is set against, in seconds.
STEP_S = {1: 0.010, 64: 0.015, 256: 0.030}
REQUESTS_FOR_BYTES = 2048


def writer_seconds(folder, requests, steps, prompt=PROMPT, markers_only=False):
    """For each step: the worker's admissions, ends and copy, and the writer's thread at its own pace."""
    tracer, states = modelless_tracer(folder / f"writer-{requests}", requests, markers_only=markers_only)
    traffic, spent, waited = Traffic(tracer, states, requests, prompt), 0.0, 0.0
    for _ in range(steps):
        before = time.thread_time()
        traffic.turn_over()
        spent += time.thread_time() - before
        slabs = traffic.next_slabs()
        before = time.thread_time()
        tracer.ring.push(slabs)
        if (waited := waited + STEP_S[requests]) >= tracer.writer.period_s:
            tracer.writer.drain()
            waited = 0.0
        spent += time.thread_time() - before
    assert not tracer.writer.requests_dropped
    return spent / steps


def shuffled_turns(rounds):
    """A step runs slower after one that has emptied the processor's caches, so no way may always follow another."""
    chance = random.Random(0)
    for _ in range(rounds):
        yield from chance.sample(WAYS, len(WAYS))


def host(folder):
    torch.set_num_threads(1)  # as in vLLM's workers; waiting for other threads would count as this one's time
    for requests, step_s in STEP_S.items():
        rigs = {way: prepared(way, torch.device("cpu"), requests, folder) for way in WAYS}
        rigs["traced"][0].tracer.ring.push = lambda slabs: True  # the copy is timed with the writer, on real slabs
        times, logits, launches = {way: [] for way in WAYS}, logits_for("cpu", requests, 40), {}
        for way in shuffled_turns(1000):
            rig, batch = rigs[way]
            absent_gpu.launches, before = 0, time.thread_time()
            rig.sample_and_commit(batch, logits)
            times[way].append(time.thread_time() - before)
            launches[way] = absent_gpu.launches
        own = statistics.median(times["untraced"])
        added = {
            way: statistics.median(t - u for t, u in zip(times[way], times["untraced"], strict=True)) for way in WAYS
        }
        assert added["traced"] > 0, "The machine is too busy for the hooks' time to be measured."
        writer = min(writer_seconds(folder, requests, 3000) for _ in range(3))
        total = added["traced"] + writer
        detail = f"{added['traced'] * 1e6:.0f} us in hooks + {writer * 1e6:.0f} us copying and writing"
        show(f"{requests} requests: host time, of a {step_s * 1e3:.0f} ms step", 100 * total / step_s, 1, "%", detail)
        show("  extra kernel launches", launches["traced"] - launches["untraced"], 3, "")
        show(
            "  traced, over vLLM's own host time to sample and commit",
            (own + total) / own,
            detail=f"{own * 1e6:.0f} us",
        )
        long = added["traced"] + min(writer_seconds(folder, requests, 3000, prompt=8192) for _ in range(3))
        show(f"  host time with prompts of 8,192 tokens, not {PROMPT}", 100 * long / step_s, 1, "%")
        masked = min(writer_seconds(folder, requests, 3000, markers_only=True) for _ in range(3))
        show("  copying and writing with markers only, over that with every token", masked / writer)
        for way in WAYS[2:]:  # lower bounds: their real cost is waiting for a device, and work on it
            show(f"  {way}, host code alone, over vLLM's own", (own + added[way]) / own)


def longest_wait_beside(work):
    """Runs `work` on a thread. This one keeps letting the GIL go, as torch's calls do, and times its return."""
    thread = threading.Thread(target=work)
    times = [time.perf_counter()]
    thread.start()
    while thread.is_alive():
        times.append(time.perf_counter())
        time.sleep(0.00001)
    times.append(time.perf_counter())
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def gil(folder):
    """Each wait includes the waiting thread's own sleep and waking, so it is an upper bound on the writer's hold."""
    for requests, prompt in ((64, PROMPT), (256, PROMPT), (1024, PROMPT), (256, 131_072)):
        tracer, states = modelless_tracer(folder / f"gil-{requests}-{prompt}", requests)
        traffic, waits = Traffic(tracer, states, requests, prompt), []
        for _ in range(100):
            for _ in range(round(tracer.writer.period_s / STEP_S[min(requests, 256)])):
                traffic.turn_over()
                tracer.ring.push(traffic.next_slabs())
            waits.append(longest_wait_beside(tracer.writer.drain) * 1e3)
        name = f"{requests} requests, prompts of {prompt:,}: longest wait for the GIL"
        detail = f"the median round; {statistics.quantiles(waits, n=20)[-1]:.2f} ms at 95%, {max(waits):.2f} at worst"
        show(name, statistics.median(waits), 2, " ms", detail)


def run_requests(tracer, states, count, at_each=lambda finished: None):
    traffic = Traffic(tracer, states, 256)
    traffic.ends[:] = OUTPUT
    for step in itertools.count():
        traffic.turn_over()
        if traffic.finished >= count:
            tracer.writer.drain(everything=True)
            return traffic.finished * OUTPUT + int(traffic.done.sum())
        tracer.ring.push(traffic.next_slabs())
        if step % 25 == 0:
            tracer.writer.drain()
            at_each(traffic.finished)


def server_record_bytes(folder, markers_only):
    """For one output, as Traffic makes them."""
    from vllm.sampling_params import SamplingParams

    process = process_identity("00000000", 0)
    recorder = Recorder(process, Folder(folder, process, None), MARKERS, Disclosure(markers_only, ROLES))
    tokens = [*range(BUDGET), CLOSE, *range(OUTPUT - BUDGET - 2), STOP]
    params, state = SamplingParams(stop_token_ids=[STOP]), SimpleNamespace(prompt_token_ids=[OPEN])
    for number in range(REQUESTS_FOR_BYTES):
        output = FinishedOutput(f"chatcmpl-{number:016x}-0123abcd", params, tokens, "stop", STOP, prompt_grew=False)
        recorder.finished(state, output)
        recorder.drain()
    return bytes_in(folder) / REQUESTS_FOR_BYTES


def bytes_in(folder):
    text = b"".join(file.read_bytes() for file in folder.iterdir())
    assert b" lost " not in text and b" dropped " not in text, "Records are missing, so the size would mislead."
    return len(text)


def trace_bytes(folder):
    for markers_only, target, note in ((False, 12, ""), (True, 3, ", with markers only")):
        rank = folder / f"bytes-{target}"
        tokens = run_requests(*modelless_tracer(rank, 256, markers_only=markers_only), REQUESTS_FOR_BYTES)
        show(f"bytes a token on each rank{note}", bytes_in(rank) / tokens, target, " B")
        record_bytes = server_record_bytes(folder / f"served-{target}", markers_only)
        show("  bytes of the server's record, for each output", record_bytes, unit=" B")


def memory(folder):
    sizes = {}

    def note(finished):
        sizes[finished // 10_000] = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    run_requests(*modelless_tracer(folder / "memory", 256, max_bytes=16 << 20), 100_000, note)
    show("resident memory at 100,000 requests, over that at 10,000", sizes[9] / sizes[0])
    show("  growth for each request", (sizes[9] - sizes[0]) / 90_000, 8, " B")


if __name__ == "__main__":
    # Memory comes first, as freed heap could hide a leak.
    parts = {"memory": memory, "bytes": trace_bytes, "host": host, "gil": gil}
    print(machine())
    absent_gpu.install()
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or parts:
            parts[name](Path(scratch))
