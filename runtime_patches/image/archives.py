"""Images in the archives that `docker save` writes and `docker load` reads."""

from __future__ import annotations

import contextlib
import functools
import gzip
import io
import json
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgspec

from markertrace.errors import MarkertraceError
from markertrace.files import MAX_SMALL_FILE_BYTES, write_new
from markertrace.runtime_patches.image.images import (
    GZIP,
    PLAIN,
    Digest,
    Image,
    ImageSource,
    Layer,
    compression_of,
    decode,
    decode_config,
    digest_of,
    uncompressed,
)
from markertrace.runtime_patches.image.progress import showing_progress

_SAVE = "Write it with `docker save IMAGE -o FILE.tar`, for one image."


class _SavedImage(msgspec.Struct, rename="pascal"):
    config: str
    layers: list[str]


class _Link(msgspec.Struct):
    digest: Digest


class _OciNode(msgspec.Struct):
    """An index, or an image's manifest."""

    manifests: list[_Link] = []
    config: _Link | None = None


@contextlib.contextmanager
def open_archive(path: Path) -> Iterator[ImageSource]:
    """Open an archive. It is pinned by its image id, which covers the configuration and so every layer."""
    with contextlib.ExitStack() as stack:
        try:
            tar = stack.enter_context(tarfile.open(path, fileobj=stack.enter_context(_unpacked(path))))
            tar.getmembers()
        except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile):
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
        yield ImageSource(str(path), digest_of(raw), (Image(raw, config, layers),), _manifest_ids(tar, digest_of(raw)))


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[IO[bytes]]:
    """Layers are read out of order, and gzip would start again from the beginning for each."""
    with path.open("rb") as raw:
        if compression_of(raw) == PLAIN:
            yield raw
            return
        with tempfile.TemporaryFile() as copy:
            with showing_progress(lambda: f"Unpacking {path}"), uncompressed(raw) as tar:
                shutil.copyfileobj(tar, copy)
            copy.seek(0)
            yield copy


def _manifest_ids(tar: tarfile.TarFile, image_id: str) -> tuple[str, ...]:
    """Since Docker 25 an archive has an OCI index too. These are its entries that lead to this very image."""

    def leads_to_the_image(digest: str) -> bool:
        try:
            raw = _document(tar, f"blobs/{digest.replace(':', '/')}")
            node = decode(raw, _OciNode, digest)
        except MarkertraceError:  # the other platforms of an index are not saved
            return False
        is_the_images = node.config is not None and node.config.digest == image_id
        below = (leads_to_the_image(each.digest) for each in node.manifests)
        return digest_of(raw) == digest and (is_the_images or any(below))

    if not {"index.json", "./index.json"}.intersection(tar.getnames()):
        return ()
    index = decode(_document(tar, "index.json"), _OciNode, f"index.json in {tar.name!s}")
    return tuple(each.digest for each in index.manifests if leads_to_the_image(each.digest))


def write_archive(path: Path, image: Image, tag: str | None = None) -> None:
    """Write an image whose top layer is the added one. Only that layer is held in memory."""
    with showing_progress(lambda: f"Copying the base's {len(image.layers) - 1} layers into an archive"):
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
    # crane takes every layer of an archive to be stored as the first one is, and takes zstd for gzip.
    as_gzip = False
    for number, (name, layer) in enumerate(base_layers.items()):
        with layer.open() as stream:
            if number == 0:
                as_gzip = compression_of(stream) != PLAIN
            if compression_of(stream) == (GZIP if as_gzip else PLAIN):
                yield from _member_blocks(name, layer.size, stream)
            else:
                yield from _converted_blocks(name, stream, as_gzip)
    with image.layers[-1].open() as stream:
        added = gzip.compress(stream.read(), mtime=0) if as_gzip else stream.read()
    config = f"{image.id.removeprefix('sha256:')}.json"
    manifest = json.dumps([{"Config": config, "RepoTags": [tag] if tag else [], "Layers": names}]).encode()
    for name, content in ((names[-1], added), (config, image.raw_config), ("manifest.json", manifest)):
        yield from _member_blocks(name, len(content), io.BytesIO(content))
    yield bytes(2 * tarfile.BLOCKSIZE)


def _converted_blocks(name: str, raw: IO[bytes], as_gzip: bool) -> Iterator[bytes]:
    """By way of a file, as a member's size comes before its content."""
    with tempfile.TemporaryFile() as copy:
        packer = gzip.GzipFile("", "wb", compresslevel=1, fileobj=copy, mtime=0) if as_gzip else None
        with uncompressed(raw) as tar, packer or contextlib.nullcontext():
            shutil.copyfileobj(tar, packer or copy)
        size = copy.tell()
        copy.seek(0)
        yield from _member_blocks(name, size, copy)


def _member_blocks(name: str, size: int, stream: IO[bytes]) -> Iterator[bytes]:
    header = tarfile.TarInfo(name)
    header.size = size
    yield header.tobuf()
    yield from iter(lambda: stream.read(1 << 20), b"")
    yield bytes(-size % tarfile.BLOCKSIZE)
