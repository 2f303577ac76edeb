"""The build receipt and the attestation."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from markertrace.errors import MarkertraceError
from markertrace.runtime_patches.builds.files import sha256
from markertrace.runtime_patches.builds.ledger import Change
from markertrace.runtime_patches.image.images import Digest, Image
from markertrace.runtime_patches.patches.compose import Outcome
from markertrace.runtime_patches.patches.manifests import read_small

BUILD_SCHEMA = "markertrace-build/1"
LABEL_PREFIX = "markertrace."
BASE_NAME, BASE_DIGEST, PATCHES, REVISION = (
    f"{LABEL_PREFIX}{name}" for name in ("base.name", "base.digest", "patches", "revision")
)

# Everything in an image's configuration that decides how its containers run.
_SETTINGS = ("Cmd", "Entrypoint", "Env", "ExposedPorts", "Healthcheck", "StopSignal", "User", "Volumes", "WorkingDir")


class Reason(msgspec.Struct):
    code: str
    message: str


class Pinned(msgspec.Struct):
    name: str
    digest: Digest


class BaseLayer(msgspec.Struct):
    diff_id: Digest
    blob: Digest | None


class PlatformBuild(msgspec.Struct):
    platform: str
    base_id: Digest
    base_layers: list[BaseLayer]
    base_settings: dict[str, str]
    vllm_root: str
    patches: list[Outcome]
    unlisted: bool
    labels: dict[str, str]
    layer: Digest
    files: dict[str, str]
    changes: dict[str, Change] = {}
    """vLLM's own files, in the base and in the result."""


class BuildReceipt(msgspec.Struct, tag_field="schema", tag=BUILD_SCHEMA):
    status: Literal["built", "context"]
    image: Pinned | None
    """None for a context: the image has no digest until someone builds it."""
    base: Pinned
    patches: list[Outcome]
    revision: str
    platforms: Annotated[list[PlatformBuild], msgspec.Meta(min_length=1)]


class BuildRefusal(msgspec.Struct, tag_field="schema", tag=BUILD_SCHEMA):
    status: Literal["refused"]
    reasons: list[Reason]


class Attestation(msgspec.Struct, tag_field="schema", tag="markertrace-attestation/1"):
    status: Literal["passed", "failed"]
    image: Pinned
    base: Pinned
    patches: list[Outcome]
    platforms: list[str]
    build_receipt_sha256: str | None
    """None where the layer was composed again from the base."""
    reasons: list[Reason]


def patches_label(outcomes: Sequence[Outcome]) -> str:
    return " ".join(f"{each.name}@{each.digest}" for each in outcomes if each.status == "applied") or "none"


def patches_of(platforms: Sequence[PlatformBuild]) -> list[Outcome]:
    """A patch counts as applied if any platform needed it."""
    by_patch = zip(*(platform.patches for platform in platforms), strict=False)
    return [min(outcomes, key=lambda outcome: outcome.status != "applied") for outcomes in by_patch]


def settings_of(image: Image) -> dict[str, str]:
    """As hashes, because an image's environment may hold secrets and receipts get published."""
    settings = {key: image.settings.get(key) for key in _SETTINGS}
    settings["Labels"] = {key: value for key, value in image.labels.items() if not key.startswith(LABEL_PREFIX)}
    return {key: sha256(json.dumps(value, sort_keys=True).encode()) for key, value in settings.items() if value}


def encode(receipt: msgspec.Struct) -> bytes:
    return json.dumps(msgspec.to_builtins(receipt), indent=2).encode() + b"\n"


def read_build_receipt(path: Path) -> tuple[BuildReceipt, str]:
    """With the SHA-256 of the file."""
    content = read_small(path)
    try:
        return msgspec.convert(json.loads(content), BuildReceipt), sha256(content)
    except (ValueError, RecursionError) as error:
        raise MarkertraceError(
            f"{path} is not the {BUILD_SCHEMA} receipt of a finished build: {error}. "
            "Give the file that `markertrace image build` wrote."
        ) from None
