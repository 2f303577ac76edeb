"""Opens a bundle, if it is exactly what was sealed."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from markertrace.bundles import manifest
from markertrace.bundles.layout import FOLDERS_OF_ADDITIONS, JOURNAL, MANIFEST, PARTIAL, SUMS, manifest_name
from markertrace.bundles.manifest import MEMBER, Analysis, Manifest, SealedFile
from markertrace.errors import MarkertraceError, Refused
from markertrace.files import sha256_of
from markertrace.text import shorten

_SUM_LINE = re.compile(rf"([0-9a-f]{{64}}) [ *]({MEMBER})")
MAX_FAULTS_SHOWN = 20


@dataclass(frozen=True)
class Bundle:
    """A folder that passed `verify`."""

    folder: Path
    manifests: list[Manifest]
    #: What a killed `bundle add` left, which is no part of the bundle. The manifest is last, so remove it last.
    unfinished: Sequence[str] = ()

    @property
    def files(self) -> list[SealedFile]:
        return [file for each in self.manifests for file in each.files]

    @property
    def labels(self) -> list[str]:
        return self.manifests[0].labels

    @property
    def analyses(self) -> list[Analysis]:
        return self.manifests[0].analyses

    def with_role(self, role: str) -> list[str]:
        """The names of the files that have this role, oldest first."""
        return [file.path for file in self.files if file.role == role]

    def read(self, name: str) -> bytes:
        return manifest.read_index(self.folder, name)


def verify(folder: Path) -> Bundle:
    """Raises Refused, naming each file that was changed, is missing or was added."""
    manifest.require_folder(folder)
    present = manifest.names_in(folder)
    if not present & {SUMS, MANIFEST}:
        if JOURNAL in present:
            raise Refused(f"{folder} was never sealed. If its run is over, finish it: markertrace restore {folder}")
        raise MarkertraceError(f"{folder} is not a bundle: it has no {MANIFEST}. Check the path.")
    sums = _read_sums(folder)
    manifest_names = _manifest_names(sums)
    unfinished = _unfinished_addition(folder, sums, present - sums.keys())
    _require_no_fault(folder, list(_differences(folder, sums, present.difference(unfinished))))
    bundle = Bundle(folder, [manifest.read_document(folder, name, Manifest) for name in manifest_names], unfinished)
    _require_no_fault(folder, list(_contradictions(bundle, manifest_names, sums)))
    return bundle


def _manifest_names(sums: dict[str, str]) -> list[str]:
    names = [MANIFEST]
    while (following := manifest_name(len(names) + 1)) in sums:
        names.append(following)
    return names


def _unfinished_addition(folder: Path, sums: dict[str, str], unsealed: set[str]) -> list[str]:
    """The unsealed files that an addition writes before it extends SHA256SUMS."""
    manifest_names = _manifest_names(sums)
    following = manifest_name(len(manifest_names) + 1)
    left = [PARTIAL]
    if following in unsealed:
        begun = manifest.read_document(folder, following, Manifest)
        added = [file.path for file in begun.files if file.path.partition("/")[0] in FOLDERS_OF_ADDITIONS]
        if begun.previous_sha256 == sums.get(manifest_names[-1]) and len(added) == 1:
            left += [*added, following]
    return [name for name in left if name in unsealed]


def _read_sums(folder: Path) -> dict[str, str]:
    sums: dict[str, str] = {}
    lines = manifest.read_index(folder, SUMS).decode(errors="replace").splitlines()
    for number, line in enumerate(lines, start=1):
        match = _SUM_LINE.fullmatch(line)
        if not match or match[2] in sums:
            raise Refused(f"Line {number} of {folder / SUMS} is not the one hash of a file inside. Get a fresh copy.")
        sums[match[2]] = match[1]
    return sums


def _differences(folder: Path, sums: dict[str, str], present: set[str]) -> Iterator[str]:
    """Where the folder differs from SHA256SUMS."""
    for name in sorted({*sums, *present} - {SUMS}):
        if name not in present:
            yield f"missing: {name}"
        elif name not in sums:
            yield f"added: {shorten(name)}"
        elif (folder / name).is_symlink() or not (folder / name).is_file():
            yield f"not a plain file: {name}"
        elif sha256_of(folder / name) != sums[name]:
            yield f"changed: {name}"


def _contradictions(bundle: Bundle, manifest_names: list[str], sums: dict[str, str]) -> Iterator[str]:
    """Where the manifests differ from SHA256SUMS, so that writing it afresh cannot hide a change."""
    listed = {file.path: file.sha256 for file in bundle.files}
    for name in sorted({*listed, *sums} - {*manifest_names}):
        if name not in listed:
            yield f"added: {name}"
        elif name not in sums:
            yield f"missing: {name}"
        elif listed[name] != sums[name]:
            yield f"changed: {name}"
    for earlier_name, later in zip(manifest_names, bundle.manifests[1:], strict=False):
        if later.previous_sha256 != sums.get(earlier_name):
            yield f"changed: {earlier_name}"
    for each in bundle.analyses:
        yield from (f"missing: {name}" for name in each.files if name not in listed)


def _require_no_fault(folder: Path, faults: list[str]) -> None:
    if not faults:
        return
    shown = faults[:MAX_FAULTS_SHOWN]
    if len(faults) > len(shown):
        shown.append(f"and {len(faults) - len(shown)} more")
    listing = "".join(f"\n  {fault}" for fault in shown)
    raise Refused(f"{folder} is not as it was sealed:{listing}\nGet a fresh copy; attach files with `bundle add`.")
