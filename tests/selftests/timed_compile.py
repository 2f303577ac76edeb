"""Compiles vLLM's budget kernel for a GPU inside a gate, with the given limits. Prints the gate and its failure."""

import json
import os
import sys

import torch

from benchmarks import absent_gpu
from markertrace.format.header import Markers
from markertrace.runtime_patches.tracer.layout import Shape
from markertrace.selftests import devices, gates
from markertrace.selftests.results import CaseResult, GateResult
from markertrace.selftests.rig import Rig


def cases(rig):
    rig.add("a", [5, 20], thinking_token_budget=1)
    rig.sampler(torch.zeros(1, 256), rig.batch({"a": []}))
    yield CaseResult("one step")


def report():
    print(json.dumps([gate.to_json(), gate.failure, os.environ.get("TRITON_CACHE_DIR")]), flush=True)
    os._exit(0)


if __name__ == "__main__":
    absent_gpu.install()
    limit, compile_limit = map(float, sys.argv[1:])
    gate = GateResult("marker", limit, 0, compile_limit_s=compile_limit)
    cpu, long_phrase = torch.device("cpu"), tuple(range(30, 50))
    with devices.kernels_cached_beside_vllms():
        rig = Rig(cpu, Markers((5,), long_phrase, (13,)), Shape(2, 1, 256, 64))
        gates._run_gate(gate, cases(rig), cpu, report)
    report()
