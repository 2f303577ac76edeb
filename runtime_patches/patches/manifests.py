"""A patch: a diff, and the SHA-256 of each file that it touches, before and after, in each build that it fits."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from markertrace.errors import MarkertraceError
from markertrace.runtime_patches.builds.files import sha256
from markertrace.runtime_patches.builds.ledger import Change, encode
from markertrace.runtime_patches.patches import diffs

SCHEMA = "markertrace-patch/1"
NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,39}")
MAX_BYTES = 8 << 20


@dataclass(frozen=True)
class Pin:
    """Builds whose files are the same. Where each file's two hashes are equal, they do not need the patch."""

    releases: tuple[str, ...]
    files: Mapping[str, Change]

    @property
    def needed(self) -> bool:
        return any(change.before != change.after for change in self.files.values())


@dataclass(frozen=True)
class SourcePatch:
    name: str
    summary: str
    order: int
    pins: tuple[Pin, ...]
    diff: tuple[str, ...]

    @property
    def digest(self) -> str:
        return f"sha256:{sha256(json.dumps(asdict(self), sort_keys=True).encode())}"

    @property
    def releases(self) -> tuple[str, ...]:
        return tuple(release for pin in self.pins if pin.needed for release in pin.releases)

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(self.pins[0].files)

    def changes(self) -> tuple[diffs.FileDiff, ...]:
        return diffs.parse("\n".join(self.diff) + "\n")

    def encode(self) -> bytes:
        return encode({"schema": SCHEMA, **asdict(self)})


def read_small(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise MarkertraceError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB. Check that it is the right file.")
    return content


def load(path: Path) -> SourcePatch:
    try:
        document = json.loads(read_small(path))
        pins = tuple(
            Pin(tuple(map(str, pin["releases"])), {file: Change(**change) for file, change in pin["files"].items()})
            for pin in document["pins"]
        )
        patch = SourcePatch(document["name"], document["summary"], document["order"], pins, tuple(document["diff"]))
        if document["schema"] == SCHEMA and _is_whole(patch):
            return patch
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
        pass
    raise MarkertraceError(
        f"{path} is not a {SCHEMA} manifest. Make one from a diff with `markertrace patch pin DIFF --against BUILD`."
    )


def _is_whole(patch: SourcePatch) -> bool:
    touched = {change.path for change in patch.changes()}
    return (
        NAME.fullmatch(patch.name) is not None
        and isinstance(patch.summary, str)
        and type(patch.order) is int
        and bool(patch.pins)
        and all(set(pin.files) == touched for pin in patch.pins)
    )
