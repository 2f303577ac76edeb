"""The figures that need a GPU: a soak of the ring, the order of the live notes' copy, and the traced step's time.

With --device cpu it runs the same code once, in Triton's interpreter. That checks the benchmark and times nothing.
"""

from __future__ import annotations

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.figures import show
from benchmarks.targets import Figure
from markertrace.errors import MarkertraceError
from markertrace.files import indented_json, require_new, write_new
from markertrace.format.header import COPIED, CPU, CUDA, MAPPED
from markertrace.selftests import interpreter, loading
from markertrace.selftests.results import place_of

SCHEMA = "markertrace-gpu-benchmark/1"


def _options(argv: Sequence[str] | None) -> argparse.Namespace:
    exits = "Exit 0: every target was met. Exit 1: one was missed. Exit 2: cannot run."
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__, epilog=exits)
    add = parser.add_argument
    add("only", nargs="?", choices=("soak", "live", "steps"), help="all by default")
    add("--device", choices=(CUDA, CPU), default=CPU if interpreter.is_active() else CUDA)
    add("--vllm-source", metavar="DIR", type=Path, help="use an unpacked wheel in place of an installed vLLM")
    add("--seconds", type=float, default=60, help="how long each measures, not counting compilation (default 60)")
    add("--ring", choices=(COPIED, MAPPED), default=COPIED, help="the ring to soak, as in MARKERTRACE_RING")
    add("--output", metavar="F", help="write the figures to this new JSON file")
    return parser.parse_args(argv)


def _measure(device: Any, options: argparse.Namespace) -> Iterator[Figure]:
    # These import Triton's kernels, so they must wait until it is set up for the device.
    import torch

    from benchmarks import live_order, soak, step_times

    # Not the default stream, where a launch or a copy that ignored the current one would go unnoticed.
    with torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else contextlib.nullcontext():
        if options.only in (None, "soak"):
            with tempfile.TemporaryDirectory() as folder:
                yield from soak.measure(device, Path(folder), options.seconds, options.ring)
        if options.only in (None, "live"):
            with tempfile.TemporaryDirectory() as folder:
                yield from live_order.measure(device, Path(folder), options.seconds)
        if options.only in (None, "steps"):
            with tempfile.TemporaryDirectory() as folder:
                yield from step_times.measure(device, Path(folder), options.seconds)


def _run(options: argparse.Namespace) -> int:
    if options.output:
        require_new(options.output)
    device, build = loading.open_device(options.device, options.vllm_source)
    from markertrace.runtime_patches.tracer.settings import why_not_mapped
    from markertrace.selftests import devices

    described = devices.describe(device)
    print(f"On {place_of(described)}; vLLM {build.vllm}, torch {build.torch}, Triton {build.triton}", flush=True)
    # Of the platforms that have no unified addressing, only Confidential Computing can be told without vLLM.
    if options.ring == MAPPED and (reason := why_not_mapped(described, has_uva=True)):
        raise MarkertraceError(f"A server never maps its ring here: {reason}. Leave out --ring.")
    figures = []
    for figure in _measure(device, options):
        show(*figure)
        figures.append(figure)
    if options.output:
        document = {"schema": SCHEMA, "device": described, "figures": [figure._asdict() for figure in figures]}
        write_new(options.output, indented_json(document))
    if missed := [f"{figure.name}: {figure.value:.3g}" for figure in figures if figure.missed]:
        print(f"MISSED: {'; '.join(missed)}")
        return 1
    print("nothing was lost, and a rehearsal times nothing" if options.device == CPU else "every target was met")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(_options(argv))
    except MarkertraceError as error:
        print(f"markertrace: {error}", file=sys.stderr)
        return error.exit_code


if __name__ == "__main__":
    sys.exit(main())
