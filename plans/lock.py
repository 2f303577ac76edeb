"""Binds a plan to the source, the analyzer and the patches that will run it."""

from __future__ import annotations

import hashlib
import subprocess
from collections.abc import Iterator
from pathlib import Path

import msgspec

import markertrace
from markertrace.analyzers.analysis import analyzer_sha256
from markertrace.errors import MarkertraceError, Refused
from markertrace.plans import tomlfiles
from markertrace.plans.plan import PlanFile
from markertrace.runtime_patches.patches import catalog

_PACKAGE = Path(markertrace.__file__).resolve().parent
_FOLDERS = ("analyzers", "plans", "runtime_patches", "selftests")
_CODE = (".py", ".json", ".diff", ".cu")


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
    if changes := _changes():
        more = f" and {len(changes) - 1} more" if changes[1:] else ""
        raise Refused(f"The checkout is dirty ({changes[0]}{more}), so no revision names this source. Commit first.")
    return lock_now(file)


def lock_now(file: PlanFile) -> Lock:
    """What `freeze` would write. A dirty checkout is recorded as that."""
    source = Source(
        markertrace.__version__, (_git("rev-parse", "HEAD") or "").strip() or None, _hash(), bool(_changes())
    )
    patches = {patch.name: patch.digest for patch in patches_of(file)}
    return Lock(file.plan.name, file.sha256, file.plan.rules, source, analyzer_sha256(), patches)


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
    changed = _git("diff", "--name-only", "--end-of-options", revision, "HEAD", "--")
    return changed is not None and all(name.endswith(".lock") for name in changed.splitlines())


def _changes() -> list[str]:
    """Any tracked change, and any new file that could be imported. Bundles and locks may lie about."""
    tracked = (_git("diff", "--name-only", "HEAD") or "").splitlines()
    untracked = (_git("ls-files", "--others", "--exclude-standard", "--", "markertrace", *_FOLDERS) or "").splitlines()
    return tracked + [name for name in untracked if name.endswith(_CODE)]


def _git(*arguments: str) -> str | None:
    """None outside markertrace's own checkout: a virtual environment may lie inside someone else's."""
    checkout = _PACKAGE.parent
    if not ((checkout / ".git").exists() and (checkout / "plans").is_dir()):
        return None
    try:
        command = ["git", "--no-optional-locks", "-C", str(checkout), *arguments]
        return subprocess.check_output(command, text=True, errors="replace", stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return None


def _hash() -> str:
    """The same for a checkout, where the four folders are links, and for a wheel built from it."""
    paths = {path for root in (_PACKAGE, *(_PACKAGE / name for name in _FOLDERS)) for path in root.rglob("*")}
    digest = hashlib.sha256()
    for path in sorted(path for path in paths if path.suffix in _CODE and path.is_file()):
        digest.update(f"\0{path.relative_to(_PACKAGE).as_posix()}\0".encode() + path.read_bytes())
    return digest.hexdigest()
