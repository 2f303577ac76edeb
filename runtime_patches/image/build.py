"""Puts the layer on the base: in a registry, in an archive, in the local engine, or as a context to build later."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

from markertrace.errors import MarkertraceError
from markertrace.files import new_folder, write_new
from markertrace.runtime_patches.image import opening
from markertrace.runtime_patches.image.archives import write_archive
from markertrace.runtime_patches.image.build_record import BuildReceipt, Pinned
from markertrace.runtime_patches.image.images import ImageSource, with_layer
from markertrace.runtime_patches.image.recipe import PreparedLayer, Recipe, prepare, receipt_of, source_revision
from markertrace.runtime_patches.image.references import LocalId, Reference, Remote
from markertrace.runtime_patches.image.registry import Registry


def build(base: Reference, recipe: Recipe, to: Remote | Path, registry: Registry) -> BuildReceipt:
    with opening.open_image(base, registry) as source, tempfile.TemporaryDirectory(prefix="markertrace-") as scratch:
        if isinstance(to, Path):
            _require_one_platform(source, recipe, "An archive")
        prepared = prepare(source, recipe, source_revision())
        if isinstance(base, Remote) and isinstance(to, Remote):
            images = [_append(base, each, to, Path(scratch), registry) for each in prepared]
            registry.tag(images, to, as_index=len(images) > 1)
            return receipt_of(source, prepared, _pushed(to, registry))
        return receipt_of(source, prepared, _through_archive(base, prepared[0], to, Path(scratch), registry))


def write_context(base: Reference, recipe: Recipe, folder: Path, registry: Registry) -> BuildReceipt:
    with opening.open_image(base, registry) as source:
        prepared = prepare(source, recipe, source_revision())
        distinct_layers = {(each.tar, *each.record.labels.values()) for each in prepared}
        if len(distinct_layers) > 1:
            _require_one_platform(source, recipe, "These platforms need different layers, and a context")
        with new_folder(folder) as draft:
            write_new(draft / "layer.tar", prepared[0].tar)
            write_new(draft / "Containerfile", _containerfile(source, prepared).encode())
        return receipt_of(source, prepared, None)


def _append(base: Remote, prepared: PreparedLayer, to: Remote, scratch: Path, registry: Registry) -> Remote:
    layer = scratch / "layer.tar"
    layer.write_bytes(prepared.tar)
    return registry.append(base.at(str(prepared.base.manifest)), layer, prepared.record.labels, to.repository)


def _through_archive(
    base: Reference, prepared: PreparedLayer, to: Remote | Path, scratch: Path, registry: Registry
) -> Pinned:
    image = with_layer(prepared.base, prepared.tar, prepared.record.labels)
    if isinstance(to, Path):
        write_archive(to, image)
        return Pinned(str(to), image.id)
    archive = scratch / "image.tar"
    write_archive(archive, image, str(to))
    if isinstance(base, LocalId):
        return Pinned(opening.load(archive, image, to), image.id)
    registry.push(archive, image.id, to)
    return _pushed(to, registry)


def _pushed(tag: Remote, registry: Registry) -> Pinned:
    result = registry.open(tag)
    return Pinned(result.name, result.digest)


def _require_one_platform(source: ImageSource, recipe: Recipe, holder: str) -> None:
    """`holder` begins the message, as in `An archive`."""
    platforms = [image.platform for image in source.choose(recipe.platforms)]
    if len(platforms) > 1:
        raise MarkertraceError(f"{holder} holds one platform. Choose --platform from {', '.join(platforms)}.")


def _containerfile(source: ImageSource, prepared: Sequence[PreparedLayer]) -> str:
    first = prepared[0]
    if first.base.manifest is None:
        # BuildKit takes no image id in FROM.
        alias = f"localhost/markertrace-base:{source.digest.removeprefix('sha256:')}"
        engine_id = source.name if source.name.startswith("sha256:") else source.digest
        lines = [f"# With the base loaded, first run: docker tag {engine_id} {alias}", f"FROM {alias}"]
    elif len(prepared) == 1 and len(source.images) > 1:
        lines = [f"FROM --platform={first.base.platform} {source.name}"]
    else:
        lines = [f"FROM {source.name}"]
    lines += ["ADD layer.tar /", *(f'LABEL {key}="{value}"' for key, value in first.record.labels.items())]
    return "\n".join(lines) + "\n"
