"""`markertrace demo`."""

from __future__ import annotations

import itertools
import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from markertrace.analyzers.receipts.table import render
from markertrace.cli.run import report
from markertrace.files import require_new
from markertrace.plans.run import preparation, runner, sealing
from markertrace.plans.spec import lock
from markertrace.plans.spec.plan import load_plan

FOLDER = "markertrace-demo"


def demo(
    out: Annotated[Path | None, typer.Option(metavar="DIR", help=f"Where its files go. Default: ./{FOLDER}.")] = None,
) -> None:
    """See a forced close and a sampled one, on real vLLM with a tiny model. It needs no GPU."""
    out = out or unused_folder()
    if out.parent.is_dir():
        require_new(out)
    file = load_plan("demo")
    with preparation.on_cpu(file, lock.lock_now(file), out, [], scale=False) as job:
        print(
            "Starting real vLLM with a tiny model: two ranks (TP2, DCP2) and three MTP drafts.\n"
            "Its kernels run on the CPU, in Triton's interpreter, and not on CUDA. Allow two minutes and 5 GB.",
            file=sys.stderr,
        )
        outcome = runner.run(job)
    if outcome.receipts:
        print(f"\n{render(json.loads((out / sealing.RECEIPT).read_bytes()))}\n")
    report(outcome, out)


def unused_folder() -> Path:
    names = itertools.chain([FOLDER], (f"{FOLDER}-{number}" for number in itertools.count(2)))
    return Path(next(name for name in names if not os.path.lexists(name)))


def register(app: typer.Typer) -> None:
    app.command()(demo)
