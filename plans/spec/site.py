"""Where a plan runs: all that is given at run time, and is no part of the plan."""

from __future__ import annotations

import getpass
import os
import shutil
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import httpx
import msgspec
from msgspec import Meta, Struct

from markertrace.errors import MarkertraceError
from markertrace.plans.api.client import base_url
from markertrace.plans.api.keys import Redactor
from markertrace.plans.spec import tomlfiles

Argv = Annotated[list[str], Meta(min_length=1)]
#: One argument list, or several to run in turn.
Steps = Annotated[list[str | Argv], Meta(min_length=1)]


class Server(Struct, frozen=True, kw_only=True):
    endpoint: str
    start: Steps
    stop: Steps
    model: str | None = None

    def __post_init__(self) -> None:
        try:
            base_url(self.endpoint)
        except MarkertraceError as error:
            raise ValueError(str(error)) from None
        if any(len({type(word) for word in steps}) > 1 for steps in (self.start, self.stop)):
            raise ValueError("start and stop are each one argument list, or a list of them. Do not mix the two")


class IncumbentSide(Server, frozen=True, kw_only=True):
    identity: Argv | None = None
    admission: Argv | None = None
    resources: Argv | None = None
    config_files: list[str] = []


class CandidateSide(Server, frozen=True, kw_only=True):
    logs: str | None = None
    logs_command: Argv | None = None
    image: Argv | None = None
    alive: Argv | None = None


class Swap(Struct, frozen=True, kw_only=True):
    schema: Literal["markertrace-swap/1"] = "markertrace-swap/1"
    incumbent: IncumbentSide
    candidate: CandidateSide


def argvs(steps: list[Any]) -> list[list[str]]:
    return [steps] if isinstance(steps[0], str) else steps


@dataclass(frozen=True)
class SwapFile:
    swap: Swap
    path: Path
    content: bytes

    @property
    def folder(self) -> Path:
        """Its commands run here, and its paths start here."""
        return self.path.parent

    def stored(self, key: str | None) -> bytes:
        return Redactor(key).in_command(self.content)

    def commands(self) -> Iterator[tuple[str, list[str]]]:
        incumbent, candidate = self.swap.incumbent, self.swap.candidate
        for side, keys in ((incumbent, "identity admission resources"), (candidate, "logs_command image alive")):
            for key in ("start", "stop", *keys.split()):
                name = f"{'incumbent' if side is incumbent else 'candidate'}.{key}"
                yield from ((name, argv) for argv in (argvs(getattr(side, key)) if getattr(side, key) else ()))


def read_swap(path: Path) -> SwapFile:
    """For a restoration, which nothing that has gone missing since may hold up."""
    content = tomlfiles.read_bytes(path)
    return SwapFile(tomlfiles.parse(content, Swap, path), path.absolute(), content)


def load_swap(path: Path) -> SwapFile:
    """Checks every program now. A misspelt incumbent.start must not first be noticed with the incumbent down."""
    file = read_swap(path)
    for key, (program, *_) in file.commands():
        if "\0" in program or not shutil.which(file.folder / program if "/" in program else program):
            advice = "No shell is used: give each argument as its own string." if " " in program else "Check PATH."
            raise MarkertraceError(f"{path}: {key}: there is no program {program!r}. {advice}")
    for name in file.swap.incumbent.config_files:
        if not os.path.isfile(file.folder / name):
            raise MarkertraceError(f"{path}: incumbent.config_files: there is no file {file.folder / name}.")
    return file


class Site(Struct, frozen=True, tag_field="schema", tag="markertrace-site/1"):
    """site.json. It lets a killed run be finished, and tells `bundle publish` what to hide."""

    endpoint: str
    model: str | None = None
    logs: list[str] = []
    logs_command: list[str] = []
    image_command: list[str] = []
    folder: str = "."
    swap: str | None = None
    #: Fits only the very folder that the run made, and no copy of it.
    origin: str = ""
    private: dict[str, list[str]] = {}


def site_of(swap: SwapFile) -> Site:
    candidate = swap.swap.candidate
    logs = [str(swap.folder / candidate.logs)] if candidate.logs else []
    commands = candidate.logs_command or [], candidate.image or []
    return Site(candidate.endpoint, candidate.model, logs, *commands, str(swap.folder), str(swap.path))


def origin_of(bundle: Path) -> str:
    facts = bundle.stat()
    return f"{socket.gethostname()}:{facts.st_uid}:{facts.st_ino}:{bundle.resolve()}"


def placed(site: Site, bundle: Path, swap: SwapFile | None, key: str | None) -> Site:
    endpoints = [site.endpoint, *([swap.swap.incumbent.endpoint] if swap else [])]
    paths = {str(bundle.absolute()), os.getcwd(), os.path.expanduser("~"), site.folder, *site.logs}
    private = {
        "host": sorted({socket.gethostname(), *(httpx.URL(base_url(each)).host for each in endpoints)}),
        "path": sorted(path for path in paths if path.count("/") > 1),
        "user": [_user()],
    }
    site = _with_commands(site, Redactor(key).in_command_text)
    return msgspec.structs.replace(site, origin=origin_of(bundle), private=private)


def with_key(site: Site, key: str | None) -> Site:
    """Puts back into a stored site's commands what `placed` took out."""
    return _with_commands(site, Redactor(key).put_back)


def _with_commands(site: Site, change: Callable[[str], str]) -> Site:
    logs, image = [*map(change, site.logs_command)], [*map(change, site.image_command)]
    return msgspec.structs.replace(site, logs_command=logs, image_command=image)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return ""
