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
from markertrace.bundles import layout
from markertrace.cli.run import report
from markertrace.files import require_new
from markertrace.plans.run import runner
from markertrace.plans.run.on_cpu import cpu_job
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
    with cpu_job(file, lock.current_lock(file), out, [], scale=False) as job:
        print(
            "Starting real vLLM with a tiny model: two ranks (TP2, DCP2) and three MTP drafts.\n"
            "Its kernels run on the CPU, in Triton's interpreter, and not on CUDA. Allow two minutes and 5 GB.",
            file=sys.stderr,
        )
        outcome = runner.run(job)
    if outcome.receipts:
        receipt = json.loads((out / layout.RECEIPT).read_bytes())
        print(f"\n{render(receipt)}\n")
    report(outcome, out)


def unused_folder() -> Path:
    name = FOLDER
    numbers = itertools.count(2)
    while os.path.lexists(name):
        name = f"{FOLDER}-{next(numbers)}"
    return Path(name)


def register(app: typer.Typer) -> None:
    app.command()(demo)
