"""The build receipt and the attestation."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from markertrace.errors import MarkertraceError
from markertrace.files import indented_json, read_limited
from markertrace.privacy import Place, Prose
from markertrace.runtime_patches.builds.files import sha256
from markertrace.runtime_patches.builds.ledger import Change
from markertrace.runtime_patches.image.images import Digest, Image
from markertrace.runtime_patches.patches.compose import PatchOutcome

BUILD_SCHEMA = "markertrace-build/1"
LABEL_PREFIX = "markertrace."
BASE_NAME = f"{LABEL_PREFIX}base.name"
BASE_DIGEST = f"{LABEL_PREFIX}base.digest"
PATCHES = f"{LABEL_PREFIX}patches"
REVISION = f"{LABEL_PREFIX}revision"

# Everything in an image's configuration that decides how its containers run.
_SETTINGS = ("Cmd", "Entrypoint", "Env", "ExposedPorts", "Healthcheck", "StopSignal", "User", "Volumes", "WorkingDir")


class ImageFault(msgspec.Struct):
    code: str
    message: Prose


class Pinned(msgspec.Struct):
    name: Place
    digest: Digest


class BaseLayer(msgspec.Struct):
    diff_id: Digest
    blob: Digest | None


class PlatformBuild(msgspec.Struct):
    """The base and the added layer of one platform: all that attesting compares an image with."""

    platform: str
    base_id: Digest
    base_layers: list[BaseLayer]
    base_settings: dict[str, str]
    vllm_root: str
    patches: list[PatchOutcome]
    unlisted: bool
    labels: dict[str, Place]
    layer: Digest
    files: dict[str, str]
    #: vLLM's own files, in the base and in the result.
    changes: dict[str, Change] = {}


class BuildReceipt(msgspec.Struct, tag_field="schema", tag=BUILD_SCHEMA):
    status: Literal["built", "context"]
    #: None for a context: the image has no digest until someone builds it.
    image: Pinned | None
    base: Pinned
    patches: list[PatchOutcome]
    revision: str
    platforms: Annotated[list[PlatformBuild], msgspec.Meta(min_length=1)]


class BuildRefusal(msgspec.Struct, tag_field="schema", tag=BUILD_SCHEMA):
    status: Literal["refused"]
    reasons: list[ImageFault]


class Attestation(msgspec.Struct, tag_field="schema", tag="markertrace-attestation/1"):
    status: Literal["passed", "failed"]
    image: Pinned
    base: Pinned
    patches: list[PatchOutcome]
    platforms: list[str]
    #: None where the layer was composed again from the base.
    build_receipt_sha256: str | None
    reasons: list[ImageFault]
    #: What an engine may call the same image, in place of `image.digest`.
    other_ids: list[Digest] = []

    @property
    def digests(self) -> list[str]:
        return [self.image.digest, *self.other_ids]


def patches_label(outcomes: Sequence[PatchOutcome]) -> str:
    return " ".join(f"{each.name}@{each.digest}" for each in outcomes if each.status == "applied") or "none"


def patches_of(platforms: Sequence[PlatformBuild]) -> list[PatchOutcome]:
    """Each patch's outcome over all platforms. It counts as applied if any platform needed it."""
    by_patch = zip(*(platform.patches for platform in platforms), strict=False)
    return [min(outcomes, key=lambda outcome: outcome.status != "applied") for outcomes in by_patch]


def settings_of(image: Image) -> dict[str, str]:
    """A hash of each setting. An image's environment may hold secrets, and build receipts get published."""
    settings = {key: image.settings.get(key) for key in _SETTINGS}
    settings["Labels"] = {key: value for key, value in image.labels.items() if not key.startswith(LABEL_PREFIX)}
    return {key: sha256(json.dumps(value, sort_keys=True).encode()) for key, value in settings.items() if value}


def encode(receipt: msgspec.Struct) -> bytes:
    return indented_json(msgspec.to_builtins(receipt))


def read_build_receipt(path: Path) -> tuple[BuildReceipt, str]:
    """The build receipt, and the SHA-256 of its file."""
    content = read_limited(path)
    try:
        return msgspec.convert(json.loads(content), BuildReceipt), sha256(content)
    except (ValueError, RecursionError) as error:
        raise MarkertraceError(
            f"{path} is not the {BUILD_SCHEMA} receipt of a finished build: {error}. "
            "Give the file that `markertrace image build` wrote."
        ) from None
