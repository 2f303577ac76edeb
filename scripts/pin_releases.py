"""Rewrites the release pins from the released wheels. From the root: python -m scripts.pin_releases"""

from __future__ import annotations

import re
from dataclasses import asdict

from markertrace.runtime_patches import releases
from markertrace.runtime_patches.patches.fingerprints import hooked_functions
from markertrace.runtime_patches.patches.ledger import encode
from markertrace.runtime_patches.patches.trees import folder_reader, hash_of
from tests.wheels import unpacked


def measure(version: str) -> dict[str, object]:
    read = folder_reader(unpacked(version))
    functions = hooked_functions(read)
    metadata = (read(f"vllm-{version}.dist-info/METADATA") or b"").decode()
    return {
        "torch": re.findall(r"^Requires-Dist: torch==([\d.]+)", metadata, re.MULTILINE)[0],
        "functions": {hook.name: asdict(functions[hook.name]) for hook in releases.HOOKS if hook.leading is None},
        "files": {path: hash_of(read, path) for path in releases.WATCHED_FILES},
    }


def release_pins() -> bytes:
    return encode({"schema": releases.SCHEMA, "releases": {v: measure(v) for v in releases.SUPPORTED}})


if __name__ == "__main__":
    releases.PINS.write_bytes(release_pins())
