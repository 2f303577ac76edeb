"""Calls the observer as serving does, with Triton set to compile and not launch. Prints the binaries of each kernel."""

import json
import sys
from collections import defaultdict
from types import SimpleNamespace

import torch
import triton
from triton.runtime.jit import JITFunction

from benchmarks.absent_gpu import Driver
from markertrace.format.header import Markers
from markertrace.runtime_patches.runners import v1_observer
from markertrace.runtime_patches.runners.v1_writes import Write
from markertrace.runtime_patches.runners.v2_observer import Observer
from markertrace.runtime_patches.tracer.launchers import PlainLauncher
from markertrace.runtime_patches.tracer.layout import FIELDS, SKIPPED, Shape

NO_KERNEL = defaultdict(lambda: lambda *args: None)  # in place of vLLM's


def exercise(rows, ids):
    observer = Observer(Markers((1,), ids, ids), Shape(8, rows, 154856, 4096), "cpu", NO_KERNEL, PlainLauncher)
    slabs = torch.zeros(8, FIELDS, rows, dtype=torch.int32)
    lengths = torch.zeros(8, dtype=torch.int32)
    for offset, vocabulary, width in ((0, 154856, rows), (1, 151936, 1)):
        observer.begin_step()
        slots, local_rows = torch.zeros(5, dtype=torch.int64)[offset:], torch.zeros(5, dtype=torch.int32)[offset:]
        logits = torch.zeros(len(slots), vocabulary)
        arguments = (logits, vocabulary, slots, lengths, lengths, 0, lengths, lengths, local_rows, lengths, lengths)
        observer.before_store(rows, arguments, {})
        observer.no_launch(SKIPPED + offset, slots, local_rows, lengths)
        observer.after_commit(slabs, offset, slots, torch.zeros(5, width, dtype=torch.int64), local_rows, lengths)


def exercise_v1(rows):
    observer = v1_observer.Observer(Shape(8, rows, 154856, 4096), torch.device("cpu"), PlainLauncher)
    slabs = torch.zeros(8, FIELDS, rows, dtype=torch.int32)
    for offset, vocabulary, width in ((0, 154856, rows), (1, 151936, 1)):
        integers, cells = torch.zeros(2, dtype=torch.int32)[offset:], torch.zeros(2, dtype=torch.int64)[offset:]
        count = len(integers)
        drafts = SimpleNamespace(num_draft_tokens=[rows - 1] * count, cu_num_draft_tokens=integers)
        observer.begin_step(None if offset else drafts)
        observer.set_batch([0] * count, [0] * count, [0] * count)
        write = Write(cells, cells, None if offset else torch.zeros(count))
        observer.before_write(False, torch.zeros(count, vocabulary), write)
        tokens = torch.zeros(count, width, dtype=torch.int32)
        observer.after_sampling(slabs, offset, tokens, integers, integers.bool())


if __name__ == "__main__":
    binaries, launch = defaultdict(set), JITFunction.run

    def compile_only(kernel, *args, **options):
        compiled = launch(kernel, *args, **options | {"warmup": True})
        assert compiled.asm["cubin"]
        binaries[f"sm_{compiled.metadata.target.arch} {kernel.fn.__name__}"].add(compiled.hash)

    JITFunction.run = compile_only
    for architecture in sys.argv[1:]:
        triton.runtime.driver.set_active(Driver(int(architecture)))
        exercise(4, (154842,))
        exercise(1, (40, 41, 13))
        exercise_v1(4)
        exercise_v1(1)
    print(json.dumps({name: len(found) for name, found in binaries.items()}))
