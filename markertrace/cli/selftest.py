"""`markertrace selftest`. The flags are those of python -m markertrace.selftests, which has to run without typer."""

from __future__ import annotations

import typer

from markertrace.cli.help import add_with_its_own_parser


def selftest(context: typer.Context) -> None:
    """Check that the tracer and vLLM's sampler are right on your GPUs."""
    from markertrace.selftests.command import main

    raise typer.Exit(main(context.args, "markertrace selftest"))


def register(app: typer.Typer) -> None:
    add_with_its_own_parser(app, selftest)
