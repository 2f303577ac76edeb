"""`markertrace report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from markertrace.cli.help import Command
from markertrace.files import require_new, write_new
from markertrace.text import printable


def report(
    source: Annotated[
        Path, typer.Argument(metavar="RECEIPT_OR_BUNDLE", help="A receipt, or a bundle's folder.", show_default=False)
    ],
    output: Annotated[Path, typer.Option(metavar="FILE", help="The HTML page to write. It must not exist.")],
    tokenizer: Annotated[
        str | None, typer.Option(metavar="PATH", help="Show text: a tokenizer.json, its folder or a model's name.")
    ] = None,
) -> None:
    """Show a receipt or a bundle as one self-contained HTML page.

    Example:
      markertrace report examples/demo --output demo.html
    """
    from markertrace.report.page import render

    require_new(output)
    write_new(output, render(source, tokenizer))
    print(printable(f"Wrote {output}. Open it in a browser."))


def register(app: typer.Typer) -> None:
    app.command(cls=Command)(report)
