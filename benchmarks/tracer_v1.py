"""The tracer's cost on the host under the V1 runner, with no GPU: python -m benchmarks.tracer_v1

The method and its limits are those of benchmarks.tracer, on the newest release that has V1.
"""

import random
import statistics
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import absent_gpu
from benchmarks.figures import machine, show
from benchmarks.fleet import MARKERS, OPEN, OUTPUT, PROMPT, ROWS, VOCABULARY
from benchmarks.steps import TOKEN, logits_for
from benchmarks.tracer import STEP_S, writer_seconds
from markertrace.runtime_patches.tracer.layout import Shape
from markertrace.runtime_patches.tracer.settings import DEFAULT_PATH
from markertrace.selftests.round_trip import rig_log
from markertrace.selftests.v1_rig import V1Rig
from scripts.wheels import unpacked

RELEASE = "0.33.0"
ROUNDS = 400
#: Narrow, as no kernel reads them, but vLLM's write needs the close to be among them.
NARROW_MARKERS, WIDTH = MARKERS._replace(forced_end=(TOKEN + 1,), natural_end=(TOKEN + 1,)), 40


class Steps:
    """Times steps of one rig. On a `busy` one, the batch has changed and the budget stores."""

    def __init__(self, folder, requests, is_traced, is_busy):
        self.rig = V1Rig(torch.device("cpu"), NARROW_MARKERS, Shape(requests, ROWS, VOCABULARY, 4096))
        if is_traced:
            log = rig_log(folder / f"v1-{requests}-{is_busy}", NARROW_MARKERS, "cpu")
            self.rig.trace(NARROW_MARKERS, log, path=DEFAULT_PATH)
            self.rig.tracer.ring.push = lambda slabs: True  # the copy is timed with the writer, on real slabs
        for number in range(requests):
            budget = 0 if is_busy and number == 0 else 4096
            self.rig.add(f"r{number}", [OPEN, TOKEN], thinking_token_budget=budget, temperature=0.0)
        self._batch = self.rig.batch({name: [TOKEN] * (ROWS - 1) for name in self.rig.requests})
        self._logits, self._is_busy = logits_for("cpu", requests, WIDTH), is_busy
        self.seconds, self.launches = [], 0

    def take_one(self):
        if self._is_busy and self.rig.tracer:
            self.rig.tracer._batch_is_on_the_device = False
        absent_gpu.launches, before = 0, time.thread_time()
        self.rig.sample_and_commit(self._batch, self._logits)
        self.seconds.append(time.thread_time() - before)
        self.launches = absent_gpu.launches


def added_by_hooks(folder, requests, is_busy):
    """Seconds and launches, for each step."""
    pair = untraced, traced = [Steps(folder, requests, is_traced, is_busy) for is_traced in (False, True)]
    chance = random.Random(0)
    for _ in range(ROUNDS):
        for steps in chance.sample(pair, 2):
            steps.take_one()
    assert not traced.rig.tracer.first_fault, traced.rig.tracer.first_fault
    seconds = statistics.median(t - u for t, u in zip(traced.seconds, untraced.seconds, strict=True))
    assert seconds > 0, "The machine is too busy for the hooks' time to be measured."
    return seconds, traced.launches - untraced.launches


def host(folder):
    torch.set_num_threads(1)  # as in vLLM's workers
    for requests, step_s in STEP_S.items():
        (quiet, quiet_launches), (busy, busy_launches) = (added_by_hooks(folder, requests, b) for b in (False, True))
        # Each request is admitted, forced once and ended, and commits at least a token a step.
        busy_share = min(1, 2 * requests / OUTPUT)
        hooks = busy_share * busy + (1 - busy_share) * quiet
        writer = min(writer_seconds(folder, requests, 3000) for _ in range(3))
        detail = f"{quiet * 1e6:.0f} us in hooks, or {busy * 1e6:.0f} on {busy_share:.0%} of steps"
        name = f"V1, {requests} requests: host time, of a {step_s * 1e3:.0f} ms step"
        show(name, 100 * (hooks + writer) / step_s, 1, "%", f"{detail}, + {writer * 1e6:.0f} us copying and writing")
        long = min(writer_seconds(folder, requests, 3000, prompt=8192) for _ in range(3))
        show(f"  with prompts of 8,192 tokens, not {PROMPT}", 100 * (hooks + long) / step_s, 1, "%")
        show("  extra kernel launches, with a store", busy_launches, 3, "", f"{quiet_launches} with none")


if __name__ == "__main__":
    print(machine())
    absent_gpu.install(unpacked(RELEASE))
    with tempfile.TemporaryDirectory() as scratch:
        host(Path(scratch))
