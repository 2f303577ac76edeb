"""Images in the archives that `docker save` writes and `docker load` reads."""

from __future__ import annotations

import contextlib
import functools
import gzip
import io
import json
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgspec

from markertrace.errors import MarkertraceError
from markertrace.files import MAX_SMALL_FILE_BYTES, write_new
from markertrace.runtime_patches.image.images import (
    Image,
    ImageSource,
    Layer,
    decode,
    decode_config,
    digest_of,
    is_gzip,
)

_SAVE = "Write it with `docker save IMAGE -o FILE.tar`, for one image."


class _SavedImage(msgspec.Struct, rename="pascal"):
    config: str
    layers: list[str]


@contextlib.contextmanager
def open_archive(path: Path) -> Iterator[ImageSource]:
    """Open an archive. It is pinned by its image id, which covers the configuration and so every layer."""
    with contextlib.ExitStack() as stack:
        try:
            tar = stack.enter_context(tarfile.open(path))
            tar.getmembers()
        except (tarfile.TarError, EOFError, zlib.error):
            raise MarkertraceError(f"{path} is not a whole tar archive. {_SAVE}") from None
        saved = decode(_document(tar, "manifest.json"), list[_SavedImage], f"manifest.json in {path}")
        if len(saved) != 1:
            raise MarkertraceError(f"{path} holds {len(saved)} images. {_SAVE}")
        raw = _document(tar, saved[0].config)
        config = decode_config(raw, len(saved[0].layers), str(path))
        layers = tuple(
            Layer(diff_id, None, _member(tar, name).seek(0, io.SEEK_END), functools.partial(_member, tar, name))
            for diff_id, name in zip(config.rootfs.diff_ids, saved[0].layers, strict=True)
        )
        yield ImageSource(str(path), digest_of(raw), (Image(raw, config, layers),))


def write_archive(path: Path, image: Image, tag: str | None = None) -> None:
    """Write an image whose top layer is the added one. Only that layer is held in memory."""
    write_new(path, _archive_blocks(image, tag))


def _member(tar: tarfile.TarFile, name: str) -> IO[bytes]:
    for spelling in (name, f"./{name}"):
        with contextlib.suppress(KeyError):
            if stream := tar.extractfile(spelling):
                return stream
    raise MarkertraceError(f"{tar.name!s} has no {name}. {_SAVE}")


def _document(tar: tarfile.TarFile, name: str) -> bytes:
    return _member(tar, name).read(MAX_SMALL_FILE_BYTES)


def _archive_blocks(image: Image, tag: str | None) -> Iterator[bytes]:
    names = [f"{layer.diff_id.removeprefix('sha256:')}.tar" for layer in image.layers]
    base_layers = dict(zip(names[:-1], image.layers[:-1], strict=True))  # one that repeats is stored once
    compressed = False
    for name, layer in base_layers.items():
        with layer.open() as stream:
            compressed = is_gzip(stream)
            yield from _member_blocks(name, layer.size, stream)
    with image.layers[-1].open() as stream:
        # crane takes every layer of an archive to be stored as the first one is.
        added = gzip.compress(stream.read(), mtime=0) if compressed else stream.read()
    config = f"{image.id.removeprefix('sha256:')}.json"
    manifest = json.dumps([{"Config": config, "RepoTags": [tag] if tag else [], "Layers": names}]).encode()
    for name, content in ((names[-1], added), (config, image.raw_config), ("manifest.json", manifest)):
        yield from _member_blocks(name, len(content), io.BytesIO(content))
    yield bytes(2 * tarfile.BLOCKSIZE)


def _member_blocks(name: str, size: int, stream: IO[bytes]) -> Iterator[bytes]:
    header = tarfile.TarInfo(name)
    header.size = size
    yield header.tobuf()
    yield from iter(lambda: stream.read(1 << 20), b"")
    yield bytes(-size % tarfile.BLOCKSIZE)
