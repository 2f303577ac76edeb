"""Opens an image in a registry, an archive or the local engine."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from markertrace.errors import MarkertraceError, Refused
from markertrace.runtime_patches.image.archives import open_archive
from markertrace.runtime_patches.image.images import Digest, Image, ImageSource, decode
from markertrace.runtime_patches.image.programs import Program, ProgramFailed
from markertrace.runtime_patches.image.progress import showing_progress
from markertrace.runtime_patches.image.references import LocalId, Reference, Remote
from markertrace.runtime_patches.image.registry import Registry

_DOCKER = Program("docker", "A local image id needs an engine; without one, give a `docker save` archive.")


class _Layers(msgspec.Struct, rename="pascal"):
    layers: list[str]


class _Labels(msgspec.Struct, rename="pascal"):
    labels: dict[str, str] | None = None


class _Inspected(msgspec.Struct, rename={"id": "Id", "root": "RootFS", "config": "Config"}):
    id: Digest
    root: _Layers
    config: _Labels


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


def load(archive: Path, image: Image, tag: Remote) -> str:
    """Loads an archive into the engine, and gives the engine's id for it."""
    try:
        present = _inspect(str(tag))
    except ProgramFailed:
        with showing_progress(lambda: f"Loading {tag} into the engine"):
            _DOCKER.run("load", f"--input={archive}")
        return _inspect(str(tag)).id
    # The containerd store's id is a manifest's digest, so the image is known by what it is made of.
    if present.root.layers != image.config.rootfs.diff_ids or (present.config.labels or {}) != image.labels:
        raise MarkertraceError(f"{tag} already names {present.id}, and a tag is never moved. Choose a new --to.")
    return present.id


def _inspect(name: str) -> _Inspected:
    return decode(_DOCKER.run("image", "inspect", "--format={{json .}}", name), _Inspected, f"The engine's {name}")


@contextlib.contextmanager
def _exported(reference: LocalId) -> Iterator[ImageSource]:
    engine_id = _inspect(str(reference)).id
    # Docker tries a short id as a name first, and a name can move.
    if not engine_id.startswith(f"sha256:{reference.hex}"):
        raise Refused(f"The engine takes {reference} for a name, of {engine_id}. Give the whole id.")
    with tempfile.TemporaryDirectory(prefix="markertrace-") as scratch:
        with showing_progress(lambda: f"Saving {engine_id} from the engine"):
            _DOCKER.run("save", f"--output={scratch}/image.tar", engine_id)
        with open_archive(Path(scratch, "image.tar")) as source:
            yield dataclasses.replace(source, name=engine_id, other_ids=(engine_id,))
