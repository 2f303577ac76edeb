"""Writes down what the kit is about to run on, or says why it cannot run. It needs a process of its own."""

from __future__ import annotations

import argparse
import importlib.util
import platform
import sys
from pathlib import Path
from typing import Any

from markertrace.errors import MarkertraceError
from markertrace.files import indented_json, write_new
from markertrace.format.header import CUDA
from markertrace.selftests import loading
from markertrace.selftests.results import place_of

MIN_TRITON = (3, 6)


def describe(kind: str, vllm_source: Path) -> dict[str, Any]:
    _require_libraries()
    if kind == CUDA:
        _require_a_gpu()
    device, build = loading.open_device(kind, vllm_source)
    import numpy

    from markertrace.selftests import devices

    described = devices.describe(device)
    return {
        "place": place_of(described),
        "device": described,
        "python": platform.python_version(),
        "torch": build.torch,
        "triton": build.triton,
        "numpy": numpy.__version__,
    }


def _require_libraries() -> None:
    # torch installs without numpy, but vLLM's sampler imports it, and it is too large for the kit to carry.
    if missing := [name for name in ("torch", "triton", "numpy") if importlib.util.find_spec(name) is None]:
        raise MarkertraceError(f"{sys.executable} lacks {', '.join(missing)}. The kit needs torch, triton and numpy.")
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < MIN_TRITON:
        raise MarkertraceError(f"Triton is {triton.__version__}. The kit needs 3.6 or later.")


def _require_a_gpu() -> None:
    import torch

    if not torch.cuda.is_available():
        raise MarkertraceError("There is no GPU that torch can use. To check the kit itself, pass --rehearse.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", required=True)
    parser.add_argument("--vllm-source", type=Path, required=True)
    parser.add_argument("--output", required=True)
    options = parser.parse_args()
    try:
        write_new(options.output, indented_json(describe(options.device, options.vllm_source)))
    except MarkertraceError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
