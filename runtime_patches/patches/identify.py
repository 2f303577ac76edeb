"""Recognises a vLLM build by the functions that the tracer hooks, never by its version string."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from markertrace.errors import Refused
from markertrace.runtime_patches.builds.files import Reader, folder_reader, hash_of
from markertrace.runtime_patches.builds.fingerprints import hooked_functions
from markertrace.runtime_patches.builds.ledger import Ledger, read_accepted, read_ledger, verify
from markertrace.runtime_patches.builds.releases import HOOKS, SUPPORTED, WATCHED_FILES, Function, Hook, Release, listed
from markertrace.runtime_patches.patches.catalog import fixes
from markertrace.runtime_patches.patches.manifests import SourcePatch


@dataclass(frozen=True)
class Build:
    releases: tuple[str, ...]
    """The listed releases whose hooked functions all match. Empty for an accepted build."""
    unlisted: bool
    """Pinned by `patch check --accept`."""
    patches: tuple[str, ...]
    """The patches applied here, in order, each verified by file hash."""
    files: tuple[str, ...]
    """The vLLM files that workers hash."""
    overlay: bool
    """Something was patched in place, and not by an image layer."""
    base: str | None = None
    """The digest of the image under the layer, where there is a layer."""


@dataclass(frozen=True)
class Difference:
    file: str
    function: str
    problem: str
    acceptable: bool

    def __str__(self) -> str:
        return f"{self.function} in {self.file} {self.problem}"


@dataclass(frozen=True)
class Comparison:
    releases: tuple[str, ...]
    differences: tuple[Difference, ...]
    """Against the nearest release."""
    fingerprints: Mapping[str, str]

    @property
    def acceptable(self) -> bool:
        return all(difference.acceptable for difference in self.differences)


def identify(site_packages: Path) -> Build:
    """`site_packages` holds `vllm/`. Raises Refused for a build that cannot be traced."""
    return identify_files(folder_reader(site_packages))


def identify_files(read: Reader) -> Build:
    comparison = compare(read)
    if comparison.differences and not (comparison.acceptable and read_accepted(read) == comparison.fingerprints):
        raise refusal(comparison)
    ledger = read_ledger(read)
    verify(ledger, read)
    recorded = tuple(entry.name for entry in ledger.patches)
    # Without its ledger a patched file is still not the stock one.
    unrecorded = tuple(fix.name for fix in fixes() if fix.name not in recorded and is_in_effect(fix, read, ledger))
    touched = [path for path, digest in ledger.expected().items() if digest and path.startswith("vllm/")]
    return Build(
        releases=comparison.releases,
        unlisted=not comparison.releases,
        patches=recorded + unrecorded,
        files=tuple(path for path in dict.fromkeys([*WATCHED_FILES, *touched]) if read(path) is not None),
        overlay=bool(unrecorded or (recorded and ledger.base is None)),
        base=ledger.base,
    )


def is_in_effect(fix: SourcePatch, read: Reader, ledger: Ledger) -> bool:
    """Whether the files are what `fix` makes of them, and no recorded patch accounts for that."""
    found = {path: hash_of(read, path) for path in fix.paths if path not in ledger.expected()}
    return any(pin.needed and found == {path: c.after for path, c in pin.files.items()} for pin in fix.pins)


def compare(read: Reader) -> Comparison:
    found = hooked_functions(read)
    against = {
        release.version: tuple(filter(None, (_difference(hook, found.get(hook.name), release) for hook in HOOKS)))
        for release in listed()
    }
    return Comparison(
        releases=tuple(version for version, differences in against.items() if not differences),
        differences=min(reversed(against.values()), key=len),
        fingerprints={h.name: found[h.name].fingerprint for h in HOOKS if h.leading is None and h.name in found},
    )


def refusal(comparison: Comparison) -> Refused:
    way_out = (
        "Every signature is kept. Read the changes, then pin them with `markertrace patch check --accept` "
        "(for an image, `markertrace image build --accept`)."
        if comparison.acceptable
        else f"Use a build of vLLM {', '.join(SUPPORTED)}, or one that keeps their hooked functions' signatures."
    )
    return Refused(f"This vLLM cannot be traced: {'; '.join(map(str, comparison.differences))}. {way_out}")


def _difference(hook: Hook, found: Function | None, release: Release) -> Difference | None:
    if found is None:
        return Difference(hook.file, hook.name, "is missing", acceptable=False)
    takes = f"takes ({', '.join(found.parameters)})"
    if hook.leading is not None:
        if found.parameters[: len(hook.leading)] == hook.leading:
            return None
        return Difference(hook.file, hook.name, f"{takes}, not ({', '.join(hook.leading)}, ...)", acceptable=False)
    pinned = release.functions[hook.name]
    if found.fingerprint == pinned.fingerprint:
        return None
    if any(found.parameters == other.functions[hook.name].parameters for other in listed()):
        return Difference(hook.file, hook.name, f"differs from {release.version}'s", acceptable=True)
    return Difference(hook.file, hook.name, f"{takes}, not ({', '.join(pinned.parameters)})", acceptable=False)
