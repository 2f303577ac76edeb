"""Turns a diff into a patch, by trying it on each build that it is meant for."""

from __future__ import annotations

import codecs
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from markertrace.errors import MarkertraceError, Refused
from markertrace.runtime_patches.builds.files import Reader, hash_of, sha256
from markertrace.runtime_patches.builds.fingerprints import parse
from markertrace.runtime_patches.builds.ledger import Change
from markertrace.runtime_patches.patches import diffs
from markertrace.runtime_patches.patches.manifests import NAME, Pin, SourcePatch, read_small
from markertrace.text import shorten

OWN_ORDER = 100


def read_diff(path: Path) -> str:
    content = read_small(path)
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
    """Each build comes with its label. `unaffected` builds are pinned as not needing the patch."""
    if not NAME.fullmatch(name):
        raise MarkertraceError(
            f"{shorten(name)!r} cannot name a patch. Give --name up to 40 lower-case letters, digits, dots and dashes."
        )
    changes = diffs.parse(diff)
    measured = [(label, _applied(changes, read, label)) for label, read in builds]
    measured += [(label, _untouched(changes, read)) for label, read in unaffected]
    pins: dict[str, Pin] = {}
    for label, files in measured:
        key = json.dumps([change.before for change in files.values()])
        pins[key] = Pin((*pins[key].releases, label) if key in pins else (label,), files)
    lines = tuple(diff.removesuffix("\n").split("\n"))
    return SourcePatch(name, _summary(lines, changes), order, tuple(pins.values()), lines)


def _applied(changes: Sequence[diffs.FileDiff], read: Reader, label: str) -> Mapping[str, Change]:
    files = {}
    for change in changes:
        try:
            content = change.apply(read(change.path))
            if change.path.endswith(".py"):
                parse(content, f"The patched {change.path}")
        except Refused as error:
            raise Refused(f"{label}: {error}") from None
        files[change.path] = Change(hash_of(read, change.path), sha256(content))
    return files


def _untouched(changes: Sequence[diffs.FileDiff], read: Reader) -> Mapping[str, Change]:
    return {change.path: Change(*[hash_of(read, change.path)] * 2) for change in changes}


def _summary(lines: Sequence[str], changes: Sequence[diffs.FileDiff]) -> str:
    first = next((line.removeprefix("Subject: ") for line in lines if line.startswith("Subject: ")), lines[0])
    if first.strip() and not first.startswith(("diff ", "--- ", "commit ", "Index: ")):
        return shorten(first)
    return shorten(f"Changes {', '.join(change.path for change in changes)}.")
