"""Prints the tokens that the split top-p kernels keep in fixed rows: python -m tests.patches.top_p_rows SITE FILE..."""

import importlib.util
import json
import os
import sys
from pathlib import Path

from markertrace.selftests import interpreter

os.environ.update(interpreter.ENVIRONMENT)

import torch

from markertrace.selftests import source_tree

VOCABULARY, FORCED = 256, 7


def rows():
    torch.manual_seed(0)
    smooth = [torch.randn(VOCABULARY) * 3 + shift for shift in (0, -40, 25)]
    # Evenly spaced logits fall on the search's own pivots, where one rounding more or less moves the cut.
    even = [torch.arange(VOCABULARY) % 10 * step + shift for step, shift in ((0.5, 15), (1.5, 0), (1, 12), (0.875, 3))]
    forced = [smooth[0].index_fill(0, torch.tensor(FORCED), 1e9 / temperature) for temperature in (1, 0.01, 2)]
    return torch.stack([*smooth, *even, *forced]), torch.tensor([0.9, 0.5, 0.95, 0.68, 0.88, 0.9, 0.7, 0.95, 0.1, 0.5])


def kept(file):
    spec = importlib.util.spec_from_file_location("kernels", file)
    kernels = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(kernels)
    logits, p = rows()
    kernels._apply_topp_split(logits, None, p, float("-inf"), 2)
    return [row.isfinite().nonzero().flatten().tolist() for row in logits]


def nucleus(row, p):
    probabilities, tokens = row.double().softmax(0).sort(descending=True)
    return sorted(tokens[: int((probabilities.cumsum(0) < p).sum()) + 1].tolist())


if __name__ == "__main__":
    source_tree.install(Path(sys.argv[1]), "cpu")
    interpreter.prepare()
    print(json.dumps([list(map(nucleus, *rows())), *map(kept, sys.argv[2:])]))
