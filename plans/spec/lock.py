"""Binds a plan to the source, the analyzer and the patches that will run it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import msgspec

import markertrace
from markertrace import source
from markertrace.analyzers.analysis import analyzer_sha256
from markertrace.errors import MarkertraceError, Refused
from markertrace.plans.spec import tomlfiles
from markertrace.plans.spec.plan import PlanFile
from markertrace.runtime_patches.patches import catalog


class Source(msgspec.Struct, frozen=True):
    version: str
    #: None for an installed copy, which has only its hashes.
    revision: str | None
    files_sha256: str
    dirty: bool = False


class Lock(msgspec.Struct, frozen=True, tag_field="schema", tag="markertrace-lock/1"):
    plan: str
    plan_sha256: str
    rules: str
    source: Source
    analyzer_sha256: str
    patches: dict[str, str]


def freeze(file: PlanFile) -> Lock:
    if changes := source.uncommitted_files():
        more = f" and {len(changes) - 1} more" if changes[1:] else ""
        raise Refused(f"The checkout is dirty ({changes[0]}{more}), so no revision names this source. Commit first.")
    return lock_now(file)


def lock_now(file: PlanFile) -> Lock:
    """What `freeze` would write. A dirty checkout is recorded as that."""
    files_sha256 = source.sha256_of(source.all_files())
    identity = Source(
        markertrace.__version__, source.checked_out_revision(), files_sha256, bool(source.uncommitted_files())
    )
    patches = {patch.name: patch.digest for patch in patches_of(file)}
    return Lock(file.plan.name, file.sha256, file.plan.rules, identity, analyzer_sha256(), patches)


def patches_of(file: PlanFile) -> tuple[catalog.Patch, ...]:
    """A name that is not shipped is a manifest beside the plan."""
    shipped, wanted = catalog.catalog(), []
    for name in file.plan.candidate.patches:
        if name not in shipped and not (file.path.parent / name).is_file():
            advice = tomlfiles.nearest(name, shipped)
            raise MarkertraceError(f"{file.path}: candidate.patches has no patch or manifest `{name}`. {advice}")
        wanted.append(name if name in shipped else str(file.path.parent / name))
    return catalog.select(wanted)


def read_lock(path: Path) -> Lock:
    try:
        return msgspec.json.decode(tomlfiles.read_bytes(path), type=Lock)
    except (msgspec.MsgspecError, ValueError) as error:
        raise MarkertraceError(f"{path} is not a lock: {error}. Write one with `markertrace freeze`.") from None


def require_unchanged(path: Path, frozen: Lock, now: Lock) -> None:
    if drift := list(_drift(frozen, now)):
        raise Refused(
            f"{path} has drifted: {', '.join(drift)} changed since it was frozen. "
            "Go back to what was reviewed, or move the lock away and freeze again."
        )


def _drift(frozen: Lock, now: Lock) -> Iterator[str]:
    if (frozen.plan, frozen.plan_sha256, frozen.rules) != (now.plan, now.plan_sha256, now.rules):
        yield "the plan"
    if frozen.analyzer_sha256 != now.analyzer_sha256:
        yield "the analyzer"
    names = sorted({*frozen.patches, *now.patches})
    yield from (f"the patch {name}" for name in names if frozen.patches.get(name) != now.patches.get(name))
    if frozen.source.files_sha256 != now.source.files_sha256:
        yield "markertrace's source"
    elif frozen.source.revision and now.source.revision and not _same_but_for_locks(frozen.source.revision):
        yield "the source revision"


def _same_but_for_locks(revision: str) -> bool:
    """Committing a lock for review moves HEAD, and must not void that lock."""
    changed = source.files_changed_since(revision)
    return changed is not None and all(name.endswith(".lock") for name in changed)
