"""The lines of our trace format. docs/reference/format.md describes each kind.

MARKERTRACE/1 <process> <sequence> <kind> <request> <serial> <piece> <json> <checksum>
"""

from __future__ import annotations

import hashlib
import sys
import zlib
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

SENTINEL = b"MARKERTRACE/"
VERSION = 1
#: The format's name in receipts and journals.
NATIVE = f"markertrace/{VERSION}"
PREFIX = b"%s%d " % (SENTINEL, VERSION)
#: The server's records have the same fields under a sentinel of their own, which the first release does not look for.
SERVER_SENTINEL = b"MARKERTRACE-API/"
SERVER_PREFIX = b"%s%d " % (SERVER_SENTINEL, VERSION)
SENTINELS = (SENTINEL, SERVER_SENTINEL)
#: With its newline. Pipes, Slurm and container runtimes all carry this much in one piece.
MAX_LINE = 899
#: vLLM accepts any budget, and the worker clamps it to this.
LARGEST_BUDGET = 2**31 - 1
#: In place of a request's name, on records about the whole process.
NO_REQUEST = "-"
#: Ends the kind of a record whose JSON goes on in the next piece.
CONTINUED = "+"
#: The kinds of record that have NO_REQUEST for a name. `markertrace show` looks for these alone.
PROCESS_KINDS = ("header", "selftest", "dropped")

# What one rank saw of the row that a token was committed from.
STORED = "F"  # the budget kernel ran and stored to the row
DECLINED = "L"  # it was launched, and left the row alone
SKIPPED = "S"  # it was not launched, because no request in the batch had a budget
BYPASSED = "B"  # it was not launched, although a request in the batch had a budget
UNSEEN = "N"  # this rank did not sample the row
OBSERVATIONS = STORED + DECLINED + SKIPPED + BYPASSED + UNSEEN

# Ray takes lines that differ only in words with digits for repeats, so the checksum has none.
_LETTERS = bytes.maketrans(b"0123456789abcdef", b"abcdefghijklmnop")
_FIELDS, _PIECE_FIELD = 8, 6
_SUFFIX = len(b" abcdefgh\n")
#: Always allowed for, so that a repeated header is cut at the same places and its pieces are exact repeats.
_SEQUENCE_DIGITS = 14
_SURELY_FITS = MAX_LINE - _SUFFIX - _SEQUENCE_DIGITS


class Record(NamedTuple):
    """One line. `process` is `<engine>.<rank>.<nonce>`; `piece` counts the lines of one request on one rank."""

    process: str
    sequence: int
    kind: str
    request: str
    serial: int
    piece: int
    body: bytes

    @property
    def rank(self) -> int:
        return int(self.process.split(".")[1])

    def line(self) -> bytes:
        return seal(PREFIX + _envelope(*self[:6]) + self.body)


def checksum(text: bytes) -> bytes:
    return (b"%08x" % zlib.crc32(text)).translate(_LETTERS)


def seal(text: bytes) -> bytes:
    return b"%s %s\n" % (text, checksum(text))


def _envelope(process: str, sequence: int, kind: str, request: str, serial: int, piece: int) -> bytes:
    return f"{process} {sequence} {kind} {request} {serial} {piece} ".encode()


def lines(
    process: str, sequence: int, kind: str, request: str, serial: int, piece: int, body: bytes, prefix: bytes = PREFIX
) -> list[bytes]:
    """A record as sealed lines. Each line takes the next sequence number and the next piece number."""
    text = prefix + f"{process} {sequence} {kind} {request} {serial} {piece} ".encode() + body
    if len(text) <= _SURELY_FITS:
        return [b"%s %s\n" % (text, (b"%08x" % zlib.crc32(text)).translate(_LETTERS))]  # inlined: the writer's hot path
    done = []
    while True:
        envelope = prefix + _envelope(process, sequence, kind, request, serial, piece)
        room = MAX_LINE - len(envelope) - _SUFFIX - (_SEQUENCE_DIGITS - len(str(sequence)))
        if len(body) <= room:
            done.append(seal(envelope + body))
            return done
        room -= len(CONTINUED)
        continued = prefix + _envelope(process, sequence, kind + CONTINUED, request, serial, piece)
        done.append(seal(continued + body[:room]))
        body, sequence, piece = body[room:], sequence + 1, piece + 1


def is_sealed(line: bytes) -> bool:
    """Whether a line, without its newline, ends with its own checksum."""
    text, _, stated = line.rpartition(b" ")
    return stated == checksum(text)


def split(line: bytes, prefix: bytes = PREFIX) -> list[bytes] | None:
    """The fields of a line before its checksum, undecoded, or None if it is damaged or in another format."""
    text, _, stated = line.rpartition(b" ")
    fields = text.split(b" ", _FIELDS - 1)
    is_ours = len(fields) == _FIELDS and text.startswith(prefix) and stated == checksum(text)
    if is_ours and fields[_PIECE_FIELD].isdigit() and len(fields[_PIECE_FIELD]) <= _SEQUENCE_DIGITS:
        return fields
    return None


def parse(line: bytes, prefix: bytes = PREFIX) -> Record | None:
    """The record in a line that starts at the sentinel, or None if the line is damaged."""
    fields = split(line.rstrip(), prefix)
    if fields is None:
        return None
    _, process, sequence, kind, request, serial, piece, body = fields
    try:
        return Record(process.decode(), int(sequence), kind.decode(), request.decode(), int(serial), int(piece), body)
    except ValueError:
        return None


def pack_tokens(tokens: Sequence[int]) -> bytes:
    packed = array("I", tokens)
    if sys.byteorder == "big":
        packed.byteswap()
    return packed.tobytes()


def prompt_digest(packed: bytes) -> str:
    return hashlib.sha256(packed).hexdigest()[:32]


def digest_of(tokens: Sequence[int]) -> str:
    return prompt_digest(pack_tokens(tokens))


def occurrences(tokens: Sequence[int], marker: Sequence[int]) -> Iterator[int]:
    """Every index at which `marker` starts, overlaps included."""
    wanted, at = list(marker), -1
    while True:
        try:
            at = tokens.index(wanted[0], at + 1)
        except ValueError:
            return
        if list(tokens[at : at + len(wanted)]) == wanted:
            yield at
