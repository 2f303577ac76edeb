"""`markertrace selftest`. The flags are those of python -m markertrace.selftests, which has to run without typer."""

from __future__ import annotations

import typer


def selftest(context: typer.Context) -> None:
    """Run the marker and sampling gates on every visible GPU, with no model."""
    from markertrace.selftests.command import main

    raise typer.Exit(main(context.args, "markertrace selftest"))


def register(app: typer.Typer) -> None:
    pass_every_flag = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(context_settings=pass_every_flag, add_help_option=False)(selftest)
