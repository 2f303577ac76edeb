"""`markertrace analyze`. The flags are those of analyzers/analyze.py, which has to run without typer."""

from __future__ import annotations

import typer

from markertrace.cli.help import add_with_its_own_parser


def analyze(context: typer.Context) -> None:
    """Say whether the budget or the model ended the reasoning, for many requests."""
    from markertrace.analyzers.analyze import main

    raise typer.Exit(main(context.args, "markertrace analyze"))


def register(app: typer.Typer) -> None:
    add_with_its_own_parser(app, analyze)
