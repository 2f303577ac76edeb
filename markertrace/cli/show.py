"""`markertrace show`. It parses its own flags, as typer has none that takes several files."""

from __future__ import annotations

import typer

from markertrace.cli.help import add_with_its_own_parser


def show(context: typer.Context) -> None:
    """Say what happened to one request, from the server's logs alone."""
    from markertrace.lookup.show import main

    raise typer.Exit(main(context.args))


def register(app: typer.Typer) -> None:
    add_with_its_own_parser(app, show)
