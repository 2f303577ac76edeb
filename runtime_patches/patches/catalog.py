"""The shipped patches, and the users' own."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from markertrace.errors import MarkertraceError
from markertrace.runtime_patches.patches import manifests
from markertrace.runtime_patches.patches.manifests import SourcePatch
from markertrace.runtime_patches.patches.payload import Payload
from markertrace.text import shorten

Patch = SourcePatch | Payload

FIXES = ("split-top-p", "eos-override", "budget-row")
#: The manifests of fixes as an earlier markertrace shipped them, newest first. Ledgers and receipts name their digests.
_EARLIER_MANIFESTS = {"split-top-p": ("split-top-p.1.json",), "eos-override": ("eos-override.1.json",)}


def catalog() -> dict[str, Patch]:
    """The shipped patches by name, in the order that they compose. Each has a `name` and a `digest`."""
    patches: list[Patch] = [Payload(), *fixes()]
    return {patch.name: patch for patch in patches}


def fixes() -> tuple[SourcePatch, ...]:
    return tuple(manifests.load(Path(__file__).with_name(f"{name}.json")) for name in FIXES)


def earlier_versions(name: str) -> tuple[SourcePatch, ...]:
    """Each is pinned to fewer releases than today's fix of this name, and may do only a part of what that does."""
    return tuple(manifests.load(Path(__file__).with_name(file)) for file in _EARLIER_MANIFESTS.get(name, ()))


def does_less(name: str, digest: str) -> bool:
    """Whether this is an earlier version of a shipped fix that differs from today's in more than its pins."""
    diffs_today = [fix.diff for fix in fixes()]
    return any(earlier.digest == digest and earlier.diff not in diffs_today for earlier in earlier_versions(name))


def is_version_of(name: str, wanted_digest: str, found_digest: str | None) -> bool:
    """Whether a patch that was found is the one wanted, or a version of it that was once shipped."""
    return found_digest in (wanted_digest, *(earlier.digest for earlier in earlier_versions(name)))


def select(names: Iterable[str]) -> tuple[Patch, ...]:
    """Shipped names and paths of manifests, put in order: by `order`, then by name."""
    shipped = catalog()
    chosen: dict[str, Patch] = {}
    for name in names:
        patch = shipped.get(name) or _load_own(name, shipped)
        namesake = chosen.get(patch.name) or shipped.get(patch.name)
        if namesake and not is_version_of(patch.name, namesake.digest, patch.digest):
            raise MarkertraceError(
                f"{name} has the name of another patch, {patch.name}. Pin it again with another --name."
            )
        chosen[patch.name] = patch
    return tuple(sorted(chosen.values(), key=lambda patch: (patch.order, patch.name)))


def _load_own(name: str, shipped: Iterable[str]) -> SourcePatch:
    if not Path(name).exists():
        raise MarkertraceError(
            f"There is no patch or file named {shorten(name)}. Choose from {', '.join(shipped)}, "
            "or give a manifest that `markertrace patch pin` wrote."
        )
    return manifests.load(Path(name))
