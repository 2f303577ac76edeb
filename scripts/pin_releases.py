"""Rewrites the release pins and the shipped patches' manifests from the released wheels.

From the root: python -m scripts.pin_releases
"""

from __future__ import annotations

import re
from dataclasses import asdict
from pathlib import Path

from markertrace.files import indented_json
from markertrace.runtime_patches.builds import releases
from markertrace.runtime_patches.builds.files import Reader, folder_reader
from markertrace.runtime_patches.builds.fingerprints import Sources
from markertrace.runtime_patches.builds.needs import RUNNERS, live_groups, runners_with_a_budget
from markertrace.runtime_patches.builds.releases import SUPPORTED, Function, Release
from markertrace.runtime_patches.patches import pinning
from scripts.wheels import unpacked

PATCHES = Path(pinning.__file__).parent
_WITH_SPLIT_TOP_P = ("0.30.0", "0.31.0", "0.32.0")
_WITHOUT_V1 = ("0.34.0", "0.35.0")
# Name, order, the releases that need the fix, and those that do not.
FIXES = (
    ("split-top-p", 20, _WITH_SPLIT_TOP_P, tuple(each for each in SUPPORTED if each not in _WITH_SPLIT_TOP_P)),
    ("eos-override", 30, SUPPORTED, ()),
    # 0.32 and 0.33 lack the fault, but a pin cannot tell their file from 0.31's. The patch changes no token there.
    ("budget-row", 40, tuple(each for each in SUPPORTED if each not in _WITHOUT_V1), _WITHOUT_V1),
)


def measure(version: str) -> Release:
    read = folder_reader(unpacked(version))
    sources, runners = Sources(read), runners_with_a_budget(read)
    groups = [group for runner in runners for group in (RUNNERS[runner].tracing, *live_groups(read, runner))]
    functions = {}
    for hook in (hook for group in groups for hook in group.pinned_hooks):
        if (function := sources.function(hook)) is None:
            raise SystemExit(f"vLLM {version} has no {hook.name} in {hook.file}.")
        functions[hook.key] = function
    metadata = (read(f"vllm-{version}.dist-info/METADATA") or b"").decode()
    torch = re.findall(r"^Requires-Dist: torch==([\d.]+)", metadata, re.MULTILINE)[0]
    return Release(version, torch, runners, functions)


def release_pins() -> bytes:
    measured = [measure(version) for version in SUPPORTED]
    keys = sorted({key for release in measured for key in release.functions})
    return indented_json(
        {
            "schema": releases.SCHEMA,
            "releases": {release.version: {"torch": release.torch, "runners": release.runners} for release in measured},
            "functions": {key: _bodies(key, measured) for key in keys},
        }
    )


def _bodies(key: str, measured: list[Release]) -> list[dict[str, object]]:
    """Each body that a function has had, with the releases that have it."""
    versions: dict[Function, list[str]] = {}
    for release in measured:
        if key in release.functions:
            versions.setdefault(release.functions[key], []).append(release.version)
    return [{"releases": having_it, **asdict(function)} for function, having_it in versions.items()]


def manifest(name: str, order: int, affected: tuple[str, ...], unaffected: tuple[str, ...]) -> bytes:
    diff = pinning.read_diff(PATCHES / f"{name}.diff")
    return pinning.pin(name, diff, order, _builds(affected), _builds(unaffected)).encode()


def _builds(versions: tuple[str, ...]) -> list[tuple[str, Reader]]:
    return [(version, folder_reader(unpacked(version))) for version in versions]


if __name__ == "__main__":
    releases.PINS.write_bytes(release_pins())
    for name, order, affected, unaffected in FIXES:
        (PATCHES / f"{name}.json").write_bytes(manifest(name, order, affected, unaffected))
