"""`markertrace analyze`. The flags are those of analyzers/analyze.py, which has to run without typer."""

from __future__ import annotations

import typer


def analyze(context: typer.Context) -> None:
    """Say forced, sampled or unknown for each close, from worker logs and API responses."""
    from markertrace.analyzers.analyze import main

    raise typer.Exit(main(context.args, "markertrace analyze"))


def register(app: typer.Typer) -> None:
    pass_every_flag = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(context_settings=pass_every_flag, add_help_option=False)(analyze)
