"""Rewrites the release pins and the shipped patches' manifests from the released wheels.

From the root: python -m scripts.pin_releases
"""

from __future__ import annotations

import re
from dataclasses import asdict
from pathlib import Path

from markertrace.files import indented_json
from markertrace.runtime_patches.builds import releases
from markertrace.runtime_patches.builds.files import Reader, folder_reader, hash_of
from markertrace.runtime_patches.builds.fingerprints import hooked_functions
from markertrace.runtime_patches.patches import pinning
from scripts.wheels import unpacked

PATCHES = Path(pinning.__file__).parent
# Name, order, the releases that need the fix, and those that do not.
FIXES = (
    ("split-top-p", 20, ("0.30.0", "0.31.0", "0.32.0"), ("0.33.0", "0.34.0", "0.35.0")),
    ("eos-override", 30, ("0.30.0", "0.31.0", "0.32.0", "0.33.0", "0.34.0", "0.35.0"), ()),
)


def measure(version: str) -> dict[str, object]:
    read = folder_reader(unpacked(version))
    functions = hooked_functions(read, releases.ALL_HOOKS)
    metadata = (read(f"vllm-{version}.dist-info/METADATA") or b"").decode()
    return {
        "torch": re.findall(r"^Requires-Dist: torch==([\d.]+)", metadata, re.MULTILINE)[0],
        "functions": {hook.name: asdict(functions[hook.name]) for hook in releases.ALL_HOOKS if hook.leading is None},
        "files": {path: hash_of(read, path) for path in releases.WATCHED_FILES},
    }


def release_pins() -> bytes:
    measured = {version: measure(version) for version in releases.SUPPORTED}
    return indented_json({"schema": releases.SCHEMA, "releases": measured})


def manifest(name: str, order: int, affected: tuple[str, ...], unaffected: tuple[str, ...]) -> bytes:
    diff = pinning.read_diff(PATCHES / f"{name}.diff")
    return pinning.pin(name, diff, order, _builds(affected), _builds(unaffected)).encode()


def _builds(versions: tuple[str, ...]) -> list[tuple[str, Reader]]:
    return [(version, folder_reader(unpacked(version))) for version in versions]


if __name__ == "__main__":
    releases.PINS.write_bytes(release_pins())
    for name, order, affected, unaffected in FIXES:
        (PATCHES / f"{name}.json").write_bytes(manifest(name, order, affected, unaffected))
