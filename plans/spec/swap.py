"""The swap file: a site's own commands that replace the incumbent with a candidate, and bring it back."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec import Struct

from markertrace.errors import MarkertraceError
from markertrace.plans.api.client import base_url
from markertrace.plans.spec import tomlfiles
from markertrace.plans.spec.argv import Argv, Commands, require_programs, require_unmixed


class SwapSide(Struct, frozen=True, kw_only=True):
    endpoint: str
    start: Commands
    stop: Commands
    model: str | None = None

    def __post_init__(self) -> None:
        try:
            base_url(self.endpoint)
        except MarkertraceError as error:
            raise ValueError(str(error)) from None
        require_unmixed(start=self.start, stop=self.stop)


class IncumbentSide(SwapSide, frozen=True, kw_only=True):
    identity: Argv | None = None
    admission: Argv | None = None
    resources: Argv | None = None
    config_files: list[str] = []


class CandidateSide(SwapSide, frozen=True, kw_only=True):
    logs: str | None = None
    logs_command: Argv | None = None
    image: Argv | None = None
    alive: Argv | None = None


class Swap(Struct, frozen=True, kw_only=True):
    schema: Literal["markertrace-swap/1"] = "markertrace-swap/1"
    incumbent: IncumbentSide
    candidate: CandidateSide

    def commands_by_key(self) -> dict[str, Commands | Argv | None]:
        return {
            "incumbent.start": self.incumbent.start,
            "incumbent.stop": self.incumbent.stop,
            "incumbent.identity": self.incumbent.identity,
            "incumbent.admission": self.incumbent.admission,
            "incumbent.resources": self.incumbent.resources,
            "candidate.start": self.candidate.start,
            "candidate.stop": self.candidate.stop,
            "candidate.logs_command": self.candidate.logs_command,
            "candidate.image": self.candidate.image,
            "candidate.alive": self.candidate.alive,
        }


@dataclass(frozen=True)
class SwapFile:
    swap: Swap
    path: Path
    content: bytes

    @property
    def folder(self) -> Path:
        """Its commands run here, and its paths start here."""
        return self.path.parent


def read_swap(path: Path) -> SwapFile:
    """Only parses it. That suits a restoration, which a program or file that has gone missing must not hold up."""
    content = tomlfiles.read_bytes(path)
    return SwapFile(tomlfiles.parse(content, Swap, path), path.absolute(), content)


def load_swap(path: Path) -> SwapFile:
    """Parses it, and checks that its programs and files exist."""
    file = read_swap(path)
    require_programs(path, file.swap.commands_by_key())
    for name in file.swap.incumbent.config_files:
        if not os.path.isfile(file.folder / name):
            raise MarkertraceError(f"{path}: incumbent.config_files: there is no file {file.folder / name}.")
    return file
