"""Reads vLLM's files out of a base, from the top layer down, and stops as soon as it has them."""

from __future__ import annotations

import contextlib
import json
import os
import posixpath
import re
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import msgspec

from markertrace.errors import MarkertraceError, Refused
from markertrace.runtime_patches.builds.files import sha256
from markertrace.runtime_patches.builds.ledger import ACCEPTED, LEDGER
from markertrace.runtime_patches.builds.releases import WATCHED_FILES
from markertrace.runtime_patches.image.images import Image, Layer, entries, plain
from markertrace.runtime_patches.patches.manifests import MAX_BYTES
from markertrace.runtime_patches.patches.targets import VERSION_FILE

INSTALLED = "markertrace/__init__.py"
_CACHE_SCHEMA = "markertrace-layer-scan/2"
_DIST_INFO = re.compile(r"(.*-packages)/vllm-[^/]+\.dist-info/METADATA")
_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"


class Ownership(msgspec.Struct, frozen=True):
    mode: int = 0o755
    uid: int = 0
    gid: int = 0


class _Findings(msgspec.Struct):
    files: dict[str, bytes | None] = {}
    """None for a link that leads out of what was read."""
    hidden: list[str] = []
    """Paths whose contents in lower layers this one removes."""
    folders: dict[str, Ownership] = {}
    compiled: set[str] = set()
    """Folders outside `__pycache__` that hold bytecode for a wanted file's package."""


@dataclass
class Installation:
    """What the layers that were read show of the image's file system."""

    root: str = ""
    """The folder that holds vllm/."""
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
        """Not the root, where vLLM is an editable install."""
        if _is_site(self.root):
            return self.root
        return next((found[1] for path in self.files if (found := _DIST_INFO.fullmatch(path))), None)


def find_vllm(
    image: Image, needed: Collection[str] = (), probed: Collection[str] = (), root: str | None = None
) -> Installation:
    """Goes down until it has the watched files and those `needed`. Those `probed` are taken if they are met."""
    needed = {*WATCHED_FILES, *needed}
    wanted = sorted({*needed, *probed, LEDGER, ACCEPTED, INSTALLED, VERSION_FILE})
    python_path = image.folders_in("PYTHONPATH")
    seen = Installation()
    hidden: tuple[str, ...] = ()
    for layer in reversed(image.layers):
        findings = _cached_scan(layer, wanted)
        visible = {path: content for path, content in findings.files.items() if not f"/{path}/".startswith(hidden)}
        seen.files = {**visible, **seen.files}
        seen.folders = {**findings.folders, **seen.folders}
        seen.compiled |= findings.compiled
        hidden += tuple(posixpath.join("/", path, "") for path in findings.hidden)
        # A vLLM at the head of PYTHONPATH is the one that runs, in whichever layer it lies.
        if _is_enough(seen, needed, next(iter(python_path), None) if root is None else root):
            break
    seen.root = _only_root(seen, root, python_path)
    return seen


def _is_enough(seen: Installation, needed: Collection[str], asked: str | None) -> bool:
    """A source tree may be only a copy, so unless it was asked for, the search for an install goes on."""
    roots = filter(_is_site, _roots(seen)) if asked is None else [plain(asked)]
    views = (Installation(root, seen.files) for root in roots)
    return any(view.site_packages and all(view.path(name) in seen.files for name in needed) for view in views)


def _is_site(folder: str) -> bool:
    return folder.endswith(("/site-packages", "/dist-packages"))


def _roots(seen: Installation) -> list[str]:
    return sorted({plain(p.removesuffix(n)) for p in seen.files for n in WATCHED_FILES if f"/{p}".endswith(f"/{n}")})


def _only_root(seen: Installation, asked: str | None, python_path: Sequence[str]) -> str:
    roots = _roots(seen)
    imported = [folder for folder in python_path if folder in roots][:1] or list(filter(_is_site, roots)) or roots
    fitting = imported if asked is None else [r for r in roots if r == plain(asked)]
    if len(fitting) == 1:
        return fitting[0]
    if not roots:
        raise Refused("The base holds no vLLM that markertrace recognises. Check that it is the serving image.")
    raise MarkertraceError(
        f"The base holds vLLM in {', '.join(f'/{r}' for r in roots)}. Name the one that is served in --vllm-root."
    )


def _cached_scan(layer: Layer, wanted: list[str]) -> _Findings:
    """A layer never changes, so the next build on this base need not fetch it."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "markertrace", "layers")
    path = folder / sha256(json.dumps([_CACHE_SCHEMA, layer.diff_id, wanted]).encode())
    # An archive's layer is on this disk already, and only reading it shows that it is what it claims.
    if layer.blob is None:
        return _scan(layer, wanted)
    with contextlib.suppress(OSError, msgspec.DecodeError):
        checksum, _, content = path.read_bytes().partition(b"\n")
        if checksum == sha256(content).encode():
            return msgspec.msgpack.decode(content, type=_Findings)
    findings = _scan(layer, wanted)
    with contextlib.suppress(OSError, UnicodeError):
        content = msgspec.msgpack.encode(findings)
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(sha256(content).encode() + b"\n" + content)
        os.replace(file.name, path)
    return findings


def _scan(layer: Layer, wanted: list[str]) -> _Findings:
    endings = tuple(f"/{name}" for name in wanted)
    packages = tuple(f"/{posixpath.dirname(name)}" for name in wanted if name.endswith(".py"))
    findings = _Findings()
    for path, member, tar in entries(layer):
        folder, name = posixpath.split(path)
        if name.startswith(_WHITEOUT):
            findings.hidden.append(folder if name == _OPAQUE else posixpath.join(folder, name.removeprefix(_WHITEOUT)))
        elif member.isdir():
            findings.folders[path] = Ownership(member.mode & 0o7777, member.uid, member.gid)
        elif f"/{path}".endswith(endings):
            stream = tar.extractfile(member) if member.isreg() and member.size <= MAX_BYTES else None
            # Installers that keep a cache store each file once, and hard-link the rest.
            linked = findings.files.get(plain(member.linkname)) if member.islnk() else None
            findings.files[path] = stream.read() if stream else linked
        elif _DIST_INFO.fullmatch(path):
            findings.files[path] = b""
        elif name.endswith(".pyc") and folder.endswith(packages):
            findings.compiled.add(folder)
        elif member.issym():
            findings.hidden.append(path)
    caches = [f"{posixpath.dirname(path)}/__pycache__" for path in findings.files]
    inner = [PurePosixPath(folder) for folder in (*caches, *findings.compiled)]
    parents = {str(parent) for folder in inner for parent in (folder, *folder.parents)}
    findings.folders = {path: owner for path, owner in findings.folders.items() if path in parents}
    return findings
