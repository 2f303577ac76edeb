"""The one layer: the same files always give the same bytes."""

from __future__ import annotations

import io
import posixpath
import re
import tarfile
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

from markertrace.runtime_patches.builds.files import sha256
from markertrace.runtime_patches.image.images import Image, Layer, layer_members, plain_path
from markertrace.runtime_patches.image.scan import INSTALLED, Installation, Ownership

_MTIME = 315_532_800  # 1980: the earliest time that every archive format can hold.
_FILE_MODE = 0o644
_PYTHONS = ("310", "311", "312", "313", "314")


def layer_files(written: Mapping[str, bytes], base: Image, vllm: Installation) -> dict[str, bytes]:
    """The layer's files by their path in the image: what the patches wrote, and what makes Python run it."""
    files = {vllm.path(name): content for name, content in written.items()}
    for name in written:
        if name.endswith(".py") and vllm.path(name) in vllm.files:
            # An unchecked-hash .pyc in any lower layer would keep the stock code running. Python passes over
            # an empty one, and unlike a whiteout, an empty file also survives `docker build`.
            files.update(dict.fromkeys(_bytecode(vllm.path(name), base, vllm), b""))
    if INSTALLED in written and vllm.site_packages not in (None, vllm.root):
        files[f"{vllm.site_packages}/markertrace.pth"] = f"/{vllm.root}\n".encode()
    return dict(sorted(files.items()))


def pack(files: Mapping[str, bytes], folders: Mapping[str, Ownership]) -> bytes:
    """The layer as a tar. Folders keep the base's owner and mode, as a container sees the top layer's."""
    parents = {str(parent) for path in files for parent in PurePosixPath(path).parents[:-1]}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as tar:
        for path in sorted({*parents, *files}):
            member = tarfile.TarInfo(path)
            member.mtime = _MTIME
            if path in files:
                member.mode, member.size = _FILE_MODE, len(files[path])
                tar.addfile(member, io.BytesIO(files[path]))
            else:
                owner = folders.get(path, Ownership())
                member.type = tarfile.DIRTYPE
                member.mode, member.uid, member.gid = owner.mode, owner.uid, owner.gid
                tar.addfile(member)
    return buffer.getvalue()


def listing(layer: Layer) -> dict[str, str]:
    """Each file's SHA-256, or what else the entry is. Folders that only lead to files are left out."""
    found = {}
    for path, member, tar in layer_members(layer):
        if member.isreg() and (stream := tar.extractfile(member)):
            mode = "" if member.mode & 0o7777 == _FILE_MODE else f" with mode {member.mode & 0o7777:o}"
            found[path] = sha256(stream.read()) + mode
        else:
            found[path] = "a folder" if member.isdir() else "a link or a device"
    parents = {plain_path(str(parent)) for path in found for parent in PurePosixPath(path).parents}
    return {path: what for path, what in found.items() if what != "a folder" or path not in parents}


def _bytecode(source: str, base: Image, vllm: Installation) -> Iterator[str]:
    """Every path at which Python might find `source` compiled."""
    folder, name = posixpath.split(source)
    # Only where the base has bytecode: to invent /tmp/cache, the layer would have to invent /tmp's mode too.
    prefixed = {posixpath.join(prefix, folder) for prefix in base.folders_in("PYTHONPYCACHEPREFIX")} & vllm.compiled
    caches = [f"{folder}/__pycache__", *prefixed]
    named = re.search(r"/python3\.(\d+t?)/", source)
    pythons = [f"3{named[1].rstrip('t')}"] if named else _PYTHONS
    for cache in caches:
        for python in pythons:
            for level in ("", ".opt-1", ".opt-2"):
                yield f"{cache}/{name.removesuffix('.py')}.cpython-{python}{level}.pyc"
