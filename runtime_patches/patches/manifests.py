"""A patch: a diff, and the SHA-256 of each file that it touches, before and after, in each build that it fits."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from markertrace.errors import MarkertraceError
from markertrace.files import indented_json, read_limited
from markertrace.runtime_patches.builds.files import sha256
from markertrace.runtime_patches.builds.ledger import Change, decode_changes
from markertrace.runtime_patches.patches import diffs

SCHEMA = "markertrace-patch/1"
NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,39}")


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
    """A patch that changes vLLM's own files. Its manifest is these fields as JSON."""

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
        return indented_json({"schema": SCHEMA, **asdict(self)})


def load(path: Path) -> SourcePatch:
    content = read_limited(path)
    try:
        document = json.loads(content)
        pins = tuple(Pin(tuple(map(str, pin["releases"])), decode_changes(pin["files"])) for pin in document["pins"])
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
