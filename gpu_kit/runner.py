"""Check markertrace on this machine's first GPU, and leave one archive of receipts."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gpu_kit.parts import MACHINE, PARTS, SKIPPED, TOO_SLOW, Finished, Judgement, Part
from markertrace.errors import MarkertraceError
from markertrace.files import indented_json, write_new
from markertrace.format.header import CPU, CUDA, FAILED, PASSED
from markertrace.selftests import interpreter
from markertrace.selftests.results import NOT_RUN
from markertrace.text import printable

SCHEMA = "markertrace-gpu-kit/1"
KIT = Path(__file__).resolve().parent.parent
TIMED_OUT, INCOMPLETE = "timed_out", "incomplete"
#: A process that is stuck in the driver may never die, and the other parts should not wait for it.
_KILL_WAIT_S = 1


@dataclass
class PartResult:
    name: str
    limit_s: float
    status: str = NOT_RUN
    detail: str = ""
    seconds: float = 0.0


class KitRun:
    """Runs parts in turn. The archive is written anew after each, so that even a killed run leaves one."""

    def __init__(self, parts: Sequence[Part], kind: str, time_factor: float, folder: Path, archive: Path) -> None:
        self._parts, self._kind, self._folder, self._archive = parts, kind, folder, archive
        self._results = {part.name: PartResult(part.name, part.limit_s * time_factor) for part in (MACHINE, *parts)}
        self._machine: dict[str, Any] | None = None
        self._spare_s = 0.0

    @property
    def _device_type(self) -> str | None:
        return self._machine["device"]["type"] if self._machine else None

    def run(self) -> int:
        """Returns the exit code."""
        try:
            self._run_parts()
        finally:
            self._save()
            print(f"{self._headline()}\nThe receipts are in {self._archive}.", flush=True)
        return {PASSED: 0, NOT_RUN: 2}.get(self._status(), 1)

    def _run_parts(self) -> None:
        self._save()
        result = self._run_part(MACHINE)
        if result.status == PASSED:
            self._machine = self._receipt_of(MACHINE)
            result.detail = "{place}; torch {torch}, Triton {triton}".format(**self._machine)
        _show(result)
        if self._machine is None:
            return
        for part in self._parts:
            self._save()
            _show(self._run_part(part))

    def _run_part(self, part: Part) -> PartResult:
        result, started = self._results[part.name], time.monotonic()
        result.limit_s = round(result.limit_s + self._spare_s, 1)
        result.status, result.detail = self._judge(part, result.limit_s)
        result.seconds = round(time.monotonic() - started, 1)
        self._spare_s = max(result.limit_s - result.seconds, 0)
        return result

    def _judge(self, part: Part, limit_s: float) -> Judgement:
        environment = _environment(self._kind) | dict(part.environment)
        if part.under and self._device_type != CUDA:
            return Judgement(SKIPPED, f"{part.under[0]} needs CUDA")
        if part.under and not shutil.which(part.under[0], path=environment["PATH"]):
            return Judgement(SKIPPED, f"{part.under[0]} is not installed")
        log = self._folder / f"{part.name}.log"
        command = [*part.under, sys.executable, "-m", *part.arguments, "--device", self._kind]
        command += ["--vllm-source", str(KIT / "releases" / part.release), "--output", str(log.with_suffix(".json"))]
        exit_code = _execute(command, environment, log, limit_s)
        if exit_code is None:
            advice = f"Read {log.name}. If this machine is only slow, run the part again with --time-factor 3."
            return Judgement(TIMED_OUT, f"it did not finish in {limit_s:g} s. {advice}")
        return part.judge(Finished(exit_code, log.read_text(errors="replace"), self._receipt_of(part)))

    def _receipt_of(self, part: Part) -> Any:
        try:
            return json.loads((self._folder / f"{part.name}.json").read_bytes())
        except (FileNotFoundError, ValueError):  # it crashed first
            return None

    def _status(self) -> str:
        statuses = {self._results[part.name].status for part in self._parts}
        if self._machine is None or statuses == {SKIPPED}:
            return NOT_RUN
        if statuses & {FAILED, TIMED_OUT}:
            return FAILED
        if NOT_RUN in statuses:
            return INCOMPLETE
        return TOO_SLOW if TOO_SLOW in statuses else PASSED

    def _headline(self) -> str:
        if self._machine is None:
            return "NOT RUN: nothing was checked."
        passed = sum(self._results[part.name].status == PASSED for part in self._parts)
        status = self._status().replace("_", " ").upper()
        headline = f"{status}: {passed} of the kit's {len(PARTS)} parts passed on {self._machine['place']}."
        if self._status() == TOO_SLOW:
            headline += " A speed target was missed, and nothing else failed."
        if self._kind == CPU:
            return f"{headline} This was a rehearsal, and says nothing about a GPU."
        return printable(headline)

    def _save(self) -> None:
        summary = {
            "schema": SCHEMA,
            "status": self._status(),
            "device": self._device_type,
            "summary": self._headline(),
            "kit": json.loads((KIT / "kit.json").read_bytes()),
            "parts": [asdict(result) for result in self._results.values()],
        }
        (self._folder / "summary.json").write_bytes(indented_json(summary))
        partial = self._archive.with_name(f".{self._archive.name}.partial")
        with tarfile.open(partial, "w:gz") as archive:
            archive.add(self._folder, "gpu-receipts")
        partial.replace(self._archive)


def _show(result: PartResult) -> None:
    status = result.status.replace("_", " ")
    print(f"{result.name:<15} {status:<10} {result.seconds:4.0f} s  {printable(result.detail)}", flush=True)


def _environment(kind: str) -> dict[str, str]:
    environment = dict(os.environ, PYTHONUNBUFFERED="1")  # so that the log of a part that is killed is whole
    cuda_tools = Path(environment.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    environment["PATH"] = os.pathsep.join([*os.get_exec_path(), str(cuda_tools)])
    # One cache, so that no part compiles what another has.
    environment.setdefault("TRITON_CACHE_DIR", os.path.expanduser("~/.triton/cache"))
    environment["CUDA_VISIBLE_DEVICES"] = environment.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if kind == CPU:
        environment |= interpreter.ENVIRONMENT
    else:
        environment.pop("TRITON_INTERPRET", None)
    return environment


def _execute(command: list[str], environment: dict[str, str], log: Path, limit_s: float) -> int | None:
    """The exit code, or None if time ran out. Whatever the command started is ended with it."""
    with log.open("wb") as file:
        process = subprocess.Popen(
            command, cwd=KIT, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file, process_group=0
        )
    try:
        return process.wait(limit_s)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGKILL)
            process.wait(_KILL_WAIT_S)


def _options(argv: Sequence[str] | None) -> argparse.Namespace:
    names = [part.name for part in PARTS]
    exits = "Exit 0: every part passed or was skipped. Exit 1: one failed, was slow or timed out. Exit 2: cannot run."
    parser = argparse.ArgumentParser(description=__doc__, epilog=exits, allow_abbrev=False)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(names)}; all of them by default")
    add("--output", metavar="F", type=Path, help="the new .tar.gz; by default one named for the time, in this folder")
    add("--rehearse", action="store_true", help="check the kit itself, on a CPU in Triton's interpreter")
    add("--time-factor", metavar="X", type=float, default=1.0, help="multiply each part's time limit")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.parts if name not in names]:
        parser.error(f"there is no part {unknown[0]!r}. Choose from {', '.join(names)}.")
    if not 0 < options.time_factor < math.inf:
        parser.error("--time-factor must be a number above 0.")
    return options


def main(argv: Sequence[str] | None = None) -> int:
    options = _options(argv)
    parts = [part for part in PARTS if not options.parts or part.name in options.parts]
    archive = (options.output or Path(time.strftime("gpu-receipts-%Y%m%d-%H%M%S.tar.gz"))).absolute()
    for stop in (signal.SIGTERM, signal.SIGHUP):  # like Ctrl-C, these end the running part and save its log
        signal.signal(stop, signal.default_int_handler)
    try:
        write_new(archive, b"")  # claims the name before any work is done
        with tempfile.TemporaryDirectory(prefix="markertrace-gpu-kit-") as folder:
            return KitRun(parts, CPU if options.rehearse else CUDA, options.time_factor, Path(folder), archive).run()
    except MarkertraceError as error:
        print(f"markertrace: {printable(str(error))}", file=sys.stderr)
        return error.exit_code
    except OSError as error:
        print(f"markertrace: {printable(str(error))}. Check that there is room, here and in TMPDIR.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
