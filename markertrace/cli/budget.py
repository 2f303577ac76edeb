"""`markertrace budget`. It parses its own flags, as typer has none that takes several numbers."""

from __future__ import annotations

import re
import sys
from pathlib import Path

import typer

from markertrace.cli.help import add_with_its_own_parser
from markertrace.errors import MarkertraceError
from markertrace.files import indented_json, require_new, write_new
from markertrace.terminal import OUTPUT_FLAGS, Parser
from markertrace.text import printable, shorten

MIN_SHARE = 1e-9
_DESCRIPTION = """Estimate the share of requests that any budget would force, and suggest one.

    It exits 0 with an estimate, 1 if no request can be used, and 2 if it cannot run.

    Example:
      markertrace budget examples/demo --at 8 16 --forced-share 25%
"""
#: Such as 1,024, which may be one budget or two.
_THOUSANDS = re.compile(r"[0-9]{1,3}(,[0-9]{3})+")


def budget(context: typer.Context) -> None:
    """Estimate the share of requests that any budget would force, and suggest one."""
    options = _parser().parse_intermixed_args(context.args)
    budgets, target = _budgets(options.at), _share(options.forced_share)
    if options.output:
        require_new(options.output)

    from markertrace.studies.budget import page, sample, study, table

    found = study.study(sample.gather(options.inputs), budgets, target)
    if options.output:
        write_new(options.output, page.render(found))
    if options.json:
        print(indented_json(found.document()).decode(), end="")
        print(table.render_basis(found.sample), file=sys.stderr)
    else:
        print(table.render(found))
    if options.output:
        print(printable(f"Wrote {options.output}. Open it in a browser."), file=sys.stderr)
    raise typer.Exit(0 if found.curve else 1)


def _parser() -> Parser:
    parser = Parser("markertrace budget", _DESCRIPTION, "INPUT...")
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="Rows, a receipt or a bundle's folder. - reads rows.")
    add("--at", nargs="+", action="extend", default=[], metavar="N", help="The budgets to estimate for.")
    add("--forced-share", default="0.05", metavar="X", help="The most that may be forced. Default: 0.05.")
    add(*OUTPUT_FLAGS, type=Path, metavar="FILE", help="Also write an HTML page to this new file.")
    add("--json", action="store_true", help="Print JSON in place of the table. Notes then go to standard error.")
    return parser


def _budgets(words: list[str]) -> list[int]:
    budgets: list[int] = []
    for word in words:
        parts = word.strip(",").split(",")
        if _THOUSANDS.fullmatch(word) or not all(re.fullmatch("[0-9]{1,9}", part) for part in parts):
            raise MarkertraceError(
                f"--at is given {shorten(word)!r}. Give whole numbers of up to 9 digits, as in --at 512 1024."
            )
        budgets += map(int, parts)
    return list(dict.fromkeys(budgets))


def _share(text: str) -> float:
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = 0
    if not MIN_SHARE <= share < 1:
        raise MarkertraceError(
            f"--forced-share is {shorten(text)!r}. Give a share above 0 and below 1, such as 0.05 or 5%."
        )
    return share


def register(app: typer.Typer) -> None:
    add_with_its_own_parser(app, budget)
