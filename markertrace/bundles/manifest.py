"""What a bundle says about itself. A bundle may come from a stranger, so nothing here trusts a path in it."""

from __future__ import annotations

import os
import stat
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from markertrace.errors import MarkertraceError, Refused
from markertrace.files import sha256_of

#: For a file that is read whole, such as a manifest, a receipt or run.json. Those of a long sweep are the largest.
MAX_INDEX_BYTES = 512 << 20
MAX_ADDED_BYTES = 64 << 20

_PART = r"[A-Za-z0-9_][A-Za-z0-9._-]{0,150}"
#: The name of a file in a bundle. It cannot leave the folder, start like a flag, or need quoting.
MEMBER = rf"(?:{_PART}/){{0,3}}{_PART}"
Member = Annotated[str, msgspec.Meta(pattern=rf"\A{MEMBER}\Z")]
Sha256 = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
T = TypeVar("T")


class SealedFile(msgspec.Struct, frozen=True):
    path: Member
    role: str
    sha256: Sha256
    bytes: int


class Analysis(msgspec.Struct, frozen=True):
    """One call of the analyzer, and the receipt that it wrote."""

    receipt: Member
    rules: str
    planned_rules: str
    logs: list[Member]
    startup_logs: list[Member]
    responses: list[Member]
    requests: list[Member]
    #: How many ranks the server had. Only marker-trace/v1 needs it, as its records do not say.
    ranks: Annotated[int, msgspec.Meta(ge=1, le=1_000_000)] | None = None

    @property
    def files(self) -> list[str]:
        return [self.receipt, *self.logs, *self.startup_logs, *self.responses, *self.requests]


class Manifest(msgspec.Struct, frozen=True, tag_field="schema", tag="markertrace-bundle/1"):
    """manifest.json, or manifest.N.json for what was added later."""

    files: list[SealedFile]
    labels: list[str] = []
    analyses: list[Analysis] = []
    previous_sha256: Sha256 | None = None


def encode(document: object) -> bytes:
    """A typed document in the form that `read_document` reads back."""
    return msgspec.json.format(msgspec.json.encode(document), indent=2) + b"\n"


def member(folder: Path, name: str) -> Path:
    """The path of a plain file inside the folder, reached through no link."""
    path = folder
    for part in name.split("/"):
        path /= part
        if part == ".." or path.is_symlink():
            raise Refused(f"{name} leads out of {folder}. A bundle holds only plain files; get a fresh copy.")
    if not path.is_file():
        raise Refused(f"{name} is missing from {folder}, or is not a plain file. Get a fresh copy.")
    return path


def read_index(folder: Path, name: str) -> bytes:
    path = member(folder, name)
    if path.stat().st_size > MAX_INDEX_BYTES:
        raise Refused(f"{path} is over the limit of {MAX_INDEX_BYTES >> 20} MiB. Get a fresh copy.")
    return path.read_bytes()


def read_document(folder: Path, name: str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(read_index(folder, name), type=kind)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise damaged(folder / name, error) from None


def damaged(path: Path, error: Exception) -> Refused:
    return Refused(f"{path} is damaged, or from a newer markertrace: {error}. Get a fresh copy.")


def describe(folder: Path, name: str, role: str) -> SealedFile:
    path = member(folder, name)
    return SealedFile(name, role, sha256_of(path), path.stat().st_size)


def names_in(folder: Path) -> set[str]:
    """The name of everything under the folder, less its subfolders. A link is listed, and never followed."""
    names = set()
    pending = [folder]
    while pending:
        for path in pending.pop().iterdir():
            if stat.S_ISDIR(path.lstat().st_mode):
                pending.append(path)
            else:
                names.add(path.relative_to(folder).as_posix())
    return names


def require_folder(folder: Path) -> None:
    if not os.path.isdir(folder):
        raise MarkertraceError(f"There is no folder {folder}. Give the folder that `markertrace run --out` wrote.")
