"""Gives typer's commands the help page of `markertrace.terminal`, and both spellings of the output flag."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import typer
from typer.core import TyperCommand, TyperGroup

from markertrace.terminal import HELP_ROW, OUTPUT_FLAGS, HelpRow, help_page

#: The commands, by the job that they are for.
JOBS = {
    "Get the answer": ("demo", "serve", "show", "analyze", "report"),
    "Hunt a fault, or choose a budget": ("run", "freeze", "restore", "compare", "budget"),
    "Share and review evidence": ("bundle",),
    "Patch, check and promote a server": ("patch", "image", "selftest", "promote", "rollback"),
}


class Command(TyperCommand):
    #: Further tables for its help, by their headings.
    more_sections: ClassVar[Mapping[str, Sequence[HelpRow]]] = {}

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        for parameter in self.params:
            if set(parameter.opts).intersection(OUTPUT_FLAGS):
                parameter.opts = list(dict.fromkeys([*parameter.opts, *OUTPUT_FLAGS]))

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [each for each in _shown(self) if each.param_type_name == "argument"]
        return [*(_name_of(each) if each.required else f"[{_name_of(each)}]" for each in arguments), "[OPTIONS]"]

    def get_help(self, ctx: Any) -> str:
        usage = " ".join([ctx.command_path, *self.collect_usage_pieces(ctx)])
        sections = {"Arguments": _rows(self, "argument"), "Options": [*_rows(self, "option"), HELP_ROW]}
        return help_page(usage, self.help or "", {**sections, **self.more_sections})


class Group(TyperGroup):
    def get_help(self, ctx: Any) -> str:
        jobs = JOBS if ctx.parent is None else {"Commands": tuple(self.commands)}
        sections = {job: [(name, _summary_of(self.commands[name])) for name in names] for job, names in jobs.items()}
        sections["Options"] = [*_rows(self, "option"), HELP_ROW]
        return help_page(f"{ctx.command_path} COMMAND [OPTIONS]", self.help or "", sections)


def new_group(description: str) -> typer.Typer:
    return typer.Typer(
        cls=Group,
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def add_with_its_own_parser(app: typer.Typer, command: Any) -> None:
    """For a command that has to run without typer too, or whose flags take several values."""
    pass_every_flag = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(context_settings=pass_every_flag, add_help_option=False)(command)


def _shown(command: Any) -> list[Any]:
    return [parameter for parameter in command.params if not parameter.hidden]


def _rows(command: Any, kind: str) -> list[HelpRow]:
    rows = []
    for parameter in _shown(command):
        if parameter.param_type_name == kind:
            required = " Required." if parameter.required and kind == "option" else ""
            rows.append((_name_of(parameter), f"{parameter.help}{required}"))
    return rows


def _name_of(parameter: Any) -> str:
    value = parameter.metavar or parameter.name.upper()
    if parameter.param_type_name == "argument":
        return str(value)
    flags = ", ".join(parameter.opts)
    return flags if parameter.is_flag else f"{flags} {value}"


def _summary_of(command: Any) -> str:
    return inspect.cleandoc(command.help).partition("\n")[0]
