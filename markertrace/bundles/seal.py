"""Seals a folder, and adds to a sealed one. No file is ever replaced; SHA256SUMS only grows."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from markertrace.bundles.layout import MANIFEST, PARTIAL, SUMS, manifest_name
from markertrace.bundles.manifest import Analysis, Manifest, describe, encode, sha256_of
from markertrace.bundles.verify import verify
from markertrace.files import locked, sync, write_synced

MAX_PLAIN_NAME = 100


def seal(folder: Path, roles: Mapping[str, str], labels: Sequence[str], analyses: Sequence[Analysis]) -> None:
    """`roles` has every file in the folder. SHA256SUMS comes last, so a folder that has it is whole."""
    files = [describe(folder, name, role) for name, role in sorted(roles.items())]
    _write(folder, MANIFEST, encode(Manifest(files, list(labels), list(analyses))))
    _write(folder, SUMS, _sums(folder, [*sorted(roles), MANIFEST]))


def add(folder: Path, wanted_name: str, role: str, content: bytes) -> str:
    """Add a file to a sealed bundle, and return the name that it got: a second review.md becomes review.2.md."""
    with locked(folder, wait=True):
        manifest_count = len(verify(folder).manifests)
        name = _unused_name(folder, PurePosixPath(wanted_name))
        (folder / name).parent.mkdir(exist_ok=True)
        _write(folder, name, content)
        try:
            _extend_seal(folder, name, role, manifest_count)
        except BaseException:
            (folder / name).unlink()
            raise
    return name


def plain_name(name: str) -> str:
    """Any text as a name that a bundle may hold. A long one keeps its end, where the suffix is."""
    plain = re.sub(r"[^A-Za-z0-9._-]+", "-", name)
    return plain[-MAX_PLAIN_NAME:].lstrip(".-") or "file"


def _extend_seal(folder: Path, name: str, role: str, manifest_count: int) -> None:
    """List one more file in a new manifest, and both in SHA256SUMS. If that fails, the seal is left as it was."""
    previous_sha256 = sha256_of(folder / manifest_name(manifest_count))
    manifest = Manifest([describe(folder, name, role)], previous_sha256=previous_sha256)
    new_manifest = manifest_name(manifest_count + 1)
    sealed_size = (folder / SUMS).stat().st_size
    try:
        _write(folder, new_manifest, encode(manifest))
        with (folder / SUMS).open("ab") as sums:
            sums.write(_sums(folder, [name, new_manifest]))
        sync(folder / SUMS)
    except BaseException:
        (folder / new_manifest).unlink(missing_ok=True)
        os.truncate(folder / SUMS, sealed_size)
        raise


def _write(folder: Path, name: str, content: bytes) -> None:
    write_synced(folder / name, content, folder / PARTIAL)


def _unused_name(folder: Path, wanted: PurePosixPath) -> str:
    name, number = wanted, 1
    while os.path.lexists(folder / name):
        number += 1
        name = wanted.with_name(f"{wanted.stem}.{number}{wanted.suffix}")
    return str(name)


def _sums(folder: Path, names: Iterable[str]) -> bytes:
    return "".join(f"{sha256_of(folder / name)}  {name}\n" for name in names).encode()
