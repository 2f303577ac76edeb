"""How every command looks: its help, and colour. The analyzer and the selftest use this, so it needs no library."""

from __future__ import annotations

import argparse
import inspect
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import NoReturn, TextIO

from markertrace.text import wrapped

#: What is typed, and what it does.
HelpRow = tuple[str, str]
HELP_ROW = ("-h, --help", "Show this help.")
#: Every command that writes something takes either.
OUTPUT_FLAGS = ("--output", "--out")

_EXAMPLE_HEADING = "\nExample:\n"
_MAX_WIDTH, _MAX_NAME_WIDTH = 100, 28
_RED, _GREEN, _YELLOW, _MAGENTA = 31, 32, 33, 35
_COLOURS = {"forced": _YELLOW, "sampled": _GREEN, "unknown": _MAGENTA, "passed": _GREEN, "failed": _RED}
_RESULT_WORD = re.compile(rf"(?i)(?<![\w-])(?:{'|'.join(_COLOURS)})(?![\w-])")


def coloured(text: str, stream: TextIO | None = None) -> str:
    """With each verdict and result in its colour, if it goes to a terminal that shows colour."""
    shows_colour = os.environ.get("TERM") not in (None, "dumb") or "WT_SESSION" in os.environ  # Windows Terminal
    if os.environ.get("NO_COLOR") or not (shows_colour and (stream or sys.stdout).isatty()):
        return text
    return _RESULT_WORD.sub(lambda word: f"\x1b[1;{_COLOURS[word[0].lower()]}m{word[0]}\x1b[0m", text)


def help_page(usage: str, description: str, sections: Mapping[str, Sequence[HelpRow]]) -> str:
    """`description` is a docstring: some paragraphs, then `Example:` and indented commands."""
    width = min(shutil.get_terminal_size().columns, _MAX_WIDTH)
    prose, _, example = inspect.cleandoc(description).partition(_EXAMPLE_HEADING)
    blocks = [f"Usage: {usage}"]
    blocks += ["\n".join(wrapped(paragraph, width)) for paragraph in prose.strip().split("\n\n")]
    blocks.append("Example:\n" + textwrap.indent(textwrap.dedent(example), "  "))
    name_width = min(max(len(name) for rows in sections.values() for name, _ in rows), _MAX_NAME_WIDTH)
    for heading, rows in sections.items():
        if rows:
            lines = [line for row in rows for line in _row(row, name_width, width)]
            blocks.append("\n".join([f"{heading}:", *lines]))
    return "\n\n".join(blocks)


def _row(row: HelpRow, name_width: int, width: int) -> list[str]:
    name, text = row
    indent = " " * (name_width + 4)
    if len(name) > name_width:
        return [f"  {name}", *wrapped(text, width, indent, indent)]
    return wrapped(text, width, f"  {name}".ljust(len(indent)), indent)


class Parser(argparse.ArgumentParser):
    """For the commands that typer cannot serve, with the same help as those that it does."""

    def __init__(self, prog: str | None, description: str, arguments: str = "") -> None:
        usage = f"%(prog)s {arguments} [OPTIONS]" if arguments else "%(prog)s [OPTIONS]"
        super().__init__(prog, usage, description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"Usage: {self._usage()}\nTry '{self.prog} -h' for help.\n\nError: {message}\n")

    def format_help(self) -> str:
        actions = [action for action in self._actions if action.dest != "help"]
        arguments = [_row_of(action) for action in actions if not action.option_strings]
        options = [_row_of(action) for action in actions if action.option_strings]
        sections = {"Arguments": arguments, "Options": [*options, HELP_ROW]}
        return help_page(self._usage(), self.description or "", sections) + "\n"

    def _usage(self) -> str:
        return (self.usage or "") % {"prog": self.prog}


def _row_of(action: argparse.Action) -> HelpRow:
    value = str(action.metavar or "|".join(action.choices or ()))
    several = "..." if action.nargs == "+" else ""
    return f"{', '.join(action.option_strings)} {value}{several}".strip(), action.help or ""
