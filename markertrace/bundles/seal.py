"""Seals a folder, and adds to a sealed one. No file is ever replaced; SHA256SUMS only grows."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from markertrace.bundles.layout import MANIFEST, PARTIAL, SUMS, manifest_name
from markertrace.bundles.manifest import Analysis, Manifest, SealedFile, describe, encode
from markertrace.bundles.verify import verify
from markertrace.exits import unwinding_on_sigterm
from markertrace.files import locked, sha256_of, sync, write_synced

MAX_PLAIN_NAME = 100


def seal(folder: Path, roles: Mapping[str, str], labels: Sequence[str], analyses: Sequence[Analysis]) -> None:
    """`roles` has every file in the folder. SHA256SUMS comes last, so a folder that has it is whole."""
    files = [describe(folder, name, role) for name, role in sorted(roles.items())]
    _write(folder, MANIFEST, encode(Manifest(files, list(labels), list(analyses))))
    _write(folder, SUMS, _sums(folder, [*sorted(roles), MANIFEST]))


def add(folder: Path, wanted_name: str, role: str, content: bytes) -> str:
    """Add a file to a sealed bundle, and return the name that it got: a second review.md becomes review.2.md."""
    with locked(folder, wait=True), unwinding_on_sigterm():
        bundle = verify(folder)
        _remove(folder, bundle.unfinished)
        name = _unused_name(folder, PurePosixPath(wanted_name))
        added = SealedFile(name, role, hashlib.sha256(content).hexdigest(), len(content))
        _extend_seal(folder, added, content, len(bundle.manifests))
    return name


def plain_name(name: str) -> str:
    """Any text as a name that a bundle may hold. A long one keeps its end, where the suffix is."""
    plain = re.sub(r"[^A-Za-z0-9._-]+", "-", name)
    return plain[-MAX_PLAIN_NAME:].lstrip(".-") or "file"


def _extend_seal(folder: Path, added: SealedFile, content: bytes, manifest_count: int) -> None:
    """The new manifest comes first, so that after a kill `verify` can tell the file from a stranger's.

    The addition counts once SHA256SUMS lists both. If anything fails, the seal is left as it was.
    """
    manifest = Manifest([added], previous_sha256=sha256_of(folder / manifest_name(manifest_count)))
    new_manifest = manifest_name(manifest_count + 1)
    sealed_size = (folder / SUMS).stat().st_size
    try:
        _write(folder, new_manifest, encode(manifest))
        (folder / added.path).parent.mkdir(exist_ok=True)
        _write(folder, added.path, content)
        with (folder / SUMS).open("ab") as sums:
            sums.write(_sums(folder, [added.path, new_manifest]))
        sync(folder / SUMS)
    except BaseException:
        os.truncate(folder / SUMS, sealed_size)
        _remove(folder, [added.path, new_manifest])
        raise


def _remove(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)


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
