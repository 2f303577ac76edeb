"""How a swap file and a switch file write commands, and the checks that both get before anything is run."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, cast

from msgspec import Meta

from markertrace.errors import MarkertraceError

Argv = Annotated[list[str], Meta(min_length=1)]
#: One argument list, or several to run in turn.
Commands = Annotated[list[str | Argv], Meta(min_length=1)]


def each_argv(commands: Commands | Argv | None) -> list[Argv]:
    if not commands:
        return []
    if isinstance(commands[0], str):
        return [cast(Argv, commands)]
    return cast(list[Argv], commands)


def require_unmixed(**commands_by_key: Commands | None) -> None:
    """For a `__post_init__`, so it raises ValueError."""
    for commands in commands_by_key.values():
        kinds = {type(item) for item in commands or ()}
        if len(kinds) > 1:
            keys = " and ".join(commands_by_key)
            raise ValueError(f"{keys} are each one argument list, or a list of them. Do not mix the two")


def require_programs(file: Path, commands_by_key: Mapping[str, Commands | Argv | None]) -> None:
    """Look for every program now. A misspelt way back must not first be noticed when it is needed."""
    for key, commands in commands_by_key.items():
        for program, *_ in each_argv(commands):
            if not _can_run(program, file.absolute().parent):
                advice = "No shell is used: give each argument as its own string." if " " in program else "Check PATH."
                raise MarkertraceError(f"{file}: {key}: there is no program {program!r}. {advice}")


def _can_run(program: str, folder: Path) -> bool:
    if "\0" in program:
        return False
    return bool(shutil.which(folder / program if "/" in program else program))
