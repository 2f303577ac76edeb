"""`markertrace promote` and `rollback`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from markertrace.bundles.manifest import encode
from markertrace.cli.help import Command
from markertrace.errors import Refused
from markertrace.plans.api.keys import api_key
from markertrace.plans.promotion import promote as promotion
from markertrace.plans.promotion.record import PromotionRecord, PromotionState
from markertrace.plans.promotion.switch import load_switch
from markertrace.terminal import coloured
from markertrace.text import printable

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The bundle of a `markertrace run qualify`.")]
SwitchPath = Annotated[
    Path, typer.Option(metavar="FILE", help="The image, the router and your commands. Default: switch.toml.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the record in place of the summary.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check the evidence, show the steps, run nothing.")]
DEFAULT_SWITCH = Path("switch.toml")


def promote(
    folder: Folder,
    switch: SwitchPath = DEFAULT_SWITCH,
    confirm: Annotated[bool, typer.Option("--confirm", help="Switch live traffic.")] = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Send a router's traffic to a qualified image, and roll back if it fails there.

    The router's key comes from MARKERTRACE_API_KEY, or else VLLM_API_KEY.

    Example:
      markertrace promote qualify-1 --dry-run
      markertrace promote qualify-1 --confirm
    """
    file = load_switch(switch)
    if confirm and not dry_run:
        record = promotion.promote(folder, file, api_key())
        _report(record, "promoted", folder, as_json)
        return
    evidence = promotion.require_qualified(folder, file)
    for line in promotion.describe_steps(file, evidence):
        print(printable(line), file=sys.stderr if as_json else sys.stdout)
    if not dry_run:
        raise Refused("Nothing was run. If these steps are what you want, repeat the command with --confirm.")


def rollback(folder: Folder, switch: SwitchPath = DEFAULT_SWITCH, as_json: AsJson = False) -> None:
    """Undo a promotion, and check that what served before is back.

    Example:
      markertrace rollback qualify-1
    """
    record = promotion.roll_back(folder, load_switch(switch), api_key())
    _report(record, "rolled_back", folder, as_json)


def _report(record: PromotionRecord, wanted: PromotionState, folder: Path, as_json: bool) -> None:
    if as_json:
        sys.stdout.buffer.write(encode(record))
    else:
        print(coloured("\n".join(map(printable, record.lines()))))
        if record.state == "rollback_failed":
            print(printable(f"Fix the cause, then: markertrace rollback {folder}"))
    if record.state != wanted:
        raise typer.Exit(1)


def register(app: typer.Typer) -> None:
    for command in (promote, rollback):
        app.command(cls=Command)(command)
