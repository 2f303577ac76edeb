"""A fleet's traffic, with no model: made-up slabs go through the real tracer, ring, writer and sink."""

from types import SimpleNamespace

import numpy as np
import torch

from markertrace.format.header import Markers
from markertrace.runtime_patches.tracer import layout
from markertrace.runtime_patches.tracer.disclosure import Disclosure
from markertrace.runtime_patches.tracer.layout import Shape

VOCABULARY, ROWS = 154856, 4
OPEN, CLOSE, STOP = 154841, 154842, 154827
MARKERS = Markers((OPEN,), (CLOSE,), (CLOSE,))
ROLES = {"turn_start": [154826, 154828, 154829], "turn_end": [STOP]}
PROMPT, OUTPUT, BUDGET = 200, 1000, 600


class Traffic:
    """Keeps `slots` requests of 1,000 tokens running on a rig. Each has one forced close, and stores thrown away."""

    def __init__(self, tracer, states, slots, prompt=PROMPT):
        from vllm.sampling_params import SamplingParams

        self.tracer, self.states, self.slots = tracer, states, slots
        self.chance = np.random.default_rng(0)
        self.params = SamplingParams(max_tokens=4096, thinking_token_budget=BUDGET, stop_token_ids=[STOP], top_p=0.95)
        self.prompt = [*self.chance.integers(0, 150_000, prompt - 1).tolist(), OPEN]
        states.prompt_len.np[:] = prompt
        self.names, self.started, self.finished = [""] * slots, 0, 0
        self.done = np.zeros(slots, np.int32)
        self.ends = np.full(slots, OUTPUT, np.int32)
        self.ends[1:] = self.chance.integers(1, OUTPUT, slots - 1)  # so that requests do not all end together
        self.waiting = list(range(slots))

    def turn_over(self):
        """What the runner's finish_requests and add_requests hooks do."""
        for slot in self.waiting:
            if self.names[slot]:
                self.tracer.finish([self.names[slot]])
                del self.states.req_id_to_index[self.names[slot]]
                self.ends[slot], self.finished = OUTPUT, self.finished + 1
            self.started += 1
            self.names[slot] = name = f"chatcmpl-{self.started:016x}-0123abcd"
            self.states.req_id_to_index[name], self.done[slot] = slot, 0
            self.tracer.admit(name, self.prompt, self.params)
        self.waiting = []

    def next_slabs(self):
        slabs = np.zeros((self.slots, layout.FIELDS, ROWS), np.int32)
        index = self.done[:, None] + np.arange(ROWS)
        forced = (index >= BUDGET) & (self.done[:, None] <= BUDGET)
        kept = np.minimum(self.chance.integers(1, ROWS + 1, self.slots), self.ends - self.done)
        kept = np.where(self.done <= BUDGET, np.minimum(kept, BUDGET + 1 - self.done), kept)
        tokens = self.chance.integers(0, 150_000, index.shape)
        slabs[:, layout.TOKEN] = np.where(
            index == self.ends[:, None] - 1, STOP, np.where(index == BUDGET, CLOSE, tokens)
        )
        slabs[:, layout.MARK] = np.where(forced, layout.STORED, layout.DECLINED)
        slabs[:, layout.POSITION] = len(self.prompt) + index
        slabs[:, layout.STORED_TOKEN], slabs[:, layout.TOP_TOKEN] = CLOSE, tokens
        slabs[:, layout.LOGIT], slabs[:, layout.PROBABILITY] = np.float32([13.6875, 0.01234567]).view(np.int32)
        slabs[:, layout.BUDGET], slabs[:, layout.LAST_OPEN], slabs[:, layout.LAST_CLOSE] = (
            BUDGET,
            len(self.prompt) - 1,
            -1,
        )
        self.done += kept.astype(np.int32)
        slabs[:, layout.SLOT] = np.arange(self.slots)[:, None]
        slabs[:, layout.LENGTH], slabs[:, layout.SAMPLED] = len(self.prompt) + self.done[:, None], kept[:, None]
        self.waiting = np.flatnonzero(self.done >= self.ends).tolist()
        return torch.from_numpy(slabs)


def modelless_tracer(folder, slots, max_bytes=None, markers_only=False):
    from markertrace.runtime_patches.runners.v2_tracer import V2Tracer
    from markertrace.selftests.round_trip import rig_log

    lengths = SimpleNamespace(np=np.full(slots, PROMPT))
    states = SimpleNamespace(device=torch.device("cpu"), req_id_to_index={}, prompt_len=lengths, max_model_len=1 << 17)
    sampler = SimpleNamespace(req_states=states, thinking_budget_state=None, apply_sampling_params=None)
    shape, log = Shape(slots, ROWS, VOCABULARY, 1 << 17), rig_log(folder, MARKERS, "cpu", max_bytes)
    tracer = V2Tracer(sampler, MARKERS, shape, log, disclosure=Disclosure(markers_only, ROLES))
    return tracer, states
