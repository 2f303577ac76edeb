"""markertrace's own source: one listing of its files, one way to hash them, and what git says about them.

Each selection names what it leaves out, so a new file or folder is covered without anyone remembering it.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

#: These lie at the top of a checkout, and are installed inside the `markertrace` package.
TOP_FOLDERS = ("analyzers", "plans", "runtime_patches", "selftests")
_PACKAGE = Path(__file__).resolve().parent
#: Plans (.toml) are not source: a lock hashes its own plan, and users keep theirs beside ours.
_SUFFIXES = (".py", ".json", ".diff", ".cu", ".css", ".jinja")

#: These need the command line's libraries, which an image lacks.
_NOT_IN_THE_IMAGE = (
    "__main__.py",
    "asked.py",
    "bundles/",
    "chance.py",
    "cli/",
    "lookup/",
    "plans/",
    "privacy.py",
    "publishing/",
    "rehearsal/",
    "report/",
    "runtime_patches/image/",
    "studies/",
)
#: These write traces, or only show a receipt.
_NOT_IN_THE_ANALYZER = (
    "analyzers/analyze.py",
    "analyzers/receipts/plain_words.py",
    "analyzers/receipts/table.py",
    "runtime_patches/",
    "selftests/",
    "terminal.py",
)


def all_files() -> dict[str, Path]:
    """Each file by its installed name, such as `analyzers/analysis.py`. The same for a checkout and its wheel."""
    found = _files_under(_PACKAGE, "")
    for name in TOP_FOLDERS:
        # In a checkout this is a link, which an archive or Windows may have turned into a plain file.
        folder = _PACKAGE / name
        if folder.is_symlink() or folder.is_file():
            found |= _files_under(_PACKAGE.parent / name, f"{name}/")
    return dict(sorted(found.items()))


def image_files() -> dict[str, Path]:
    """All that is installed beside vLLM: the tracer, the gates and the analyzer."""
    return {name: path for name, path in all_files().items() if not name.startswith(_NOT_IN_THE_IMAGE)}


def analyzer_files() -> dict[str, Path]:
    """All that can decide what a receipt says."""
    return {name: path for name, path in image_files().items() if not name.startswith(_NOT_IN_THE_ANALYZER)}


def hash_of_files(files: Mapping[str, Path]) -> str:
    digest = hashlib.sha256()
    for name, path in files.items():
        digest.update(f"\0{name}\0".encode())
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _files_under(top: Path, prefix: str) -> dict[str, Path]:
    found = {}
    for folder, subfolders, names in os.walk(top):
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__pycache__"))]
        for name in names:
            if name.endswith(_SUFFIXES) and not name.startswith("."):
                path = Path(folder, name)
                found[prefix + path.relative_to(top).as_posix()] = path
    return found


def checked_out_revision() -> str | None:
    """The commit that is checked out, or None for an installed copy."""
    lines = _git("rev-parse", "HEAD")
    return lines[0] if lines else None


def uncommitted_files() -> list[str]:
    """Any tracked change, and any new source file. Other new files, such as bundles and locks, do not count."""
    tracked = _git("diff", "--name-only", "HEAD") or []
    untracked = _git("ls-files", "--others", "--exclude-standard", "--", "markertrace", *TOP_FOLDERS) or []
    return tracked + [name for name in untracked if name.endswith(_SUFFIXES)]


def files_changed_since(commit: str) -> list[str] | None:
    """None if git does not know that commit."""
    return _git("diff", "--name-only", "--end-of-options", commit, "HEAD", "--")


def _git(*arguments: str) -> list[str] | None:
    """The lines that git prints. None outside our own checkout, as an environment may lie inside someone else's."""
    import subprocess  # a replay needs only the hash

    checkout = _PACKAGE.parent
    if not ((checkout / ".git").exists() and (checkout / "runtime_patches").is_dir()):
        return None
    command = ["git", "--no-optional-locks", "-C", str(checkout), *arguments]
    try:
        return subprocess.check_output(command, text=True, errors="replace", stderr=subprocess.DEVNULL).splitlines()
    except (OSError, subprocess.CalledProcessError):
        return None
