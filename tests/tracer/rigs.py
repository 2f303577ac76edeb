"""A traced rig of vLLM's real sampler, whose writer is run by hand."""

import json

import torch

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.logs import trace_lines
from markertrace.format import records
from markertrace.format.header import Markers
from markertrace.runtime_patches.runners.v2_tracer import V2Tracer
from markertrace.runtime_patches.tracer.disclosure import FULL_DISCLOSURE
from markertrace.runtime_patches.tracer.layout import Shape
from markertrace.runtime_patches.tracer.settings import DEFAULT_PATH
from markertrace.selftests.rig import Rig
from markertrace.selftests.round_trip import rig_log

R, OPEN, CLOSE = 20, 5, 13
MARKERS = Markers((OPEN,), (CLOSE,), (CLOSE,))


class Traced:
    def __init__(
        self,
        device,
        folder,
        markers=MARKERS,
        vocabulary=256,
        every_step=False,
        path=DEFAULT_PATH,
        disclosure=FULL_DISCLOSURE,
    ):
        self.folder, self.device = folder, device
        self.rig = Rig(device, markers, Shape(4, 4, vocabulary, 512))
        self.log = rig_log(folder / "trace", markers, device.type)
        self.tracer = self.rig.tracer = V2Tracer(
            self.rig.sampler, markers, self.rig.shape, self.log, every_step, path, disclosure
        )
        self.prompts, self.outputs = {}, {}

    def add(self, name, budget, prompt=(OPEN, R), **settings):
        self.rig.add(
            name, prompt, **{"thinking_token_budget": budget, "temperature": 0.0, "max_tokens": 400} | settings
        )
        self.prompts[name], self.outputs[name] = list(prompt), []

    def logits(self, rows):
        logits = torch.randn(rows, self.rig.shape.vocabulary, generator=torch.Generator().manual_seed(0))
        logits[:, R] = 30.0
        return logits.to(self.device)

    def step(self, *names, drafts=0, logits=None):
        logits = self.logits(len(names) * (drafts + 1)) if logits is None else logits.to(self.device)
        for name, tokens in self.rig.step(dict.fromkeys(names, [R] * drafts), logits).items():
            self.outputs[name] += tokens

    def logged(self, name, kind):
        """The JSON of a request's records of one kind, as far as they are written."""
        found = map(records.parse, trace_lines(self.folder / "trace"))
        return [json.loads(record.body) for record in found if (record.request, record.kind) == (name, kind)]

    def entries(self):
        """Ends every request as an abort, and has the analyzer judge them."""
        for name in list(self.rig.histories):
            self.rig.remove(name)
        self.tracer.writer.drain(everything=True)
        with (self.folder / "responses").open("w") as file:
            for name, tokens in self.outputs.items():
                choice = {"index": 0, "token_ids": tokens, "finish_reason": "abort"}
                print(json.dumps({"id": name, "prompt_token_ids": self.prompts[name], "choices": [choice]}), file=file)
        receipt = analyze(logs=[self.folder / "trace"], responses=[self.folder / "responses"])
        return {entry["id"]: entry for entry in receipt.entries()}

    def reasons(self):
        return {name: [reason["code"] for reason in entry["reasons"]] for name, entry in self.entries().items()}
