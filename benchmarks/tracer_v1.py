"""The tracer's cost on the host under the V1 runner, with no GPU: python -m benchmarks.tracer_v1

The method and its limits are those of benchmarks.tracer, on the newest release that has V1.
"""

import copy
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
#: A step with nothing new, one on which the batch has changed, and one on which the budget stores.
QUIET, CHANGED, STORING = "quiet", "changed", "storing"


class Steps:
    """Times steps of one kind on one rig."""

    def __init__(self, folder, requests, is_traced, kind):
        self.rig = V1Rig(torch.device("cpu"), NARROW_MARKERS, Shape(requests, ROWS, VOCABULARY, 4096))
        if is_traced:
            log = rig_log(folder / f"v1-{requests}-{kind}", NARROW_MARKERS, "cpu")
            self.rig.trace(NARROW_MARKERS, log, path=DEFAULT_PATH)
            self.rig.tracer.ring.push = lambda slabs: True  # the copy is timed with the writer, on real slabs
        for number in range(requests):
            budget = 0 if kind == STORING and number == 0 else 4096
            self.rig.add(f"r{number}", [OPEN, TOKEN], thinking_token_budget=budget, temperature=0.0)
        self._batch = self.rig.batch({name: [TOKEN] * (ROWS - 1) for name in self.rig.requests})
        self._logits, self._kind = logits_for("cpu", requests, WIDTH), kind
        self.seconds, self.launches = [], 0

    def take_one(self):
        if self._kind == CHANGED:
            self.rig.input_batch.sampling_metadata = copy.copy(self.rig.input_batch.sampling_metadata)
        absent_gpu.launches, before = 0, time.thread_time()
        self.rig.sample_and_commit(self._batch, self._logits)
        self.seconds.append(time.thread_time() - before)
        self.launches = absent_gpu.launches


def added_by_hooks(folder, requests, kind):
    """Seconds and launches, for each step."""
    pair = untraced, traced = [Steps(folder, requests, is_traced, kind) for is_traced in (False, True)]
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
        quiet, quiet_launches = added_by_hooks(folder, requests, QUIET)
        changed, _ = added_by_hooks(folder, requests, CHANGED)
        storing, storing_launches = added_by_hooks(folder, requests, STORING)
        # Each request is admitted, forced once and ended, and at worst commits one token a step.
        requests_a_step = requests / OUTPUT
        hooks = quiet + 2 * requests_a_step * (changed - quiet) + requests_a_step * (storing - quiet)
        writer = min(writer_seconds(folder, requests, 3000) for _ in range(3))
        detail = f"{hooks * 1e6:.0f} us in hooks + {writer * 1e6:.0f} us copying and writing"
        name = f"V1, {requests} requests: host time, of a {step_s * 1e3:.0f} ms step"
        show(name, 100 * (hooks + writer) / step_s, 1, "%", detail)
        others = f"{changed * 1e6:.0f} us if the batch has changed, and {storing * 1e6:.0f} us with a store"
        show("  hooks on a quiet step", quiet * 1e6, unit=" us", detail=others)
        long = min(writer_seconds(folder, requests, 3000, prompt=8192) for _ in range(3))
        show(f"  with prompts of 8,192 tokens, not {PROMPT}", 100 * (hooks + long) / step_s, 1, "%")
        show("  extra kernel launches, with a store", storing_launches, 3, "", f"{quiet_launches} with none")


if __name__ == "__main__":
    print(machine())
    absent_gpu.install(unpacked(RELEASE))
    with tempfile.TemporaryDirectory() as scratch:
        host(Path(scratch))
