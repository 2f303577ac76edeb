"""The figures that need CUDA: python -m benchmarks.gpu

With TRITON_INTERPRET=1 it runs the same code, briefly, on a CPU. That checks the benchmark and measures nothing.
"""

import itertools
import json
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import steps
from benchmarks.figures import show
from benchmarks.fleet import CLOSE, OPEN, ROWS
from markertrace.analyzers.analysis import analyze
from markertrace.selftests import interpreter

REHEARSAL = interpreter.is_active()


def wait(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def step_times(device, folder, requests, rounds, burst):
    """Bursts of steps with no wait between them, as in serving. The ways take turns, so drift touches all alike.

    Each burst adds its requests anew, so that every one of them has a forced close in it. The writer's work is done
    inside the traced burst, on the same thread, which charges all of it to tracing.
    """
    rigs = {way: steps.prepared(way, device, requests, folder) for way in steps.WAYS}
    logits, times = steps.logits_for(device, requests), {way: [] for way in rigs}
    for _, (way, (rig, _)) in itertools.product(range(rounds + 1), rigs.items()):
        batch = steps.new_requests(rig, way, requests, budget=2 * burst)
        before = time.perf_counter()
        for _ in range(burst):
            rig.sample_and_commit(batch, logits)
        if way == "traced":
            rig.tracer.writer.drain()
        wait(device)
        times[way].append(time.perf_counter() - before)
    assert not rigs["traced"][0].tracer.writer.requests_dropped
    untraced = statistics.mean(times["untraced"][1:])  # the first round compiles
    for way in steps.WAYS[1:]:
        ratio, limit = statistics.mean(times[way][1:]) / untraced, 1.05 if way == "traced" else None
        show(f"{requests} requests: {way} step, over untraced", ratio, limit, detail=f"{untraced / burst * 1e6:.0f} us")


def soak(device, folder, waves, requests, burst):
    """Many steps in flight while the writer reads. Every request has tokens of its own, so a mix-up cannot pass."""
    rig, _ = steps.prepared("traced", device, requests, folder)
    for name in list(rig.histories):
        rig.remove(name)
    rig.tracer.writer.start()
    chance, expected = random.Random(0), {}
    with (folder / "responses").open("w") as responses:
        for wave in range(waves):
            own = {f"{wave}-{number}": chance.randrange(100, 150_000) for number in range(requests)}
            for name, token in own.items():
                expected[name] = chance.randrange(burst)
                rig.add(name, [OPEN, token], thinking_token_budget=expected[name] + 1, temperature=0.0, max_tokens=4096)
            logits = torch.zeros(requests * ROWS, rig.shape.vocabulary, device=device)
            logits[range(requests * ROWS), [token for token in own.values() for _ in range(ROWS)]] = 30.0
            batch = rig.batch({name: [token] * (ROWS - 1) for name, token in own.items()})
            for _ in range(burst):
                rig.sample_and_commit(batch, logits)
            wait(device)
            while rig.tracer.ring.head - rig.tracer.ring.tail > rig.tracer.ring.capacity // 2:
                time.sleep(0.01)  # with no model to run, steps come faster than any server's
            for name, token in own.items():
                slot = rig.states.req_id_to_index[name]
                tokens = rig.states.all_token_ids.gpu[slot, 2 : int(rig.states.total_len.gpu[slot])].tolist()
                assert tokens.index(CLOSE) == expected[name]
                choice = {"index": 0, "token_ids": tokens, "finish_reason": "abort"}
                print(json.dumps({"id": name, "prompt_token_ids": [OPEN, token], "choices": [choice]}), file=responses)
                rig.remove(name)
    rig.tracer.writer.stop(60)
    receipt = analyze(logs=[folder / f"traced-{requests}"], responses=[folder / "responses"], rules="exact")
    wrong = sum(entry["forced_indices"] != [expected[entry["id"]]] for entry in receipt.entries())
    show(f"soak: requests lost or mixed, of {len(expected)}", wrong, 0, "")
    return wrong


def main():
    if REHEARSAL:
        os.environ.update(interpreter.ENVIRONMENT)
        import vllm.v1.worker.cpu.shm  # noqa: F401

        interpreter.prepare()
        interpreter.route_top_p_as_on_cuda()
        print("A rehearsal in the interpreter. These are not CUDA figures, and mean nothing.")
    elif not torch.cuda.is_available():
        sys.exit("There is no CUDA device. Run this on a GPU, or check the benchmark itself with TRITON_INTERPRET=1.")
    else:
        print(torch.cuda.get_device_name(0), "torch", torch.__version__)
    device = torch.device("cpu" if REHEARSAL else "cuda:0")
    with tempfile.TemporaryDirectory() as timing, tempfile.TemporaryDirectory() as soaking:
        for requests in (1,) if REHEARSAL else (1, 64, 256):
            step_times(device, Path(timing), requests, *((1, 1) if REHEARSAL else (20, 200)))
        sys.exit(int(soak(device, Path(soaking), *((2, 2, 2) if REHEARSAL else (200, 64, 100))) > 0))


if __name__ == "__main__":
    main()
