"""A decode step's sampling on vLLM's real sampler, in the four ways that are compared."""

import torch

from benchmarks.fleet import MARKERS, OPEN, ROWS, VOCABULARY
from markertrace.runtime_patches.runners.v2_tracer import V2Tracer
from markertrace.runtime_patches.tracer.layout import Shape
from markertrace.runtime_patches.tracer.settings import DEFAULT_PATH
from markertrace.selftests.rig import Rig
from markertrace.selftests.round_trip import rig_log

WAYS = ("untraced", "traced", "synchronising", "processed_logits")
TOKEN = 20


class SynchronisingTracer(V2Tracer):
    """The same observations, read back on the worker's thread after the budget and after the commit."""

    def _stage(self, *args, **options):
        result = super()._stage(*args, **options)
        self.observer.notes.cpu().tolist()
        return result

    def commit(self, slots, tokens, counts):
        slabs = self._sender._slabs_by_count[slots.shape[0]]
        self.observer.after_commit(slabs, 0, slots, tokens, counts, self._states.total_len.gpu)
        slabs.cpu().tolist()


def prepared(way, device, requests, folder, longest=4096, path=DEFAULT_PATH):
    """Returns the rig, and a batch of three drafts for each request."""
    rig = Rig(device, MARKERS, Shape(requests, ROWS, VOCABULARY, longest))
    if way in ("traced", "synchronising"):
        kind = V2Tracer if way == "traced" else SynchronisingTracer
        log = rig_log(folder / f"{way}-{requests}", MARKERS, device.type)
        rig.tracer = kind(rig.sampler, MARKERS, rig.shape, log, path=path)
    return rig, new_requests(rig, way, requests, budget=longest)


def new_requests(rig, way, requests, budget):
    for name in list(rig.histories):
        rig.remove(name)
    settings = {"thinking_token_budget": budget, "temperature": 0.6, "top_p": 0.95, "max_tokens": 4096}
    if way == "processed_logits":
        rig.sampler.logprobs_mode, settings["logprobs"] = way, 1
    for number in range(requests):
        rig.add(f"r{number}", [OPEN, TOKEN], **settings)
    return rig.batch({f"r{number}": [TOKEN] * (ROWS - 1) for number in range(requests)})


def logits_for(device, requests, width=VOCABULARY):
    logits = torch.randn(requests * ROWS, width, device=device, dtype=torch.bfloat16)
    logits[:, TOKEN] = 30.0
    return logits
