"""`markertrace show`. It parses its own flags, as typer has none that takes several files."""

from __future__ import annotations

import typer


def show(context: typer.Context) -> None:
    """Say what happened to one request, from the server's logs alone."""
    from markertrace.lookup.show import main

    raise typer.Exit(main(context.args))


def register(app: typer.Typer) -> None:
    pass_every_flag = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(context_settings=pass_every_flag, add_help_option=False)(show)
