"""Images in a registry, through crane, which knows the user's logins and needs no engine."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

import msgspec

from markertrace.errors import MarkertraceError, Refused
from markertrace.runtime_patches.image.images import Digest, Image, ImageSource, Layer, decode, decode_config, digest_of
from markertrace.runtime_patches.image.programs import Program, ProgramFailed
from markertrace.runtime_patches.image.progress import showing_progress
from markertrace.runtime_patches.image.references import Remote

_ABSENT = ("MANIFEST_UNKNOWN", "NAME_UNKNOWN", "NOT_FOUND", "404 Not Found")
_WHY_SLOW = "From another registry every layer of the base is copied, for each platform; --platform picks one"


class _ManifestPlatform(msgspec.Struct):
    os: str = ""


class _Descriptor(msgspec.Struct):
    digest: Digest
    size: int
    media_type: str = msgspec.field(default="", name="mediaType")
    platform: _ManifestPlatform | None = None


class _Manifest(msgspec.Struct):
    config: _Descriptor | None = None
    layers: list[_Descriptor] = []
    manifests: list[_Descriptor] | None = None


class Registry:
    def __init__(self, *, insecure: bool = False) -> None:
        install = "Install it from the go-containerregistry project or conda-forge, or start from an archive."
        self._crane = Program("crane", install, ("--insecure",) if insecure else ())

    def open(self, reference: Remote) -> ImageSource:
        pinned, manifest = self._manifest(reference)
        assert pinned.digest is not None
        if manifest.manifests is None:
            return ImageSource(str(pinned), pinned.digest, (self._image(pinned, manifest),))
        # BuildKit lists provenance as images for the platform unknown/unknown. No engine runs them.
        children = [child for child in manifest.manifests if child.platform != _ManifestPlatform("unknown")]
        if not children:
            raise MarkertraceError(f"{reference} is an index of no images. Check the digest.")
        images = tuple(self._image(*self._manifest(pinned.at(child.digest))) for child in children)
        return ImageSource(str(pinned), pinned.digest, images)

    def append(self, base: Remote, layer: Path, labels: Mapping[str, str], repository: str) -> Remote:
        """Push the base with one more layer, by digest. Within one registry, the base's layers are not sent again."""
        flags = [f"--label={key}={value}" for key, value in labels.items()]
        with showing_progress(lambda: f"Pushing to {repository}. {_WHY_SLOW}"):
            pushed = self._crane.run("mutate", str(base), f"--append={layer}", *flags, f"--repo={repository}")
        return Remote(repository, digest=pushed.decode().strip().rpartition("@")[2])

    def tag(self, images: Sequence[Remote], tag: Remote, *, as_index: bool) -> None:
        """Give a tag to images that were pushed by digest."""
        if self._holds(tag, [self.open(image).images[0].id for image in images]):
            return
        if as_index:
            self._crane.run("index", "append", *(f"--manifest={image}" for image in images), f"--tag={tag}")
        else:
            self._crane.run("tag", str(images[0]), str(tag.tag))

    def push(self, archive: Path, image_id: str, tag: Remote) -> None:
        if not self._holds(tag, [image_id]):
            with showing_progress(lambda: f"Pushing {archive.stat().st_size >> 20:,} MiB to {tag}"):
                self._crane.run("push", str(archive), str(tag))

    def _holds(self, tag: Remote, image_ids: Sequence[str]) -> bool:
        """Whether `tag` names these images already. Refuses to move a tag that names others."""
        try:
            present = self.open(tag)
        except ProgramFailed as error:
            if any(word in str(error) for word in _ABSENT):
                return False
            raise
        if [image.id for image in present.images] != list(image_ids):
            raise MarkertraceError(
                f"{tag} already names another image, {present.digest}, and a tag is never moved. Choose a new --to."
            )
        return True

    def _manifest(self, reference: Remote) -> tuple[Remote, _Manifest]:
        raw = self._crane.run("manifest", str(reference))
        if reference.digest not in (None, digest_of(raw)):
            raise Refused(f"The registry answered {reference} with {digest_of(raw)}. Do not trust it.")
        return reference.at(digest_of(raw)), decode(raw, _Manifest, f"The manifest of {reference}")

    def _image(self, reference: Remote, manifest: _Manifest) -> Image:
        if manifest.config is None:
            raise MarkertraceError(f"{reference} is not a runnable image. Give the digest of one, or of their index.")
        raw = self._crane.run("blob", str(reference.at(manifest.config.digest)))
        config = decode_config(raw, len(manifest.layers), str(reference))
        layers = tuple(
            Layer(diff_id, blob.digest, blob.size, functools.partial(self._blob, reference, blob), blob.media_type)
            for diff_id, blob in zip(config.rootfs.diff_ids, manifest.layers, strict=True)
        )
        return Image(raw, config, layers, reference.digest)

    def _blob(self, reference: Remote, blob: _Descriptor) -> AbstractContextManager[IO[bytes]]:
        return self._crane.stream("blob", str(reference.at(blob.digest)))
