"""Works out, in memory, what a set of patches makes of a build. Overlays and image layers both start here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from markertrace.errors import Refused
from markertrace.runtime_patches.builds import ledger as notes
from markertrace.runtime_patches.builds.comparison import compare
from markertrace.runtime_patches.builds.files import Reader, hash_of, sha256
from markertrace.runtime_patches.builds.fingerprints import Sources
from markertrace.runtime_patches.builds.ledger import AppliedPatch, Change, Ledger
from markertrace.runtime_patches.builds.needs import RUNNERS, runners_with_a_budget
from markertrace.runtime_patches.builds.releases import WATCHED_FILES
from markertrace.runtime_patches.patches import identify
from markertrace.runtime_patches.patches.catalog import Patch, earlier_versions
from markertrace.runtime_patches.patches.manifests import Pin, SourcePatch
from markertrace.runtime_patches.patches.payload import DIST_INFO, INSTALLER, Payload

PatchStatus = Literal["applied", "already applied", "not needed"]


@dataclass(frozen=True)
class PatchOutcome:
    name: str
    digest: str
    status: PatchStatus


@dataclass
class Composition:
    """A build with some files written over it, in memory."""

    stock: Reader
    written: dict[str, bytes] = field(default_factory=dict)
    outcomes: list[PatchOutcome] = field(default_factory=list)

    def read(self, path: str) -> bytes | None:
        return self.written[path] if path in self.written else self.stock(path)


def compose(read: Reader, patches: Sequence[Patch], *, base: str | None = None, accept: bool = False) -> Composition:
    """Apply the patches in turn. `base` is the image's digest, when the result is to be a layer on it."""
    ledger = notes.read_ledger(read)
    notes.verify(ledger, read)
    result = Composition(read)
    newly_applied = []
    for wanted in patches:
        patch = _version_to_use(wanted, patches, ledger, result.read)
        status: PatchStatus
        if _is_recorded(patch, ledger):
            status = "already applied"
        elif changes := _add(patch, result):
            status = "applied"
            newly_applied.append(AppliedPatch(patch.name, patch.digest, changes))
        else:
            status = "not needed"
        result.outcomes.append(PatchOutcome(patch.name, patch.digest, status))
    if base or newly_applied:
        stock = _stock_hashes(result) if base else {}
        result.written[notes.LEDGER] = Ledger((*ledger.patches, *newly_applied), base, stock).encode()
    if accept and (accepted := acceptance(result.read)):
        result.written[notes.ACCEPTED] = accepted
    if any(isinstance(patch, Payload) for patch in patches):
        identify.identify_sources(Sources(result.read))  # refuses to add the tracer to a build that it cannot trace
    return result


def acceptance(read: Reader) -> bytes | None:
    """The note that pins this build's hooked functions, on each runner where they are not listed releases'."""
    sources, main_runner = Sources(read), identify.main_runner(read)
    fingerprints: dict[str, str] = {}
    for runner in runners_with_a_budget(read):
        comparison = compare(sources, RUNNERS[runner].tracing)
        if runner == main_runner and not comparison.acceptable:
            raise identify.refusal(comparison)
        if comparison.differences and comparison.acceptable:
            fingerprints.update(comparison.fingerprints)
    return notes.encode_accepted(fingerprints) if fingerprints else None


def fitting_pin(patch: SourcePatch, read: Reader) -> Pin | None:
    found = {path: hash_of(read, path) for path in patch.paths}
    return next((pin for pin in patch.pins if not _misfits(pin, found)), None)


def _version_to_use(wanted: Patch, patches: Sequence[Patch], ledger: Ledger, read: Reader) -> Patch:
    """Today's version of a fix, unless an earlier one is applied already, or is the only one that can be."""
    if not isinstance(wanted, SourcePatch) or not (earlier := earlier_versions(wanted.name)):
        return wanted
    recorded = {entry.digest for entry in ledger.patches}
    others = [patch for patch in patches if isinstance(patch, SourcePatch) and patch is not wanted]
    versions = (wanted, *earlier)
    usable = [version for version in versions if version.digest in recorded] or [
        version for version in versions if fitting_pin(version, read) and not _is_in_the_way(version, others, read)
    ]
    return usable[0] if usable else wanted


def _is_in_the_way(patch: SourcePatch, others: Sequence[SourcePatch], read: Reader) -> bool:
    """Whether another patch is pinned to one of this one's files as that file is now."""
    needed_as_they_are = {
        (path, change.before) for other in others for pin in other.pins for path, change in pin.files.items()
    }
    return any((path, hash_of(read, path)) in needed_as_they_are for path in patch.paths)


def _is_recorded(patch: Patch, ledger: Ledger) -> bool:
    entry = next((entry for entry in ledger.patches if entry.name == patch.name), None)
    if entry and entry.digest != patch.digest:
        raise Refused(
            f"Another version of {patch.name} is applied here: {entry.digest}, not {patch.digest}. {notes.START_OVER}"
        )
    return entry is not None


def _stock_hashes(result: Composition) -> dict[str, str]:
    hashes = {path: hash_of(result.stock, path) for path in WATCHED_FILES if path not in result.written}
    return {path: digest for path, digest in hashes.items() if digest}


def _add(patch: Patch, result: Composition) -> Mapping[str, Change]:
    """Write the patch into `result`, and return what changed. That is nothing if the build does not need it."""
    return _add_payload(patch, result) if isinstance(patch, Payload) else _add_source(patch, result)


def _add_payload(payload: Payload, result: Composition) -> Mapping[str, Change]:
    if result.read(f"{DIST_INFO}/INSTALLER") not in (None, INSTALLER):
        return {}  # A package manager has put this version of markertrace here.
    for path, content in payload.files.items():
        if (found := hash_of(result.read, path)) not in (None, sha256(content)):
            raise Refused(
                f"Another markertrace is installed beside this vLLM: {path} is {found}, not {sha256(content)}. "
                "Run `pip uninstall markertrace` there first."
            )
    result.written.update(payload.files)
    return {path: Change(None, sha256(content)) for path, content in payload.files.items()}


def _add_source(patch: SourcePatch, result: Composition) -> Mapping[str, Change]:
    found = {path: hash_of(result.read, path) for path in patch.paths}
    pin = fitting_pin(patch, result.read)
    if pin is None:
        raise _does_not_fit(patch, found)
    if not pin.needed:
        return {}
    for change in patch.changes():
        after = pin.files[change.path].after
        # A file may be patched already and unrecorded, where an earlier run was killed between two renames.
        stock = result.read(change.path)
        content = stock if stock is not None and found[change.path] == after else change.apply(stock)
        if sha256(content) != after:
            raise Refused(
                f"{patch.name} makes {change.path} {sha256(content)}, but its manifest says {after}. "
                "The manifest was edited: pin the diff again."
            )
        result.written[change.path] = content
    return pin.files


def _misfits(pin: Pin, found: Mapping[str, str | None]) -> list[str]:
    return [path for path, change in pin.files.items() if found[path] not in (change.before, change.after)]


def _does_not_fit(patch: SourcePatch, found: Mapping[str, str | None]) -> Refused:
    misfits_of_nearest_pin = min((_misfits(pin, found) for pin in patch.pins), key=len)
    path = misfits_of_nearest_pin[0]
    lines = [f"{patch.name} does not fit {path}.", f"  found     {found[path] or 'no file'}"]
    for pin in patch.pins:
        note = "" if pin.needed else ", not needed"
        lines.append(f"  expected  {pin.files[path].before or 'no file'}  ({', '.join(pin.releases)}{note})")
    lines.append(
        f"Use one of those, or pin the change to your build: `markertrace patch pin {patch.name} "
        f"--against BUILD --output my-{patch.name}.json` (for your own patch, name its diff)."
    )
    return Refused("\n".join(lines))
