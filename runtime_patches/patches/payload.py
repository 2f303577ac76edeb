"""The `marker-trace` patch: the part of markertrace that runs beside vLLM. It edits no vLLM file."""

from __future__ import annotations

import base64
import functools
import hashlib
import json
from collections.abc import Iterator, Mapping

import markertrace
from markertrace import source
from markertrace.runtime_patches.builds.files import sha256
from markertrace.runtime_patches.builds.releases import SUPPORTED

DIST_INFO = f"markertrace-{markertrace.__version__}.dist-info"
INSTALLER = b"markertrace\n"


class Payload:
    name = "marker-trace"
    summary = "Adds the tracer, the selftests and the analyzer. Does nothing until MARKERTRACE=1."
    order = 10
    releases = SUPPORTED
    paths: tuple[str, ...] = ()

    @functools.cached_property
    def files(self) -> Mapping[str, bytes]:
        files = {f"markertrace/{name}": path.read_bytes() for name, path in source.image_files().items()}
        files.update(_metadata())
        files[f"{DIST_INFO}/RECORD"] = _record(files)
        return dict(sorted(files.items()))

    @property
    def digest(self) -> str:
        hashes = {path: sha256(content) for path, content in self.files.items()}
        return f"sha256:{sha256(json.dumps(hashes).encode())}"


def _metadata() -> Iterator[tuple[str, bytes]]:
    metadata = f"Metadata-Version: 2.1\nName: markertrace\nVersion: {markertrace.__version__}\n"
    entry_points = "[vllm.general_plugins]\nmarkertrace = markertrace.runtime_patches.plugin:register\n"
    yield f"{DIST_INFO}/METADATA", metadata.encode()
    yield f"{DIST_INFO}/entry_points.txt", entry_points.encode()
    yield f"{DIST_INFO}/INSTALLER", INSTALLER


def _record(files: Mapping[str, bytes]) -> bytes:
    """The RECORD file, which lets `pip uninstall markertrace` take the payload out again."""
    rows = []
    for path, content in sorted(files.items()):
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
        rows.append(f"{path},sha256={digest},{len(content)}\n")
    return "".join([*rows, f"{DIST_INFO}/RECORD,,\n"]).encode()
