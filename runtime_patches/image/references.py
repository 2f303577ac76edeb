"""The ways to name an image, and which of them pin it."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from markertrace.errors import MarkertraceError, Refused
from markertrace.text import shorten

_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"(?P<repository>(?:[A-Za-z0-9][A-Za-z0-9.-]*(?::\d+)?/)?{_PART}(?:/{_PART})*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
_IMAGE_ID = re.compile(r"(?:sha256:)?([0-9a-f]{12,64})")
_ARCHIVES = (".tar", ".tar.gz", ".tgz")
_MAX_REFERENCE = 512
_MAX_FILE_NAME = 255


@dataclass(frozen=True)
class Remote:
    """An image in a registry."""

    repository: str
    tag: str | None = None
    digest: str | None = None

    def at(self, digest: str) -> Remote:
        return Remote(self.repository, digest=digest)

    def __str__(self) -> str:
        return f"{self.repository}@{self.digest}" if self.digest else f"{self.repository}:{self.tag or 'latest'}"


@dataclass(frozen=True)
class LocalId:
    """An image in the local engine."""

    hex: str

    def __str__(self) -> str:
        return f"sha256:{self.hex}" if len(self.hex) == 64 else self.hex


Reference = Remote | LocalId | Path


def names_an_image(text: str) -> bool:
    """Whether an argument that may also be a wheel or a folder is an image."""
    if text.endswith(_ARCHIVES):
        return True
    is_pinned = "sha256:" in text or _IMAGE_ID.fullmatch(text)
    is_tagged = ":" in text and _REFERENCE.fullmatch(text[:_MAX_REFERENCE])
    return bool(is_pinned or is_tagged) and not Path(text).exists()


def parse(text: str) -> Reference:
    if found := _IMAGE_ID.fullmatch(text):
        return LocalId(found[1])
    if len(text) <= _MAX_FILE_NAME and (Path(text).is_file() or text.endswith(_ARCHIVES)):
        if not Path(text).is_file():
            raise MarkertraceError(f"There is no file {text}. Write it with `docker save IMAGE -o FILE.tar`.")
        return Path(text)
    return _remote(text, "Give REPO@sha256:DIGEST with all 64 digits, a local image id, or a `docker save` archive.")


def parse_base(text: str) -> Reference:
    base = parse(text)
    if isinstance(base, Remote) and base.digest is None:
        tag = shlex.quote(text)
        raise Refused(
            f"The base {text} is a tag, and a tag can move. Get its digest with `crane digest {tag}` and pass "
            f"{base.repository}@sha256:... instead. For an image that is only on this machine, pass the id from "
            f"`docker image inspect --format '{{{{.Id}}}}' {tag}`."
        )
    return base


def parse_destination(text: str) -> Remote | Path:
    if text.endswith(".tar"):
        return Path(text)
    way_out = "Give --to REPO:TAG, or FILE.tar for an archive."
    destination = _remote(text, way_out)
    if destination.digest or not destination.tag:
        raise MarkertraceError(f"{text} cannot name the result. {way_out}")
    return destination


def _remote(text: str, way_out: str) -> Remote:
    found = _REFERENCE.fullmatch(text) if len(text) <= _MAX_REFERENCE else None
    if found is None:
        raise MarkertraceError(f"{shorten(text)!r} does not name an image. {way_out}")
    return Remote(**found.groupdict())
