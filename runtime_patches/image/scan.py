"""Reads vLLM's files out of a base, from the top layer down, and stops as soon as it has them."""

from __future__ import annotations

import contextlib
import json
import os
import posixpath
import re
import tarfile
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import msgspec

from markertrace.errors import MarkertraceError, Refused
from markertrace.files import MAX_SMALL_FILE_BYTES
from markertrace.runtime_patches.builds.files import sha256
from markertrace.runtime_patches.builds.ledger import ACCEPTED, LEDGER
from markertrace.runtime_patches.builds.needs import CHECKED_FILES, RUNNERS
from markertrace.runtime_patches.builds.releases import WATCHED_FILES
from markertrace.runtime_patches.image.images import Image, Layer, layer_members, plain_path
from markertrace.runtime_patches.patches.targets import VERSION_FILE

INSTALLED = "markertrace/__init__.py"
_CACHE_SCHEMA = "markertrace-layer-scan/2"
_DIST_INFO = re.compile(r"(.*-packages)/vllm-[^/]+\.dist-info/METADATA")
_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"


class Ownership(msgspec.Struct, frozen=True):
    mode: int = 0o755
    uid: int = 0
    gid: int = 0


class _LayerScan(msgspec.Struct):
    """What one layer holds of the wanted files."""

    #: Content by path. It is None for a link that leads out of what was read.
    files: dict[str, bytes | None] = {}
    #: Paths whose contents in lower layers this one removes.
    hidden: list[str] = []
    folders: dict[str, Ownership] = {}
    #: Folders outside `__pycache__` that hold bytecode for a wanted file's package.
    compiled: set[str] = set()


@dataclass
class Installation:
    """What the layers that were read show of the image's file system."""

    #: The folder that holds vllm/.
    root: str = ""
    files: dict[str, bytes | None] = field(default_factory=dict)
    folders: dict[str, Ownership] = field(default_factory=dict)
    compiled: set[str] = field(default_factory=set)

    def path(self, name: str) -> str:
        return posixpath.join(self.root, name)

    def read(self, name: str) -> bytes | None:
        content = self.files.get(self.path(name))
        if content is None and self.path(name) in self.files:
            raise Refused(
                f"/{self.path(name)} is a link in the base. Name the folder of the real vllm/ in --vllm-root."
            )
        return content

    @property
    def site_packages(self) -> str | None:
        """The folder that Python installs into. It is not the root where vLLM is an editable install."""
        if _is_site(self.root):
            return self.root
        return next((found[1] for path in self.files if (found := _DIST_INFO.fullmatch(path))), None)


def find_vllm(
    image: Image, needed: Collection[str] = (), probed: Collection[str] = (), root: str | None = None
) -> Installation:
    """Read layers until they show a runner's files and those `needed`. Those `probed` are taken if they are met."""
    wanted = sorted({*CHECKED_FILES, *needed, *probed, LEDGER, ACCEPTED, INSTALLED, VERSION_FILE})
    python_path = image.folders_in("PYTHONPATH")
    # A vLLM at the head of PYTHONPATH is the one that runs, in whichever layer it lies.
    expected_root = next(iter(python_path), None) if root is None else root
    seen = Installation()
    hidden: tuple[str, ...] = ()
    for layer in reversed(image.layers):
        scanned = _cached_scan(layer, wanted)
        visible = {path: content for path, content in scanned.files.items() if not f"/{path}/".startswith(hidden)}
        seen.files = {**visible, **seen.files}
        seen.folders = {**scanned.folders, **seen.folders}
        seen.compiled |= scanned.compiled
        hidden += tuple(posixpath.join("/", path, "") for path in scanned.hidden)
        if _is_enough(seen, needed, expected_root):
            break
    seen.root = _only_root(seen, root, python_path)
    return seen


def _is_enough(seen: Installation, needed: Collection[str], asked: str | None) -> bool:
    """Whether one vLLM has all that is needed. A source tree may be only a copy, so it counts only if asked for."""
    roots = filter(_is_site, _roots(seen)) if asked is None else [plain_path(asked)]
    views = (Installation(root, seen.files) for root in roots)
    return any(
        view.site_packages and all(view.path(name) in seen.files for name in (*runner.hashed_files, *needed))
        for view in views
        for runner in RUNNERS.values()
    )


def _is_site(folder: str) -> bool:
    return folder.endswith(("/site-packages", "/dist-packages"))


def _roots(seen: Installation) -> list[str]:
    """Each folder that holds a vllm/ with one of the watched files."""
    roots: set[str] = set()
    for path in seen.files:
        roots.update(plain_path(path.removesuffix(name)) for name in WATCHED_FILES if f"/{path}".endswith(f"/{name}"))
    return sorted(roots)


def _imported_roots(roots: list[str], python_path: Sequence[str]) -> list[str]:
    """Those that Python may import: the first on PYTHONPATH, or else the installed ones, or else any."""
    for folder in python_path:
        if folder in roots:
            return [folder]
    return [root for root in roots if _is_site(root)] or roots


def _only_root(seen: Installation, asked: str | None, python_path: Sequence[str]) -> str:
    roots = _roots(seen)
    if asked is None:
        fitting = _imported_roots(roots, python_path)
    else:
        fitting = [root for root in roots if root == plain_path(asked)]
    if len(fitting) == 1:
        return fitting[0]
    if not roots:
        raise Refused("The base holds no vLLM that markertrace recognises. Check that it is the serving image.")
    raise MarkertraceError(
        f"The base holds vLLM in {', '.join(f'/{root}' for root in roots)}. Name the one that is served in --vllm-root."
    )


def _cached_scan(layer: Layer, wanted: list[str]) -> _LayerScan:
    """Scan a layer, or recall an earlier scan, so that the next build on this base need not fetch it."""
    # An archive's layer is on this disk already, and only reading it shows that it is what it claims.
    if layer.blob is None:
        return _scan(layer, wanted)
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "markertrace", "layers")
    path = folder / sha256(json.dumps([_CACHE_SCHEMA, layer.diff_id, wanted]).encode())
    scanned = _read_cache(path)
    if scanned is None:
        scanned = _scan(layer, wanted)
        _write_cache(path, scanned)
    return scanned


def _read_cache(path: Path) -> _LayerScan | None:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        checksum, _, content = path.read_bytes().partition(b"\n")
        if checksum == sha256(content).encode():
            return msgspec.msgpack.decode(content, type=_LayerScan)
    return None


def _write_cache(path: Path, scanned: _LayerScan) -> None:
    """Builds may share the cache, so each stages a file of its own. A failure costs only time."""
    with contextlib.suppress(OSError, UnicodeError):
        content = msgspec.msgpack.encode(scanned)
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(sha256(content).encode() + b"\n" + content)
        os.replace(file.name, path)


def _scan(layer: Layer, wanted: list[str]) -> _LayerScan:
    endings = tuple(f"/{name}" for name in wanted)
    packages = tuple(f"/{posixpath.dirname(name)}" for name in wanted if name.endswith(".py"))
    scanned = _LayerScan()
    for path, member, tar in layer_members(layer):
        folder, name = posixpath.split(path)
        if name.startswith(_WHITEOUT):
            scanned.hidden.append(folder if name == _OPAQUE else posixpath.join(folder, name.removeprefix(_WHITEOUT)))
        elif member.isdir():
            scanned.folders[path] = Ownership(member.mode & 0o7777, member.uid, member.gid)
        elif f"/{path}".endswith(endings):
            scanned.files[path] = _content_of(member, tar, scanned)
        elif _DIST_INFO.fullmatch(path):
            scanned.files[path] = b""
        elif name.endswith(".pyc") and folder.endswith(packages):
            scanned.compiled.add(folder)
        elif member.issym():
            scanned.hidden.append(path)
    needed_folders = _folders_above_bytecode(scanned)
    scanned.folders = {path: owner for path, owner in scanned.folders.items() if path in needed_folders}
    return scanned


def _content_of(member: tarfile.TarInfo, tar: tarfile.TarFile, scanned: _LayerScan) -> bytes | None:
    if member.islnk():  # installers that keep a cache store each file once, and hard-link the rest
        return scanned.files.get(plain_path(member.linkname))
    if member.isreg() and member.size <= MAX_SMALL_FILE_BYTES and (stream := tar.extractfile(member)):
        return stream.read()
    return None


def _folders_above_bytecode(scanned: _LayerScan) -> set[str]:
    """Each folder on the way to a wanted file's bytecode. The added layer needs the owners of no others."""
    caches = [f"{posixpath.dirname(path)}/__pycache__" for path in scanned.files]
    innermost = [PurePosixPath(folder) for folder in (*caches, *scanned.compiled)]
    return {str(parent) for folder in innermost for parent in (folder, *folder.parents)}
