"""Opens an image in a registry, an archive or the local engine."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path

from markertrace.errors import MarkertraceError, Refused
from markertrace.runtime_patches.image.archives import open_archive
from markertrace.runtime_patches.image.images import ImageSource
from markertrace.runtime_patches.image.programs import Program, ProgramFailed
from markertrace.runtime_patches.image.references import LocalId, Reference, Remote
from markertrace.runtime_patches.image.registry import Registry

_DOCKER = Program("docker", "A local image id needs an engine; without one, give a `docker save` archive.")


@contextlib.contextmanager
def open_image(reference: Reference, registry: Registry) -> Iterator[ImageSource]:
    if isinstance(reference, Remote):
        yield registry.open(reference)
    elif isinstance(reference, Path):
        with open_archive(reference) as source:
            yield source
    else:
        with _exported(reference) as source:
            yield source


def load(archive: Path, image_id: str, tag: Remote) -> str:
    """Loads an archive into the engine, and gives the engine's id for it."""
    try:
        present = _engine_id(str(tag))
    except ProgramFailed:
        _DOCKER.run("load", f"--input={archive}")
        return _engine_id(str(tag))
    if present != image_id:
        raise MarkertraceError(f"{tag} already names the image {present}, and a tag is never moved. Choose a new --to.")
    return present


def _engine_id(name: str) -> str:
    return _DOCKER.run("image", "inspect", "--format={{.Id}}", name).decode().strip()


@contextlib.contextmanager
def _exported(reference: LocalId) -> Iterator[ImageSource]:
    engine_id = _engine_id(str(reference))
    # Docker tries a short id as a name first, and a name can move.
    if not engine_id.startswith(f"sha256:{reference.hex}"):
        raise Refused(f"The engine takes {reference} for a name, of {engine_id}. Give the whole id.")
    with tempfile.TemporaryDirectory(prefix="markertrace-") as scratch:
        _DOCKER.run("save", f"--output={scratch}/image.tar", engine_id)
        with open_archive(Path(scratch, "image.tar")) as source:
            yield dataclasses.replace(source, name=engine_id)
