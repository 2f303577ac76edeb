"""Binds a plan to the source, the analyzer and the patches that will run it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

import markertrace
from markertrace import source
from markertrace.analyzers.analysis import analyzer_sha256
from markertrace.errors import MarkertraceError, Refused
from markertrace.plans.spec import tomlfiles
from markertrace.plans.spec.plan import PlanFile
from markertrace.privacy import Prose
from markertrace.runtime_patches.patches import catalog


class SourceIdentity(msgspec.Struct, frozen=True):
    version: str
    #: None for an installed copy, which has only its hashes.
    revision: str | None
    files_sha256: str
    dirty: bool = False


class Lock(msgspec.Struct, frozen=True, omit_defaults=True, tag_field="schema", tag="markertrace-lock/1"):
    plan: Prose
    plan_sha256: str
    rules: str
    source: SourceIdentity
    analyzer_sha256: str
    patches: dict[str, str]
    #: The hash of each file that a case names, by the case.
    saved_requests: dict[Prose, str] = {}


def freeze(file: PlanFile) -> Lock:
    if changes := source.uncommitted_files():
        more = f" and {len(changes) - 1} more" if len(changes) > 1 else ""
        raise Refused(f"The checkout is dirty ({changes[0]}{more}), so no revision names this source. Commit first.")
    return current_lock(file)


def current_lock(file: PlanFile) -> Lock:
    """What `freeze` would write. A dirty checkout is recorded as that."""
    identity = SourceIdentity(
        version=markertrace.__version__,
        revision=source.checked_out_revision(),
        files_sha256=source.hash_of_files(source.all_files()),
        dirty=bool(source.uncommitted_files()),
    )
    return Lock(
        plan=file.plan.name,
        plan_sha256=file.sha256,
        rules=file.plan.rules,
        source=identity,
        analyzer_sha256=analyzer_sha256(),
        patches={patch.name: patch.digest for patch in patches_of(file)},
        saved_requests={name: hashlib.sha256(body).hexdigest() for name, body in file.saved_requests.items()},
    )


def patches_of(file: PlanFile) -> tuple[catalog.Patch, ...]:
    """The patches that the plan names. A name that is not shipped is a manifest beside the plan."""
    shipped = catalog.catalog()
    wanted = []
    for name in file.plan.candidate.patches:
        manifest = file.path.parent / name
        if name in shipped:
            wanted.append(name)
        elif manifest.is_file():
            wanted.append(str(manifest))
        else:
            advice = tomlfiles.suggestion(name, shipped)
            raise MarkertraceError(f"{file.path}: candidate.patches has no patch or manifest `{name}`. {advice}")
    return catalog.select(wanted)


def read_lock(path: Path) -> Lock:
    try:
        return msgspec.json.decode(tomlfiles.read_bytes(path), type=Lock)
    except (msgspec.MsgspecError, ValueError) as error:
        raise MarkertraceError(f"{path} is not a lock: {error}. Write one with `markertrace freeze`.") from None


def require_unchanged(path: Path, frozen: Lock, now: Lock) -> None:
    if changes := list(_changes(frozen, now)):
        raise Refused(
            f"{path} has drifted: {', '.join(changes)} changed since it was frozen. "
            "Go back to what was reviewed, or move the lock away and freeze again."
        )


def _changes(frozen: Lock, now: Lock) -> Iterator[str]:
    if (frozen.plan, frozen.plan_sha256, frozen.rules) != (now.plan, now.plan_sha256, now.rules):
        yield "the plan"
    for name, sha256 in now.saved_requests.items():
        if frozen.saved_requests.get(name) != sha256:
            yield f"the saved request of the case {name}"
    if frozen.analyzer_sha256 != now.analyzer_sha256:
        yield "the analyzer"
    for name in sorted({*frozen.patches, *now.patches}):
        if frozen.patches.get(name) != now.patches.get(name):
            yield f"the patch {name}"
    if frozen.source.files_sha256 != now.source.files_sha256:
        yield "markertrace's source"
    elif frozen.source.revision and now.source.revision and not _only_locks_changed_since(frozen.source.revision):
        yield "the source revision"


def _only_locks_changed_since(revision: str) -> bool:
    """Committing a lock for review moves HEAD, and must not void that lock."""
    changed = source.files_changed_since(revision)
    return changed is not None and all(name.endswith(".lock") for name in changed)
