"""A traced rig of vLLM's real sampler, whose writer is run by hand."""

import json
from collections import Counter

import torch
from torch.overrides import TorchFunctionMode

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.logs import trace_lines
from markertrace.format import records
from markertrace.format.header import Markers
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
        rig=Rig,
        slots=4,
    ):
        self.folder, self.device = folder, device
        self.rig = rig(device, markers, Shape(slots, 4, vocabulary, 512))
        self.log = rig_log(folder / "trace", markers, device.type)
        self.tracer = self.rig.trace(markers, self.log, every_step=every_step, path=path, disclosure=disclosure)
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
        commits = self.rig.step(dict.fromkeys(names, [R] * drafts), logits)
        for name, tokens in commits.items():
            self.outputs[name] += tokens
        return commits

    def logged(self, name, kind):
        """The JSON of a request's records of one kind, as far as they are written."""
        found = map(records.parse, trace_lines(self.folder / "trace"))
        return [json.loads(record.body) for record in found if (record.request, record.kind) == (name, kind)]

    def entries(self):
        """Ends every request as an abort, and has the analyzer judge them."""
        for name in self.rig.names():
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


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        may_block = name in ("copy_", "to") and not (kwargs or {}).get("non_blocking")
        self.names.append(f"blocking {name}" if may_block else name)
        return function(*args, **(kwargs or {}))


def calls_of_a_step(traced, drafts, monkeypatch):
    """Counts every torch call, launch and wait of one step of the request "a". Nothing is launched."""
    from triton.compiler import CompiledKernel
    from triton.runtime.jit import KernelInterface

    batch, logits, calls = traced.rig.batch({"a": [R] * drafts}), traced.logits(drafts + 1), Calls()
    with monkeypatch.context() as patch, calls:
        for kernel_type in (KernelInterface, CompiledKernel):
            patch.setattr(kernel_type, "__getitem__", lambda *_: lambda *a, **k: calls.names.append("launch"))
        for module in (torch.cuda, torch.accelerator):
            patch.setattr(module, "synchronize", lambda *a: calls.names.append("synchronize"))
        traced.rig.sample_and_commit(batch, logits)
    return Counter(calls.names)
