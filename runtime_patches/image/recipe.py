"""Composes the layer for each platform of a base. Building and attesting both start here."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

import markertrace
from markertrace.errors import Refused
from markertrace.runtime_patches.builds.files import hash_of, sha256
from markertrace.runtime_patches.builds.ledger import LEDGER, Change, Ledger
from markertrace.runtime_patches.image import build_record
from markertrace.runtime_patches.image.build_record import BaseLayer, BuildReceipt, Pinned, PlatformBuild
from markertrace.runtime_patches.image.images import Image, ImageSource, digest_of
from markertrace.runtime_patches.image.layer import layer_files, pack
from markertrace.runtime_patches.image.scan import INSTALLED, Installation, find_vllm
from markertrace.runtime_patches.patches import identify
from markertrace.runtime_patches.patches.catalog import Patch, fixes
from markertrace.runtime_patches.patches.compose import compose
from markertrace.runtime_patches.patches.manifests import SourcePatch
from markertrace.runtime_patches.patches.payload import Payload
from markertrace.source import checked_out_revision, uncommitted_files

_SHIPPED_FOLDERS = ("markertrace/", "analyzers/", "runtime_patches/", "selftests/")


@dataclass(frozen=True)
class Recipe:
    """What the user asked to have built."""

    patches: Sequence[Patch]
    platforms: Sequence[str] = ()
    vllm_root: str | None = None
    accept: bool = False


@dataclass(frozen=True)
class PreparedLayer:
    base: Image
    tar: bytes
    record: PlatformBuild


def prepare(source: ImageSource, recipe: Recipe, revision: str) -> list[PreparedLayer]:
    images = source.choose(recipe.platforms)
    for image in images:
        if original := image.labels.get(build_record.BASE_DIGEST):
            raise Refused(
                f"{source.name} is already patched, and patches never stack. Build from its own base, with every "
                f"patch that you want: --base {image.labels.get(build_record.BASE_NAME, original)}"
            )
    return [_prepare(source, image, recipe, revision) for image in images]


def receipt_of(source: ImageSource, prepared: Sequence[PreparedLayer], image: Pinned | None) -> BuildReceipt:
    records = [each.record for each in prepared]
    patches = build_record.patches_of(records)
    base = Pinned(source.name, source.digest)
    revision = records[0].labels[build_record.REVISION]
    return BuildReceipt("built" if image else "context", image, base, patches, revision, records)


def source_revision() -> str:
    """The commit that this markertrace came from; failing that, its version and the payload's digest."""
    if commit := checked_out_revision():
        # An edit to the docs must not change an image's digest.
        is_dirty = any(name.startswith(_SHIPPED_FOLDERS) for name in uncommitted_files())
        return f"{commit}-dirty" if is_dirty else commit
    with contextlib.suppress(importlib.metadata.PackageNotFoundError, KeyError, ValueError):
        origin = json.loads(importlib.metadata.distribution("markertrace").read_text("direct_url.json") or "{}")
        if re.fullmatch(r"[0-9a-f]{40,64}", commit := str(origin["vcs_info"]["commit_id"])):
            return commit
    return f"{markertrace.__version__}+{Payload().digest.removeprefix('sha256:')[:16]}"


def _prepare(source: ImageSource, image: Image, recipe: Recipe, revision: str) -> PreparedLayer:
    changes = [change for patch in recipe.patches if isinstance(patch, SourcePatch) for change in patch.changes()]
    created = {change.path for change in changes if change.creates}
    touched = {change.path for change in changes}
    vllm = find_vllm(image, needed=touched - created, probed=created, root=recipe.vllm_root)
    _require_original(source, vllm, recipe)
    result = compose(vllm.read, recipe.patches, base=source.digest, accept=recipe.accept)
    files = layer_files(result.written, image, vllm)
    tar = pack(files, vllm.folders)
    # Only a registry's name is recorded. An archive's path is not part of what was built.
    labels = {build_record.BASE_NAME: source.name} if image.manifest else {}
    labels |= {
        build_record.BASE_DIGEST: source.digest,
        build_record.PATCHES: build_record.patches_label(result.outcomes),
        build_record.REVISION: revision,
    }
    record = PlatformBuild(
        platform=image.platform,
        base_id=image.id,
        base_layers=[BaseLayer(layer.diff_id, layer.blob) for layer in image.layers],
        base_settings=build_record.settings_of(image),
        vllm_root=f"/{vllm.root}",
        patches=result.outcomes,
        unlisted=identify.is_unlisted(result.read),
        labels=labels,
        layer=digest_of(tar),
        files={path: sha256(content) for path, content in files.items()},
        changes={
            path: Change(hash_of(vllm.read, path), hash_of(result.read, path))
            for path in sorted(touched & set(result.written))
        },
    )
    return PreparedLayer(image, tar, record)


def _require_original(source: ImageSource, vllm: Installation, recipe: Recipe) -> None:
    if vllm.read(LEDGER) is not None or any(identify.is_in_effect(fix, vllm.read, Ledger()) for fix in fixes()):
        raise Refused(
            f"The vLLM in {source.name} was patched by markertrace, and patches never stack. "
            "Build from the image under it, with every patch that you want."
        )
    if vllm.read(INSTALLED) is not None and any(isinstance(patch, Payload) for patch in recipe.patches):
        raise Refused(f"{source.name} has markertrace installed already. Leave out marker-trace, or use another base.")
