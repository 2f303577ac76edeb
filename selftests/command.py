"""Run the marker and sampling gates on every visible GPU, with no model."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import importlib.metadata
import importlib.util
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from markertrace.errors import MarkertraceError
from markertrace.files import require_new, write_new
from markertrace.format.header import FAILED, PASSED, Build
from markertrace.selftests import interpreter
from markertrace.selftests.junit import junit_xml
from markertrace.selftests.results import NOT_RUN, SelftestReceipt
from markertrace.text import printable

SCHEMA = "markertrace-selftest-run/1"


def _parser(prog: str) -> argparse.ArgumentParser:
    exits = "Exit 0: passed. Exit 1: failed or refused. Exit 2: cannot run; the JUnit file is still written."
    parser = argparse.ArgumentParser(prog, description=__doc__, epilog=exits, allow_abbrev=False)
    add = parser.add_argument
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu uses Triton's interpreter, on smaller shapes")
    add("--output", metavar="F", help="write the JSON receipt to this new file")
    add("--junit", metavar="F", help="write JUnit XML to this new file")
    add("--json", action="store_true", help="print the receipt in place of the summary")
    add("--vllm-source", metavar="DIR", type=Path, help="test an unpacked wheel; needs only torch and triton")
    add("--require-cupy", action="store_true", help="do not run without the CuPy witness")
    add("--waive", choices=("sampling",), help="skip that gate; the receipt says so")
    return parser


class _Run:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._stdout = options, sys.stdout
        self._receipts: list[SelftestReceipt] = []
        self._untested: list[str] = []

    def run(self) -> int:
        with _stdout_to_stderr() as self._stdout:
            try:
                self._gates()
            except MarkertraceError as error:
                return self._finish(error)
            return self._finish()

    def _gates(self) -> None:
        options = self._options
        devices = _devices(options.device, options.vllm_source)
        build = _load_vllm(options.vllm_source, options.device)
        import torch

        from markertrace.selftests import gates

        chosen = gates.GateOptions(waive_sampling=bool(options.waive), require_cupy=options.require_cupy)
        self._untested, unusable = [str(device) for device in devices], []
        for device in devices:
            try:
                if device.type == "cuda":
                    torch.cuda.set_device(device)
                self._untested.remove(str(device))
                self._receipts.append(gates.run(device, build, chosen, self._timed_out))
            except MarkertraceError as error:
                unusable.append(f"{device}: {error}")
            except Exception as error:  # busy, in exclusive mode, or faulty; the others can still be tested
                unusable.append(f"{device} cannot be used ({error!s:.200}). Leave it out with CUDA_VISIBLE_DEVICES.")
        if unusable:
            raise MarkertraceError("\n".join(unusable))

    def _timed_out(self, receipt: SelftestReceipt) -> None:
        self._receipts.append(receipt)
        try:
            self._finish()
        finally:
            os._exit(1)

    def _finish(self, error: MarkertraceError | None = None) -> int:
        passed = not error and all(receipt.status == PASSED for receipt in self._receipts)
        source = self._options.vllm_source
        document = {
            "schema": SCHEMA,
            "status": PASSED if passed else NOT_RUN if error else FAILED,
            "device": self._options.device,
            "vllm_from": "unpacked wheel, with stand-ins for all but its sampler" if source else "installed package",
            "error": error and str(error),
            "not_tested": self._untested,
            "devices": [receipt.to_json() for receipt in self._receipts],
        }
        text = json.dumps(document, indent=2) + "\n"
        for path, content in ((self._options.junit, junit_xml(document)), (self._options.output, text.encode())):
            try:
                if path:
                    write_new(path, content)
            except MarkertraceError as failure:  # the other file is still wanted
                error = MarkertraceError(f"{error}\n{failure}") if error else failure
        summary = "".join(map(_summary, self._receipts)) + "".join(f"not tested: {name}\n" for name in self._untested)
        if source and self._receipts:
            summary += f"vLLM came from an {document['vllm_from']}.\n"
        self._stdout.write(text if self._options.json else summary)
        self._stdout.flush()
        if error:
            print(f"markertrace: {printable(str(error), lines=True)}", file=sys.stderr)
        return error.exit_code if error else int(not passed)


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


def _summary(receipt: SelftestReceipt) -> str:
    lines = [f"{receipt.status}: {receipt.headline}; vLLM {receipt.build.vllm}"]
    for gate in (receipt.marker, receipt.sampling):
        if gate.cases:
            passed = sum(not case.problem for case in gate.cases)
            lines.append(f"  {gate.name}: {passed} of {len(gate.cases)} cases in {gate.seconds:.1f} s")
    if not receipt.witness["present"]:
        lines.append(f"  no CuPy witness: {receipt.witness['reason']}")
    return "".join(f"{printable(line)}\n" for line in (*lines, receipt.failure) if line)


def _devices(kind: str, source: Path | None) -> list[Any]:
    needed = ["torch", "triton", "numpy"] + ([] if source else ["vllm"])
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise MarkertraceError(
            f"Not installed: {', '.join(missing)}. Install the vllm extra (uv pip install '.[vllm]'), "
            "or torch and triton alone and pass --vllm-source."
        )
    if kind == "cpu":
        os.environ.update(interpreter.ENVIRONMENT)
    elif interpreter.is_active():
        raise MarkertraceError(
            "TRITON_INTERPRET=1 is set, so no kernel would run on CUDA. Unset it, or use --device cpu."
        )
    torch = _imported("torch")
    if kind == "cpu":
        return [torch.device("cpu")]
    if not torch.cuda.is_available():
        raise MarkertraceError(
            "There is no CUDA device that torch can use. Run this on a GPU, or check the logic alone with --device cpu."
        )
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise MarkertraceError(
            f"{name} cannot be imported ({error!r:.300}). Reinstall it with its dependencies."
        ) from None


def _load_vllm(source: Path | None, kind: str) -> Build:
    from markertrace.runtime_patches.patches.provenance import describe_build, describe_installed_build

    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if source is None:
        _imported("vllm.v1.worker.cpu.shm" if kind == "cpu" else "vllm")  # on a CPU, vLLM's own stand-ins for CUDA
        _imported("vllm.v1.worker.gpu.spec_decode.rejection_sampler")
        return describe_installed_build()
    root = source if (source / "vllm" / "v1").is_dir() else source.resolve().parent
    if not (root / "vllm" / "v1").is_dir() or not source.is_dir():
        raise MarkertraceError(f"{source} holds no vllm/ folder. Unzip a vLLM wheel, and pass that folder.")
    from markertrace.selftests import source_tree

    versions = (found.version for found in importlib.metadata.distributions(name="vllm", path=[str(root)]))
    build = describe_build(root, next(versions, "of unknown version"))
    source_tree.install(root, kind)
    return build


def main(argv: Sequence[str] | None = None, prog: str = "python3 -m markertrace.selftests") -> int:
    options = _parser(prog).parse_args(argv)
    try:
        outputs = [path for path in (options.output, options.junit) if path]
        if len({os.path.realpath(path) for path in outputs}) < len(outputs):
            raise MarkertraceError("--output and --junit name the same file. Give each its own.")
        for path in outputs:
            require_new(path)
        return _Run(options).run()
    except MarkertraceError as error:
        print(f"markertrace: {printable(str(error))}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 130
