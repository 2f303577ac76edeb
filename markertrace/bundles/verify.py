"""Opens a bundle, if it is exactly what was sealed."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from markertrace.bundles import manifest
from markertrace.bundles.manifest import MEMBER, SUMS, Analysis, Entry, Manifest, manifest_name, member, sha256_of
from markertrace.errors import MarkertraceError, Refused
from markertrace.text import shorten

JOURNAL = "journal.jsonl"
_SUM = re.compile(rf"([0-9a-f]{{64}}) [ *]({MEMBER})")
_SHOWN = 20


@dataclass(frozen=True)
class Bundle:
    """A folder that passed `verify`."""

    folder: Path
    manifests: list[Manifest]

    @property
    def files(self) -> list[Entry]:
        return [entry for each in self.manifests for entry in each.files]

    @property
    def labels(self) -> list[str]:
        return self.manifests[0].labels

    @property
    def analyses(self) -> list[Analysis]:
        return self.manifests[0].analyses

    def with_role(self, role: str) -> list[str]:
        """Oldest first."""
        return [entry.path for entry in self.files if entry.role == role]

    def read(self, name: str) -> bytes:
        return member(self.folder, name).read_bytes()


def verify(folder: Path) -> Bundle:
    """Raises Refused, naming each file that was changed, is missing or was added."""
    manifest.require_folder(folder)
    present = manifest.names_in(folder)
    if not present & {SUMS, manifest.MANIFEST}:
        if JOURNAL in present:
            raise Refused(f"{folder} was never sealed. If its run is over, finish it: markertrace restore {folder}")
        raise MarkertraceError(f"{folder} is not a bundle: it has no {manifest.MANIFEST}. Check the path.")
    sums = _read_sums(folder)
    _refuse(folder, list(_differences(folder, sums, present)))
    names = [manifest_name(1)]
    while manifest_name(len(names) + 1) in sums:
        names.append(manifest_name(len(names) + 1))
    bundle = Bundle(folder, [manifest.read_document(folder, name, Manifest) for name in names])
    _refuse(folder, list(_contradictions(bundle, names, sums)))
    return bundle


def _read_sums(folder: Path) -> dict[str, str]:
    sums: dict[str, str] = {}
    for number, line in enumerate(manifest.read_index(folder, SUMS).decode(errors="replace").splitlines(), start=1):
        match = _SUM.fullmatch(line)
        if not match or match[2] in sums:
            raise Refused(f"Line {number} of {folder / SUMS} is not the one hash of a file inside. Get a fresh copy.")
        sums[match[2]] = match[1]
    return sums


def _differences(folder: Path, sums: dict[str, str], present: set[str]) -> Iterator[str]:
    for name in sorted({*sums, *present} - {SUMS}):
        if name not in present:
            yield f"missing: {name}"
        elif name not in sums:
            yield f"added: {shorten(name)}"
        elif (folder / name).is_symlink() or not (folder / name).is_file():
            yield f"not a plain file: {name}"
        elif sha256_of(folder / name) != sums[name]:
            yield f"changed: {name}"


def _contradictions(bundle: Bundle, names: list[str], sums: dict[str, str]) -> Iterator[str]:
    """Writing SHA256SUMS afresh must not hide a change from the manifests."""
    listed = {entry.path: entry.sha256 for entry in bundle.files}
    for name in sorted({*listed, *sums} - {*names}):
        if listed.get(name) != sums.get(name):
            yield f"{'added' if name not in listed else 'changed' if name in sums else 'missing'}: {name}"
    for earlier, later in zip(names, bundle.manifests[1:], strict=False):
        if later.previous_sha256 != sums.get(earlier):
            yield f"changed: {earlier}"
    for each in bundle.analyses:
        inputs = (each.receipt, *each.logs, *each.startup_logs, *each.responses, *each.requests)
        yield from (f"missing: {name}" for name in inputs if name not in listed)


def _refuse(folder: Path, faults: list[str]) -> None:
    if faults:
        more = [f"and {len(faults) - _SHOWN} more"] if faults[_SHOWN:] else []
        listing = "".join(f"\n  {fault}" for fault in (*faults[:_SHOWN], *more))
        raise Refused(f"{folder} is not as it was sealed:{listing}\nGet a fresh copy; attach files with `bundle add`.")
