"""Turns a diff into a patch, by trying it on each build that it is meant for."""

from __future__ import annotations

import codecs
from collections.abc import Mapping, Sequence
from pathlib import Path

from markertrace.errors import MarkertraceError, Refused
from markertrace.files import read_limited
from markertrace.runtime_patches.builds.files import Reader, hash_of, sha256
from markertrace.runtime_patches.builds.fingerprints import parse
from markertrace.runtime_patches.builds.ledger import Change
from markertrace.runtime_patches.patches import diffs
from markertrace.runtime_patches.patches.manifests import NAME, Pin, SourcePatch
from markertrace.text import shorten

OWN_ORDER = 100


def read_diff(path: Path) -> str:
    content = read_limited(path)
    # Windows PowerShell writes `git diff > FILE` as UTF-16.
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return content.decode(encoding).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise MarkertraceError(f"{path} is not UTF-8 text, at byte {error.start}. Save it as UTF-8.") from None


def pin(
    name: str,
    diff: str,
    order: int,
    builds: Sequence[tuple[str, Reader]],
    unaffected: Sequence[tuple[str, Reader]] = (),
) -> SourcePatch:
    """Each build comes with its version. `unaffected` builds are pinned as not needing the patch."""
    if not NAME.fullmatch(name):
        raise MarkertraceError(
            f"{shorten(name)!r} cannot name a patch. Give --name up to 40 lower-case letters, digits, dots and dashes."
        )
    changes = diffs.parse(diff)
    measured = [(version, _applied(changes, read, version)) for version, read in builds]
    measured += [(version, _untouched(changes, read)) for version, read in unaffected]
    lines = tuple(diff.removesuffix("\n").split("\n"))
    return SourcePatch(name, _summary(lines, changes), order, _group_into_pins(measured), lines)


def _group_into_pins(measured: Sequence[tuple[str, Mapping[str, Change]]]) -> tuple[Pin, ...]:
    """Builds whose files are the same before the patch share a pin."""
    pins: dict[tuple[str | None, ...], Pin] = {}
    for version, files in measured:
        before = tuple(change.before for change in files.values())
        earlier_versions = pins[before].releases if before in pins else ()
        pins[before] = Pin((*earlier_versions, version), files)
    return tuple(pins.values())


def _applied(changes: Sequence[diffs.FileDiff], read: Reader, version: str) -> Mapping[str, Change]:
    files = {}
    for change in changes:
        try:
            content = change.apply(read(change.path))
            if change.path.endswith(".py"):
                parse(content, f"The patched {change.path}")
        except Refused as error:
            raise Refused(f"{version}: {error}") from None
        files[change.path] = Change(hash_of(read, change.path), sha256(content))
    return files


def _untouched(changes: Sequence[diffs.FileDiff], read: Reader) -> Mapping[str, Change]:
    hashes = {change.path: hash_of(read, change.path) for change in changes}
    return {path: Change(before=digest, after=digest) for path, digest in hashes.items()}


def _summary(lines: Sequence[str], changes: Sequence[diffs.FileDiff]) -> str:
    """The commit's subject, or the prose that the diff begins with, or else the files that it changes."""
    first = next((line.removeprefix("Subject: ") for line in lines if line.startswith("Subject: ")), lines[0])
    if first.strip() and not first.startswith(("diff ", "--- ", "commit ", "Index: ")):
        return shorten(first)
    return shorten(f"Changes {', '.join(change.path for change in changes)}.")
