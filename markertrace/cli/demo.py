"""`markertrace demo`."""

from __future__ import annotations

import asyncio
import itertools
import json
import os
import shlex
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from markertrace.analyzers.receipts.table import render
from markertrace.bundles import layout
from markertrace.cli.help import Command
from markertrace.cli.run import report
from markertrace.errors import MarkertraceError, Refused
from markertrace.files import require_new
from markertrace.plans.recording.interruption import Interruption
from markertrace.plans.run import runner
from markertrace.plans.run.on_cpu import cpu_job
from markertrace.plans.spec import lock
from markertrace.plans.spec.plan import load_plan
from markertrace.rehearsal import practice
from markertrace.rehearsal.model import write_model
from markertrace.rehearsal.server import CpuServer, require_vllm
from markertrace.terminal import coloured
from markertrace.text import printable

FOLDER = "markertrace-demo"
PORT = 8000
#: vLLM kills its workers when it stops, and they write a request's last records within a second.
_LAST_RECORDS_S = 1.5
_STARTING = (
    "Starting real vLLM with a tiny model: two ranks, and speculative decoding with three drafts.\n"
    "Its kernels run on the CPU, in Triton's interpreter, and not on CUDA. Allow two minutes and 5 GB."
)


def demo(
    out: Annotated[Path | None, typer.Option(metavar="DIR", help=f"Where its files go. Default: ./{FOLDER}.")] = None,
    serve: Annotated[
        bool, typer.Option("--serve", help="Leave the server running for your own requests, until Ctrl-C.")
    ] = False,
    port: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=65535, help=f"With --serve. Default: {PORT}.")
    ] = None,
) -> None:
    """See a forced close and a sampled one, on real vLLM with a tiny model. It needs no GPU.

    Example:
      markertrace demo
      markertrace demo --serve --out demo
    """
    if port and not serve:
        raise MarkertraceError("--port is for a server that stays running. Add --serve.")
    out = out or unused_folder()
    if out.parent.is_dir():
        require_new(out)
    if serve:
        _serve(out, port or PORT)
    else:
        _run_the_plan(out)


def _run_the_plan(out: Path) -> None:
    file = load_plan("demo")
    with cpu_job(file, lock.current_lock(file), out, [], scale=False) as job:
        print(_STARTING, file=sys.stderr)
        outcome = runner.run(job)
    if outcome.status != "passed":
        report(outcome, out)  # it says why, and exits 1
    receipt = json.loads((out / layout.RECEIPT).read_bytes())
    print(f"\n{coloured(render(receipt))}\n")
    print(printable(f"The evidence is sealed in {out}. To see it as a page:"))
    print(printable(f"  markertrace report {shlex.quote(str(out))} --output demo.html"))


def _serve(out: Path, port: int) -> None:
    require_vllm()
    server = practice.practice_server(out, port)
    out.mkdir(parents=True)
    write_model(Path(server.model), practice.practice_chain())
    with Interruption() as interruption:
        print(_STARTING, file=sys.stderr)
        try:
            server.start(waiting=interruption.raise_if_signalled)
            print(printable(practice.instructions(server), lines=True), flush=True)
            _wait_for_a_signal(interruption, server)
            time.sleep(_LAST_RECORDS_S)
        except asyncio.CancelledError:
            pass  # the signal came while it was starting
        finally:
            server.stop()
    print(printable(f"The server has stopped. Its log stays in {server.log}."), file=sys.stderr)


def _wait_for_a_signal(interruption: Interruption, server: CpuServer) -> None:
    while not interruption.signal_name:
        if server.process is None or server.process.poll() is not None:
            raise Refused(f"vLLM stopped by itself. The end of {server.log} says why.")
        time.sleep(0.2)


def unused_folder() -> Path:
    name = FOLDER
    numbers = itertools.count(2)
    while os.path.lexists(name):
        name = f"{FOLDER}-{next(numbers)}"
    return Path(name)


def register(app: typer.Typer) -> None:
    app.command(cls=Command)(demo)
