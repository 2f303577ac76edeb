"""The command line. Each module here adds its own commands, and nothing outside imports them."""

from __future__ import annotations

import importlib
import io
import sys
from typing import Annotated

import typer

from markertrace import __version__
from markertrace.cli.help import new_group
from markertrace.exits import exit_code_of

_DESCRIPTION = """Did the model finish thinking, or did vLLM's thinking budget cut it off?

    Example:
      markertrace demo
      markertrace COMMAND --help
"""
COMMAND_MODULES = (
    "demo",
    "serve",
    "show",
    "analyze",
    "report",
    "compare",
    "budget",
    "selftest",
    "patch",
    "image",
    "run",
    "bundle",
    "promote",
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"markertrace {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """It has only the flags that come before a command."""


def build_app(wanted: str = "") -> typer.Typer:
    app = new_group(_DESCRIPTION)
    app.callback()(_root)
    # Loading only the module that is asked for keeps the other commands' libraries out of its start-up.
    modules = [wanted] if wanted in COMMAND_MODULES else COMMAND_MODULES
    for name in modules:
        importlib.import_module(f"{__name__}.{name}").register(app)
    return app


def _run() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's text may not fit the locale
    command = sys.argv[1] if len(sys.argv) > 1 else ""
    try:
        build_app(command)(prog_name="markertrace")
    except SystemExit as end:
        if isinstance(end.code, str):
            raise
        return end.code or 0
    return 0


def main() -> None:
    sys.exit(exit_code_of(_run))
