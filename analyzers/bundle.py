"""The analysis that a bundle's manifest names, so that `analyze DIR` needs nothing installed."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from markertrace.errors import MarkertraceError, Refused
from markertrace.files import read_limited, sha256_of
from markertrace.format.header import MAX_RANKS
from markertrace.strict_json import require

_MANIFEST = "manifest.json"
_MAX_MANIFEST_BYTES = 512 << 20
_FILE_LISTS = ("logs", "startup_logs", "responses", "requests")


def sealed_arguments(folder: Path) -> dict[str, Any]:
    """The arguments for `analyze` that the run used. Each file must be as it was sealed."""
    if not (folder / _MANIFEST).is_file():
        raise MarkertraceError(
            f"{folder} is not a bundle's folder. Give logs with --logs, and replies with --response."
        )
    try:
        manifest = json.loads(read_limited(folder / _MANIFEST, _MAX_MANIFEST_BYTES))
        if not manifest["analyses"]:
            raise Refused(f"{folder} has nothing to analyze: its run got no traced reply. Its README says why.")
        analysis = manifest["analyses"][0]
        hashes = {file["path"]: file["sha256"] for file in manifest["files"]}
        files = {key: [_sealed_file(folder, name, hashes[name]) for name in analysis[key]] for key in _FILE_LISTS}
        ranks = analysis.get("ranks")
        require(ranks is None or 0 < ranks <= MAX_RANKS, "ranks is out of range")
        return files | {
            "rules": str(analysis["rules"]),
            "planned_rules": str(analysis["planned_rules"]),
            "ranks": range(ranks) if ranks else None,
        }
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Refused(f"{folder / _MANIFEST} is damaged, or is no bundle's manifest. Get a fresh copy.") from None


def _sealed_file(folder: Path, name: str, sha256: str) -> Path:
    path = folder / name
    if path.is_file() and path.resolve().is_relative_to(folder.resolve()) and sha256_of(path) == sha256:
        return path
    raise Refused(f"{name} is missing from {folder}, or is not as it was sealed. Get a fresh copy.")
