"""Recognises a vLLM build by the functions that the tracer hooks, never by its version string."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from markertrace.errors import Refused
from markertrace.runtime_patches.builds.comparison import Comparison, compare
from markertrace.runtime_patches.builds.files import Reader, folder_reader, hash_of
from markertrace.runtime_patches.builds.ledger import Ledger, read_accepted, read_ledger, verify
from markertrace.runtime_patches.builds.releases import SUPPORTED, WATCHED_FILES
from markertrace.runtime_patches.patches.catalog import earlier_versions, fixes
from markertrace.runtime_patches.patches.manifests import SourcePatch


@dataclass(frozen=True)
class IdentifiedBuild:
    #: The listed releases whose hooked functions all match. Empty for an accepted build.
    releases: tuple[str, ...]
    #: Pinned by `patch check --accept`.
    unlisted: bool
    #: The patches applied here, in order, each verified by file hash.
    patches: tuple[str, ...]
    #: The vLLM files that workers hash.
    files: tuple[str, ...]
    #: Something was patched in place, and not by an image layer.
    overlay: bool
    #: The digest of the image under the layer, where there is a layer.
    base: str | None = None


def identify(site_packages: Path) -> IdentifiedBuild:
    """`site_packages` holds `vllm/`. Raises Refused for a build that cannot be traced."""
    return identify_files(folder_reader(site_packages))


def identify_files(read: Reader) -> IdentifiedBuild:
    comparison = compare(read)
    if comparison.differences and not (comparison.acceptable and read_accepted(read) == comparison.fingerprints):
        raise refusal(comparison)
    ledger = read_ledger(read)
    verify(ledger, read)
    recorded = tuple(entry.name for entry in ledger.patches)
    # Without its ledger a patched file is still not the stock one.
    unrecorded = tuple(fix.name for fix in fixes() if fix.name not in recorded and is_in_effect(fix, read, ledger))
    touched = [path for path, digest in ledger.expected().items() if digest and path.startswith("vllm/")]
    return IdentifiedBuild(
        releases=comparison.releases,
        unlisted=not comparison.releases,
        patches=recorded + unrecorded,
        files=tuple(path for path in dict.fromkeys([*WATCHED_FILES, *touched]) if read(path) is not None),
        overlay=bool(unrecorded or (recorded and ledger.base is None)),
        base=ledger.base,
    )


def is_in_effect(fix: SourcePatch, read: Reader, ledger: Ledger) -> bool:
    """Whether the files are what a version of `fix` makes of them, and no recorded patch accounts for that."""
    return any(_made_the_files(version, read, ledger) for version in (fix, *earlier_versions(fix.name)))


def _made_the_files(fix: SourcePatch, read: Reader, ledger: Ledger) -> bool:
    found = {path: hash_of(read, path) for path in fix.paths if path not in ledger.expected()}
    patched = [{path: change.after for path, change in pin.files.items()} for pin in fix.pins if pin.needed]
    return found in patched


def refusal(comparison: Comparison) -> Refused:
    way_out = (
        "Every signature is kept. Read the changes, then pin them with `markertrace patch check --accept` "
        "(for an image, `markertrace image build --accept`)."
        if comparison.acceptable
        else f"Use a build of vLLM {', '.join(SUPPORTED)}, or one that keeps their hooked functions' signatures."
    )
    return Refused(f"This vLLM cannot be traced: {'; '.join(map(str, comparison.differences))}. {way_out}")
