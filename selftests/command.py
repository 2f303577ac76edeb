"""Run the marker and sampling gates on every visible GPU, with no model."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from markertrace.errors import MarkertraceError
from markertrace.exits import exit_code_of
from markertrace.files import require_new, write_new
from markertrace.format.header import CUDA, FAILED, PASSED, V1, V2
from markertrace.selftests import loading
from markertrace.selftests.junit import junit_xml
from markertrace.selftests.results import NOT_RUN, SelftestReceipt
from markertrace.terminal import OUTPUT_FLAGS, Parser, coloured
from markertrace.text import printable

SCHEMA = "markertrace-selftest-run/1"
_FROM_A_WHEEL = "unpacked wheel, with stand-ins for all but its sampler"
_DESCRIPTION = """Check that the tracer and vLLM's sampler are right on every visible GPU. It needs no model.

    It exits 0 if they pass, 1 if they fail or the build is refused, and 2 if it cannot run.

    Example:
      markertrace selftest --output selftest.json --junit selftest.xml
"""


def _parser(prog: str) -> Parser:
    parser = Parser(prog, _DESCRIPTION)
    add = parser.add_argument
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu uses Triton's interpreter, on smaller shapes.")
    add(*OUTPUT_FLAGS, metavar="FILE", help="Write the JSON receipt to this new file.")
    add("--junit", metavar="FILE", help="Write JUnit XML to this new file, even if the selftest cannot run.")
    add("--json", action="store_true", help="Print the receipt in place of the summary.")
    add("--vllm-source", metavar="DIR", type=Path, help="Test an unpacked wheel. It needs only torch and triton.")
    add("--runner", choices=(V1, V2), help="Whose marker gate to run. Default: the newest runner that has a budget.")
    add("--require-cupy", action="store_true", help="Do not run without CuPy, which checks the result a second way.")
    add("--waive", choices=("sampling",), help="Skip that gate. The receipt says so.")
    return parser


class _SelftestRun:
    """Runs the gates on each device in turn, and reports however that ends."""

    def __init__(self, options: argparse.Namespace, stdout: TextIO) -> None:
        self._options, self._stdout = options, stdout
        self._device_type: str = options.device
        self._receipts: list[SelftestReceipt] = []
        self._untested: list[str] = []

    def run(self) -> int:
        try:
            self._test_every_device()
        except MarkertraceError as error:
            return self._finish(error)
        return self._finish()

    def _test_every_device(self) -> None:
        options = self._options
        found = loading.find_devices(options.device, options.vllm_source)
        if options.device == CUDA:
            self._device_type = loading.kind_of_gpu()
        build, runner = loading.load_vllm(options.vllm_source, options.device, options.runner)
        # Only now are torch and Triton known to be there, and set up for this kind of device.
        import torch

        from markertrace.selftests import gates

        chosen = gates.GateOptions(waive_sampling=bool(options.waive), require_cupy=options.require_cupy, runner=runner)
        names = [str(device).replace(CUDA, self._device_type) for device in found]
        self._untested = list(names)
        unusable = []
        for name, device in zip(names, found, strict=True):
            try:
                if device.type == "cuda":
                    torch.cuda.set_device(device)
                self._untested.remove(name)
                self._receipts.append(gates.run(device, build, chosen, self._timed_out))
            except MarkertraceError as error:
                unusable.append(f"{name}: {error}")
            except Exception as error:  # busy, in exclusive mode, or faulty; the others can still be tested
                unusable.append(f"{name} cannot be used ({error!s:.200}). Leave it out with CUDA_VISIBLE_DEVICES.")
        if unusable:
            raise MarkertraceError("\n".join(unusable))

    def _timed_out(self, receipt: SelftestReceipt) -> None:
        self._receipts.append(receipt)
        try:
            self._finish()
        finally:
            os._exit(1)

    def _finish(self, error: MarkertraceError | None = None) -> int:
        """Write the files, print the result, and return the exit code."""
        document = self._to_json(error)
        text = json.dumps(document, indent=2) + "\n"
        for path, content in ((self._options.junit, junit_xml(document)), (self._options.output, text.encode())):
            try:
                if path:
                    write_new(path, content)
            except MarkertraceError as failure:  # the other file is still wanted
                error = MarkertraceError(f"{error}\n{failure}") if error else failure
        self._stdout.write(text if self._options.json else coloured(self._summary(), self._stdout))
        self._stdout.flush()
        if error:
            print(f"markertrace: {printable(str(error), lines=True)}", file=sys.stderr)
            return error.exit_code
        return 0 if document["status"] == PASSED else 1

    def _to_json(self, error: MarkertraceError | None) -> dict[str, Any]:
        if error:
            status = NOT_RUN
        elif all(receipt.status == PASSED for receipt in self._receipts):
            status = PASSED
        else:
            status = FAILED
        return {
            "schema": SCHEMA,
            "status": status,
            "device": self._device_type,
            "vllm_from": _FROM_A_WHEEL if self._options.vllm_source else "installed package",
            "error": str(error) if error else None,
            "not_tested": self._untested,
            "devices": [receipt.to_json() for receipt in self._receipts],
        }

    def _summary(self) -> str:
        lines = [line for receipt in self._receipts for line in _summary_of(receipt)]
        lines += [f"not tested: {name}" for name in self._untested]
        if self._options.vllm_source and self._receipts:
            lines.append(f"vLLM came from an {_FROM_A_WHEEL}.")
        return "".join(f"{printable(line)}\n" for line in lines)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[TextIO]:
    """vLLM logs to standard output, where it would break --json. Yields the real one."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as real:
        os.dup2(2, 1)
        try:
            yield real
        finally:
            sys.stdout.flush()
            os.dup2(real.fileno(), 1)


def _summary_of(receipt: SelftestReceipt) -> Iterator[str]:
    yield f"{receipt.status}: {receipt.headline}; vLLM {receipt.build.vllm}"
    for gate in (receipt.marker, receipt.sampling):
        if gate.cases:
            passed = sum(not case.problem for case in gate.cases)
            compiling = f", {gate.compile_seconds:.1f} s of it compiling" if gate.compile_seconds else ""
            yield f"  {gate.name}: {passed} of {len(gate.cases)} cases in {gate.seconds:.1f} s{compiling}"
    if receipt.marker.status == PASSED and receipt.marker.why_not_direct:
        yield f"  a server would use plain launches, as {receipt.marker.why_not_direct}"
    if not receipt.witness["present"]:
        yield f"  no CuPy witness: {receipt.witness['reason']}"
    if receipt.failure:
        yield receipt.failure


def _run(options: argparse.Namespace) -> int:
    outputs = [path for path in (options.output, options.junit) if path]
    if len({os.path.realpath(path) for path in outputs}) < len(outputs):
        raise MarkertraceError("--output and --junit name the same file. Give each its own.")
    for path in outputs:
        require_new(path)
    with _stdout_to_stderr() as stdout:
        return _SelftestRun(options, stdout).run()


def main(argv: Sequence[str] | None = None, prog: str = "python3 -m markertrace.selftests") -> int:
    return exit_code_of(lambda: _run(_parser(prog).parse_args(argv)))
