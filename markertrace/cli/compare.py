"""`markertrace compare`."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from markertrace.cli.help import Command
from markertrace.files import require_new, write_new
from markertrace.text import printable


def compare(
    a: Annotated[Path, typer.Argument(metavar="A", help="A receipt, or a bundle's folder.", show_default=False)],
    b: Annotated[Path, typer.Argument(metavar="B", help="The one to set beside it.", show_default=False)],
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write an HTML page. It must not exist.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
) -> None:
    """Say what differs between two runs, and whether chance explains it.

    Example:
      markertrace compare stock patched --output compare.html
    """
    import msgspec

    from markertrace.studies.compare import comparison, page, table

    if output:
        require_new(output)
    found = comparison.compare(a, b)
    if output:
        write_new(output, page.render(found))
    print(json.dumps(msgspec.to_builtins(found), indent=2) if as_json else table.render(found))
    if output:
        print(printable(f"Wrote {output}. Open it in a browser."), file=sys.stderr)


def register(app: typer.Typer) -> None:
    app.command(cls=Command)(compare)
