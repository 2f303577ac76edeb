"""Recognises a vLLM build by the functions that the tracer hooks, never by its version string."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from markertrace.errors import Refused
from markertrace.format.header import V1, V2
from markertrace.runtime_patches.builds.comparison import Comparison, compare
from markertrace.runtime_patches.builds.files import Reader, folder_reader, hash_of
from markertrace.runtime_patches.builds.fingerprints import Sources
from markertrace.runtime_patches.builds.ledger import Ledger, read_accepted, read_ledger, verify
from markertrace.runtime_patches.builds.needs import RUNNERS, runners_with_a_budget
from markertrace.runtime_patches.builds.releases import SUPPORTED_RANGE
from markertrace.runtime_patches.patches.catalog import earlier_versions, fixes
from markertrace.runtime_patches.patches.manifests import SourcePatch
from markertrace.runtime_patches.patches.targets import version_of


@dataclass(frozen=True)
class IdentifiedBuild:
    """A build, as one of its model runners finds it."""

    #: The listed releases whose hooked functions all match, or that a mix draws on. Empty for an accepted build.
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
    base: str | None
    runner: str
    #: Each hooked function is some listed release's, but no one release has them all.
    mixed: bool


def identify(site_packages: Path, runner: str | None = None) -> IdentifiedBuild:
    """`site_packages` holds `vllm/`. Raises Refused for a build that cannot be traced."""
    return identify_sources(Sources(folder_reader(site_packages)), runner)


def identify_sources(sources: Sources, runner: str | None = None) -> IdentifiedBuild:
    """With no runner, the build is judged by its main one."""
    read = sources.read
    runner = runner or main_runner(read)
    _require_a_budget(read, runner)
    comparison = compare(sources, RUNNERS[runner].tracing)
    if comparison.differences and not is_accepted(comparison, read):
        raise refusal(comparison)
    ledger = read_ledger(read)
    verify(ledger, read)
    recorded = tuple(entry.name for entry in ledger.patches)
    # Without its ledger a patched file is still not the stock one.
    unrecorded = tuple(fix.name for fix in fixes() if fix.name not in recorded and is_in_effect(fix, read, ledger))
    touched = [path for path, digest in ledger.expected().items() if digest and path.startswith("vllm/")]
    hashed = [*RUNNERS[runner].hashed_files, *touched]
    return IdentifiedBuild(
        releases=comparison.releases,
        unlisted=not comparison.releases,
        patches=recorded + unrecorded,
        files=tuple(path for path in dict.fromkeys(hashed) if read(path) is not None),
        overlay=bool(unrecorded or (recorded and ledger.base is None)),
        base=ledger.base,
        runner=runner,
        mixed=comparison.is_mix,
    )


def main_runner(read: Reader) -> str:
    """The newest runner that has a thinking budget. Raises Refused if none has."""
    if runners := runners_with_a_budget(read):
        return runners[-1]
    raise Refused(
        f"vLLM {version_of(read)} cannot be traced: it has neither {RUNNERS[V1].budget_file} nor "
        f"{RUNNERS[V2].budget_file}. Releases before 0.21 force a close with a logits processor, or have no "
        f"thinking budget at all. Use vLLM {SUPPORTED_RANGE}."
    )


def _require_a_budget(read: Reader, runner: str) -> None:
    if runner not in runners_with_a_budget(read):
        other = main_runner(read)
        raise Refused(
            f"vLLM {version_of(read)} has no thinking budget on the {runner.upper()} model runner, so there is "
            f"nothing to trace. Set VLLM_USE_V2_MODEL_RUNNER={int(other == V2)} to use {other.upper()}, which has one."
        )


def is_accepted(comparison: Comparison, read: Reader) -> bool:
    """Whether `--accept` has pinned each function that no listed release has, as it is now."""
    if not comparison.acceptable:
        return False
    accepted = read_accepted(read)
    unlisted = (difference.function for difference in comparison.differences)
    return all(accepted.get(name) == comparison.fingerprints[name] for name in unlisted)


def is_unlisted(read: Reader) -> bool:
    """Whether functions were accepted in this build, and a runner has some that no listed release has."""
    sources = Sources(read)
    comparisons = (compare(sources, RUNNERS[runner].tracing) for runner in runners_with_a_budget(read))
    return bool(read_accepted(read)) and any(comparison.differences for comparison in comparisons)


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
        else f"Use vLLM {SUPPORTED_RANGE}, or a build that keeps their fields and their hooked functions' signatures."
    )
    return Refused(f"This vLLM cannot be traced: {'; '.join(map(str, comparison.differences))}. {way_out}")
