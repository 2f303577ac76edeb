"""Patches an installed vLLM in place, all or nothing."""

from __future__ import annotations

import contextlib
import glob
import importlib.util
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from markertrace.errors import MarkertraceError, Refused
from markertrace.files import locked
from markertrace.runtime_patches.builds.files import Reader, folder_reader, hash_of
from markertrace.runtime_patches.builds.ledger import LEDGER, read_ledger
from markertrace.runtime_patches.patches.catalog import Patch
from markertrace.runtime_patches.patches.compose import PatchOutcome, compose


def apply(site_packages: Path, patches: Sequence[Patch], *, accept: bool = False) -> list[PatchOutcome]:
    """Apply the patches. With `accept`, also pin the hooked functions as the patches leave them."""
    read = folder_reader(site_packages)
    with locked(site_packages / "vllm", wait=True):
        _undo_killed_run(site_packages, read)
        result = compose(read, patches, accept=accept)
        # The ledger goes last: while it is staged, it tells the next run what a killed one had begun.
        paths = sorted(result.written, key=lambda path: path == LEDGER)
        try:
            # Also for patches that were there already, in case stale bytecode has been restored since.
            for path in {*paths, *(path for patch in patches for path in patch.paths)}:
                _remove_bytecode(site_packages / path)
            _replace_all({site_packages / path: result.written[path] for path in paths})
        except OSError as error:
            raise MarkertraceError(
                f"Cannot write {error.filename or site_packages}: {error.strerror}. Nothing was changed. "
                "Check the disk, and run as the user who owns the install."
            ) from None
    return result.outcomes


def _undo_killed_run(site_packages: Path, read: Reader) -> None:
    """Put back the files that a killed run had replaced. One that two patches changed would fit neither."""
    try:
        begun = read_ledger(lambda path: read(str(_beside(Path(path), "new")))).expected()
    except Refused:
        return  # Killed while staging, before any file was replaced.
    recorded = read_ledger(read).expected()
    for path, digest in begun.items():
        old = _beside(site_packages / path, "old")
        if digest != recorded.get(path) and hash_of(read, path) == digest and old.exists():
            _remove_bytecode(site_packages / path)
            os.replace(old, site_packages / path)


def _remove_bytecode(source: Path) -> None:
    """Remove a file's compiled copies. Python trusts an unchecked-hash .pyc whatever its source now says."""
    if source.suffix == ".py":
        prefixed = Path(importlib.util.cache_from_source(str(source))).parent
        for folder in {source.parent / "__pycache__", prefixed}:
            for compiled in folder.glob(f"{glob.escape(source.stem)}.*.pyc"):
                compiled.unlink()


def _replace_all(files: Mapping[Path, bytes]) -> None:
    """Replace every file or none, by renaming, as an install's files may be hard links into a package cache."""
    with contextlib.ExitStack() as undo:
        for path, content in files.items():
            _stage(path, content, undo)
        for path in files:
            existed = path.exists()
            os.replace(_beside(path, "new"), path)
            if existed:
                undo.callback(os.replace, _beside(path, "old"), path)
            else:
                undo.callback(path.unlink)
        undo.pop_all()
    for path in files:
        _beside(path, "old").unlink(missing_ok=True)


def _stage(path: Path, content: bytes, undo: contextlib.ExitStack) -> None:
    """Put the new content and a copy of the old beside `path`. `undo` learns how to remove them."""
    for folder in reversed(path.parents):
        if not folder.exists():
            folder.mkdir()
            undo.callback(folder.rmdir)
            folder.chmod(0o755)
    new, old = _beside(path, "new"), _beside(path, "old")
    for staged in (new, old):
        staged.unlink(missing_ok=True)
        undo.callback(staged.unlink, missing_ok=True)
    new.write_bytes(content)
    # Whatever the umask, the server's user must be able to read the result.
    new.chmod(path.stat().st_mode & 0o777 if path.exists() else 0o644)
    if path.exists():
        shutil.copy2(path, old, follow_symlinks=False)


def _beside(path: Path, side: str) -> Path:
    return path.with_name(f".{path.name}.markertrace-{side}")
