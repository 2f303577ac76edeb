"""Files, folders and standard input as blocks of whole lines: unpacked, in UTF-8, and hashed as they are stored."""

from __future__ import annotations

import codecs
import contextlib
import hashlib
import importlib
import io
import os
import re
import stat
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from types import ModuleType
from typing import BinaryIO, NamedTuple

from markertrace.errors import MarkertraceError

BLOCK = 1 << 20
#: A managed log command returns a whole log as one line.
MAX_LINE = 256 << 20
MAX_UNZIPPED = 256 << 30
#: Logs shrink some tens of times. Past the allowance, a higher ratio is refused at once.
MAX_RATIO, RATIO_ALLOWANCE = 500, 64 << 20
STDIN = "-"

PathLike = str | os.PathLike[str]
#: Sees each chunk of a file as it is read, to hash it or to show progress.
OnChunk = Callable[[bytes], object]


def ignore(chunk: bytes) -> None:
    """An OnChunk for callers that need neither."""


class _Compression(NamedTuple):
    called: str
    command: str
    magic: bytes
    suffix: str
    module: str  # imported only when needed, as Python can be built without it


_COMPRESSIONS = (
    _Compression("a gzip file", "gzip -d", b"\x1f\x8b", ".gz", "gzip"),
    _Compression("an xz file", "xz -d", b"\xfd7zXZ\0", ".xz", "lzma"),
    _Compression("a bzip2 file", "bzip2 -d", b"BZh", ".bz2", "bz2"),
)
COMPRESSED_SUFFIXES = tuple(compression.suffix for compression in _COMPRESSIONS)


class Digest:
    """Hashes chunks on their way to another OnChunk."""

    def __init__(self, on_chunk: OnChunk) -> None:
        self._on_chunk = on_chunk
        self._sha256 = hashlib.sha256()

    def update(self, chunk: bytes) -> None:
        self._sha256.update(chunk)
        self._on_chunk(chunk)

    def hexdigest(self) -> str:
        return self._sha256.hexdigest()


class PastLimit(Exception):
    """Reading stopped at one of the stated limits."""

    def __str__(self) -> str:
        return f"{self.args[0]}. Check that it is the right file, or split it."


class InMemory(NamedTuple):
    """Stands in for a file. Messages call it by `name`."""

    name: str
    content: bytes


Input = PathLike | InMemory
Inputs = Input | Iterable[Input]


class Source(NamedTuple):
    """One file to be read."""

    path: str
    size: int | None  # fixed when it is listed, so that a growing log is hashed and read to the same point
    in_folder: bool = False
    content: bytes | None = None

    @property
    def is_stdin(self) -> bool:
        return self.path == STDIN and self.content is None

    @property
    def name(self) -> str:
        return "standard input" if self.is_stdin else os.path.basename(self.path)


def expand(inputs: Inputs | None) -> list[Source]:
    """One input or several. A folder stands for the files under it, in natural order, less the hidden ones."""
    if inputs is None:
        return []
    if isinstance(inputs, (str, bytes, os.PathLike, InMemory)):
        inputs = [inputs]
    return [source for each in inputs for source in _sources_of(each)]


def _sources_of(given: Input) -> list[Source]:
    if isinstance(given, InMemory):
        return [Source(given.name, len(given.content), content=given.content)]
    path = os.fsdecode(given)
    if path == STDIN:
        return [Source(path, None)]
    try:
        return _listing(path)
    except OSError as error:
        raise MarkertraceError(f"Cannot read {error.filename}: {error.strerror}. Check the path.") from None


def _listing(path: str, in_folder: bool = False) -> list[Source]:
    if in_folder and not os.path.exists(path):
        return []
    facts = os.stat(path)
    if not stat.S_ISDIR(facts.st_mode):
        return [Source(path, facts.st_size if stat.S_ISREG(facts.st_mode) else None, in_folder)]
    with os.scandir(path) as entries:
        wanted = list(filter(_is_listed, entries))
    wanted.sort(key=lambda entry: _natural(entry.name))
    return [source for entry in wanted for source in _listing(entry.path, in_folder=True)]


def _is_listed(entry: os.DirEntry[str]) -> bool:
    return not entry.name.startswith(".") and (entry.is_file() or entry.is_dir(follow_symlinks=False))


def _natural(name: str) -> tuple[str, str]:
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(24), name), name


def stored_bytes(source: Source, on_chunk: OnChunk) -> Iterator[bytes]:
    left = sys.maxsize if source.size is None else source.size
    with naming_errors(source), _open(source) as file:
        while left and (chunk := file.read(min(BLOCK, left))):
            left -= len(chunk)
            on_chunk(chunk)
            yield chunk


@contextlib.contextmanager
def naming_errors(source: Source) -> Iterator[None]:
    """For a block that opens and reads the source."""
    try:
        yield
    except OSError as error:
        if source.in_folder and isinstance(error, FileNotFoundError):
            return  # a live server's size cap has removed it since it was listed
        raise MarkertraceError(f"Cannot read {source.path}: {error.strerror}. Check the path.") from None


def _open(source: Source) -> BinaryIO:
    if source.content is not None:
        return io.BytesIO(source.content)
    if source.is_stdin:
        return open(0, "rb", closefd=False)
    return open(source.path, "rb")


def blocks(source: Source, on_chunk: OnChunk, damaged: Callable[[str], object]) -> Iterator[bytes]:
    """Every block ends with a newline. `damaged` hears of a compressed file that breaks off."""
    head, chunks = _peek(stored_bytes(source, on_chunk))
    if compression := next((each for each in _COMPRESSIONS if head.startswith(each.magic)), None):
        head, chunks = _peek(_unzipped(chunks, compression, source.name, damaged))
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        chunks = (text.encode() for text in codecs.iterdecode(chunks, "utf-16", "replace"))
    elif head.startswith(codecs.BOM_UTF8):
        chunks = chain([next(chunks).removeprefix(codecs.BOM_UTF8)], chunks)
    yield from _in_whole_lines(chunks, source.name)


def is_read_as_stored(head: bytes) -> bool:
    """Whether `blocks` leaves the bytes of a file that begins so as they are."""
    marks = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF8
    return not head.startswith((*marks, *(compression.magic for compression in _COMPRESSIONS)))


def line_too_long(name: str) -> PastLimit:
    return PastLimit(f"{name} has a line longer than the limit of {MAX_LINE >> 20} MiB")


def _in_whole_lines(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    unfinished: list[bytes] = []  # the start of a line whose end has not come yet
    held = 0
    for chunk in chunks:
        end = chunk.rfind(b"\n") + 1
        rest_of_line = chunk.find(b"\n") if end else len(chunk)
        if held + rest_of_line > MAX_LINE:
            raise line_too_long(name)
        if end:
            yield b"".join([*unfinished, memoryview(chunk)[:end]])
            unfinished, held = [], 0
        unfinished.append(chunk[end:])
        held += len(chunk) - end
    if held:
        yield b"".join([*unfinished, b"\n"])


def _peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    head = next(filter(None, chunks), b"")
    return head, chain([head], chunks)


def _unzipped(
    chunks: Iterator[bytes], compression: _Compression, name: str, damaged: Callable[[str], object]
) -> Iterator[bytes]:
    module = _module_for(compression, name)
    stream, produced = _ChunkReader(chunks), 0
    held: list[bytes] = []  # while the ratio is suspect, so that a bomb is refused before any of it is parsed
    try:
        with module.open(stream) as file:
            while chunk := file.read1(BLOCK):
                produced += len(chunk)
                if produced > min(MAX_UNZIPPED, max(RATIO_ALLOWANCE, MAX_RATIO * stream.consumed)):
                    limits = f"{MAX_RATIO} times its size or {MAX_UNZIPPED >> 30} GiB"
                    raise PastLimit(f"{name} unzips to more than the limit of {limits}")
                held.append(chunk)
                if produced <= MAX_RATIO * stream.consumed:
                    yield from held
                    held = []
    except (EOFError, OSError, zlib.error, getattr(module, "LZMAError", OSError)):
        damaged(f"{name} is {compression.called} that is cut or damaged after {produced} bytes. Copy it again.")
        for _ in chunks:  # the hash covers the rest too
            pass
    yield from held


def _module_for(compression: _Compression, name: str) -> ModuleType:
    try:
        return importlib.import_module(compression.module)
    except ImportError:
        raise MarkertraceError(
            f"This Python has no {compression.module} module to read {name}. Run `{compression.command}` on it."
        ) from None


class _ChunkReader(io.RawIOBase):
    """Chunks as a file, so that they can be unpacked while they are hashed."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._current = chunks, io.BytesIO()
        self.consumed = 0

    def read(self, size: int | None = -1, /) -> bytes:
        data = self._current.read(size)
        if size and len(data) < size:
            self._current = io.BytesIO(next(self._chunks, b""))
            data += self._current.read(size - len(data))
        self.consumed += len(data)
        return data
