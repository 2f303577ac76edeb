"""Traces one top-p step on an unpacked release, which needs a process of its own. Prints the request's entry."""

import json
import sys
from pathlib import Path

import torch

from markertrace.runtime_patches.patches.identify import identify
from markertrace.selftests import interpreter, source_tree
from tests.tracer.rigs import Traced
from tests.traces import Evidence

if __name__ == "__main__":
    source, folder = map(Path, sys.argv[1:])
    source_tree.install(source, "cpu")
    interpreter.prepare()
    interpreter.route_top_p_as_on_cuda()
    traced = Traced(torch.device("cpu"), folder)
    traced.add("a", 3, temperature=0.6, top_p=0.95)
    traced.step("a", drafts=3)
    traced.entries()
    evidence = Evidence(
        next((folder / "trace").iterdir()).read_bytes().splitlines(True),
        [json.loads((folder / "responses").read_text())],
    )
    print(
        json.dumps(
            evidence.edited(lambda header: header.update(releases=identify(source).releases), kind="header").entry()
        )
    )
