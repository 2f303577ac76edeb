"""An image, wherever it is kept: its configuration, and layers that are read only on demand."""

from __future__ import annotations

import contextlib
import gzip
import hashlib
import io
import json
import posixpath
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Annotated, Any, TypeVar, cast

import msgspec

from markertrace.errors import MarkertraceError, Refused
from markertrace.runtime_patches.builds.files import sha256
from markertrace.runtime_patches.image.programs import Program
from markertrace.runtime_patches.image.progress import showing_progress

Digest = Annotated[str, msgspec.Meta(pattern=r"\Asha256:[0-9a-f]{64}\Z")]
_Word = Annotated[str, msgspec.Meta(pattern=r"\A[\w.-]{0,40}\Z")]
Document = TypeVar("Document")

_CHUNK = 1 << 20
GZIP, ZSTD, PLAIN = "gzip", "zstd", "plain tar"
_MAGIC = {GZIP: b"\x1f\x8b", ZSTD: b"\x28\xb5\x2f\xfd"}


class RootFs(msgspec.Struct):
    diff_ids: list[Digest]


class ImageConfig(msgspec.Struct):
    rootfs: RootFs
    os: _Word = ""
    architecture: _Word = ""
    variant: _Word = ""
    config: dict[str, Any] | None = None


@dataclass(frozen=True)
class Layer:
    #: The digest of the uncompressed tar, as the configuration claims it.
    diff_id: str
    #: The digest that a registry keeps it under.
    blob: str | None
    size: int
    open: Callable[[], contextlib.AbstractContextManager[IO[bytes]]]
    #: What a registry's manifest says that it is.
    media_type: str = ""


@dataclass(frozen=True)
class Image:
    raw_config: bytes
    config: ImageConfig
    layers: tuple[Layer, ...]
    #: The digest of its manifest, if it is in a registry.
    manifest: str | None = None

    @property
    def id(self) -> str:
        return digest_of(self.raw_config)

    @property
    def platform(self) -> str:
        return "/".join(filter(None, (self.config.os, self.config.architecture, self.config.variant)))

    @property
    def settings(self) -> dict[str, Any]:
        return self.config.config or {}

    @property
    def labels(self) -> dict[str, str]:
        return dict(self.settings.get("Labels") or {})

    def folders_in(self, variable: str) -> list[str]:
        """The folders that an environment variable such as PYTHONPATH lists, as Python resolves them."""
        assignments = (str(entry).partition("=") for entry in self.settings.get("Env") or ())
        environment = {name: value for name, _, value in assignments}
        listed = environment[variable].split(":") if environment.get(variable) else []
        here = str(self.settings.get("WorkingDir") or "")
        return [plain_path(posixpath.normpath(posixpath.join("/", here, folder))) for folder in listed]


@dataclass(frozen=True)
class ImageSource:
    """What a reference resolves to: one image, or one for each platform of an index."""

    name: str
    digest: str
    images: tuple[Image, ...]
    #: Docker's containerd store knows a local image by a manifest's digest, and not by its configuration's.
    other_ids: tuple[str, ...] = ()

    def choose(self, platforms: Sequence[str]) -> tuple[Image, ...]:
        """The images for these platforms, or all of them if none is named."""

        def fits(image: Image, platform: str) -> bool:
            return f"{image.platform}/".startswith(f"{platform}/")

        for platform in platforms:
            if not any(fits(image, platform) for image in self.images):
                offered = ", ".join(image.platform for image in self.images)
                raise MarkertraceError(f"{self.name} has no image for {platform}. Choose --platform from {offered}.")
        return tuple(image for image in self.images if not platforms or any(fits(image, p) for p in platforms))


def digest_of(content: bytes) -> str:
    return f"sha256:{sha256(content)}"


def decode(content: bytes, kind: type[Document], what: str) -> Document:
    try:
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise MarkertraceError(f"{what} cannot be read: {error}. Check that it names a container image.") from None


def decode_config(content: bytes, layers: int, name: str) -> ImageConfig:
    config = decode(content, ImageConfig, f"The configuration of {name}")
    if len(config.rootfs.diff_ids) != layers:
        raise Refused(
            f"{name} has {layers} layers, but its configuration lists {len(config.rootfs.diff_ids)}. "
            "It was damaged or edited: get it again."
        )
    return config


def with_layer(image: Image, tar: bytes, labels: dict[str, str]) -> Image:
    document = json.loads(image.raw_config)
    document["config"] = {**image.settings, "Labels": {**image.labels, **labels}}
    document["rootfs"]["diff_ids"].append(digest_of(tar))
    if document.get("history"):
        document["history"].append({"created_by": "markertrace image build"})
    raw = json.dumps(document, sort_keys=True, separators=(",", ":")).encode()
    layer = Layer(digest_of(tar), None, len(tar), lambda: io.BytesIO(tar))
    return Image(raw, msgspec.json.decode(raw, type=ImageConfig), (*image.layers, layer))


class _HashingReader(io.RawIOBase):
    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream
        self.hash = hashlib.sha256()
        self.size = 0

    def read(self, size: int = -1) -> bytes:
        chunk = self.stream.read(size)
        self.hash.update(chunk)
        self.size += len(chunk)
        return chunk


def compression_of(raw: IO[bytes]) -> str:
    start = cast(io.BufferedReader, raw).peek(4)
    return next((name for name, magic in _MAGIC.items() if start.startswith(magic)), PLAIN)


def _drain(stream: IO[bytes] | _HashingReader) -> None:
    while stream.read(_CHUNK):
        pass


@contextlib.contextmanager
def uncompressed(raw: IO[bytes]) -> Iterator[IO[bytes]]:
    if compression_of(raw) == GZIP:
        yield cast(IO[bytes], gzip.GzipFile(fileobj=raw))
        return
    if compression_of(raw) == PLAIN:
        yield raw
        return
    with tempfile.NamedTemporaryFile(prefix="markertrace-") as copy:
        shutil.copyfileobj(raw, copy)
        copy.flush()
        with Program("zstd", "Install it: this image has layers that need it.").stream("-dc", copy.name) as tar:
            yield tar


@contextlib.contextmanager
def _verified(layer: Layer, check_media_type: bool = False) -> Iterator[IO[bytes]]:
    """The uncompressed layer. On the way out, raises Refused unless it was the one that the image claims."""
    stream = _HashingReader(io.BytesIO())

    def progress() -> str:
        return f"Reading the layer {layer.diff_id:.19}, of {layer.size >> 20:,} MiB: {stream.size >> 20:,} MiB unpacked"

    with showing_progress(progress), layer.open() as raw:
        compression = compression_of(raw)
        try:
            with uncompressed(raw) as tar:
                stream = _HashingReader(tar)
                yield cast(IO[bytes], stream)
                _drain(stream)
            found = f"sha256:{stream.hash.hexdigest()}"
        except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
            found = f"unreadable ({error})"
            _drain(raw)
    if found != layer.diff_id:
        raise Refused(f"The layer {layer.diff_id} is really {found}. The image was damaged or edited: get it again.")
    stated = next((name for name in _MAGIC if layer.media_type.endswith(name)), PLAIN)
    if check_media_type and layer.media_type and stated != compression:
        raise Refused(f"The layer {layer.diff_id} is labelled {stated} and is {compression}. Build the image again.")


def verify(layer: Layer) -> None:
    """Raises Refused unless the layer has the content and the compression that the image claims."""
    with _verified(layer, check_media_type=True):
        pass


def layer_members(layer: Layer) -> Iterator[tuple[str, tarfile.TarInfo, tarfile.TarFile]]:
    """Streams a layer's members with their plain paths. Nothing is unpacked to disk."""
    with _verified(layer) as stream, tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as tar:
        for member in tar:
            yield plain_path(member.name), member, tar


def plain_path(name: str) -> str:
    """`./usr//lib/` and `/usr/lib` both become `usr/lib`."""
    return "/".join(part for part in name.split("/") if part not in ("", "."))
