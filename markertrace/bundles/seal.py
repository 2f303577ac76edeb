"""Seals a folder, and adds to a sealed one. No file is ever replaced; SHA256SUMS only grows."""

from __future__ import annotations

import fcntl
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from markertrace.bundles.manifest import MANIFEST, SUMS, Analysis, Manifest, describe, encode, manifest_name, sha256_of
from markertrace.bundles.verify import verify
from markertrace.files import write_new


def seal(folder: Path, roles: Mapping[str, str], labels: Sequence[str], analyses: Sequence[Analysis]) -> None:
    """`roles` has every file in the folder. SHA256SUMS comes last, so a folder that has it is whole."""
    entries = [describe(folder, name, role) for name, role in sorted(roles.items())]
    write_new(folder / MANIFEST, encode(Manifest(entries, list(labels), list(analyses))))
    write_new(folder / SUMS, _sums(folder, [*sorted(roles), MANIFEST]))


def add(folder: Path, wanted_name: str, role: str, content: bytes) -> str:
    """Returns the name that the file got: a second review.md becomes review.2.md."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        return _add(folder, wanted_name, role, content)
    finally:
        os.close(descriptor)


def plain_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", name)[-100:].lstrip(".-") or "file"


def _add(folder: Path, wanted_name: str, role: str, content: bytes) -> str:
    count = len(verify(folder).manifests)
    name, index = _unused(folder, PurePosixPath(wanted_name)), manifest_name(count + 1)
    sealed_size = (folder / SUMS).stat().st_size
    (folder / name).parent.mkdir(exist_ok=True)
    write_new(folder / name, content)
    try:
        previous = sha256_of(folder / manifest_name(count))
        write_new(folder / index, encode(Manifest([describe(folder, name, role)], previous_sha256=previous)))
        with (folder / SUMS).open("ab") as sums:
            sums.write(_sums(folder, [name, index]))
    except BaseException:
        os.truncate(folder / SUMS, sealed_size)
        (folder / index).unlink(missing_ok=True)
        (folder / name).unlink()
        raise
    return name


def _unused(folder: Path, name: PurePosixPath) -> str:
    later = (name.with_name(f"{name.stem}.{number}{name.suffix}") for number in itertools.count(2))
    return next(str(each) for each in itertools.chain([name], later) if not os.path.lexists(folder / each))


def _sums(folder: Path, names: Iterable[str]) -> bytes:
    return "".join(f"{sha256_of(folder / name)}  {name}\n" for name in names).encode()
