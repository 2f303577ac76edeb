"""Finds trace lines in a log, whatever carried them: prefixes, colours, JSON, CSV and lines cut into pieces."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from markertrace.analyzers.inputs import quoting, record_bounds, sources
from markertrace.analyzers.inputs.record_bounds import IN_EVERY_SENTINEL
from markertrace.analyzers.inputs.sources import OnChunk, PastLimit, Source
from markertrace.format import records
from markertrace.format.anvil import ANVIL_SENTINEL

_SLURM_PIECE = 1024
#: Docker cuts at 16 KiB. A character that it cuts in two grows by a few bytes.
_DOCKER_PIECE = range(16384, 16400)
_MAX_WRAPPERS = 8

_COLOUR = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_RAY_REPEATS = re.compile(rb" \[repeated [0-9]+x across cluster\].*")
_CRI = re.compile(rb"[0-9]{4}-[0-9-]+T\S+ (stdout|stderr) ([PF])(?: |\r?$)")
_SLURM = re.compile(rb"(?:P[0-9]{1,3} )? *[0-9]{1,7}: ")  # P and a number come first in a heterogeneous job
_JOURNAL = re.compile(rb'(?:\w{3} [ 0-9][0-9] [0-9:.]{8,}|[0-9-]{10}T\S+) \S+ \S+: |\{.*"MESSAGE"')
_DOCKER = re.compile(rb'\{ ?"(?:log|stream|time)" ?:')
#: These carriers can cut a sentinel in two, or spell it in numbers.
_MAY_HIDE_A_SENTINEL = re.compile(b"|".join(carrier.pattern for carrier in (_CRI, _SLURM, _JOURNAL, _DOCKER)))
_SENTINELS = (*records.SENTINELS, ANVIL_SENTINEL)
_PLAIN_LINE_STARTS = (*records.SENTINELS, b"ANVIL_", b"(", b"\n")
_DOCKER_NEWLINE = re.compile(rb'\\n\\*+", ?\\*+"stream')
_JOURNAL_BYTES = re.compile(rb'"MESSAGE" ?: ?(\[[0-9, ]+\])')
_JOURNAL_BURST = re.compile(rb"Suppressed [0-9]+ messages")
_JOURNAL_BLOB = re.compile(rb'"MESSAGE" ?: ?null')
_JOURNAL_PRETTY = re.compile(rb'\n\s{1,8}"__CURSOR" ?:')

_RAY_LOSS = "Ray merged lines of {} that it took for repeats. Set RAY_DEDUP_LOGS=0."
_BURST_LOSS = "journald dropped a burst of {}. Set LogRateLimitIntervalSec=0 in the unit."
_BLOB_LOSS = "journalctl hid long or coloured lines of {}. Export it with --all."
_PRETTY_LOSS = "journalctl's json-pretty form, as in {}, hides coloured lines. Export it with -o json --all."
_SLURM_LOSS = "Slurm's labels may have cut lines of {}, as they do under srun -u. Leave -u out, or set MARKERTRACE_DIR."


class Carrier:
    """Reads one log. `losses` says where the carrier shows that it dropped lines, and which setting prevents it."""

    def __init__(self, source: Source) -> None:
        self._source = source
        #: The pieces so far of each line that a carrier cut, by its stream.
        self._pieces: dict[object, list[bytes]] = {}
        self._line_count = 0
        self._has_slurm_labels = False
        #: Whether its JSON entries keep a line's newline. Each block is searched for that once, and only if need be.
        self._keeps_newlines = False
        self._block_to_search = b""
        self.losses: list[str] = []
        self.head = b""

    def batches(self, on_chunk: OnChunk) -> Iterator[tuple[Sequence[int], list[bytes]]]:
        """Line numbers, and the trace lines found there, each from its sentinel on."""
        return self.batches_of(sources.blocks(self._source, on_chunk, self.losses.append))

    def batches_of(self, blocks: Iterable[bytes]) -> Iterator[tuple[Sequence[int], list[bytes]]]:
        """The same, for a caller that reads the log's blocks itself."""
        yield from map(self.batch_of, blocks)
        while self._pieces:  # the log ends inside a line
            _, pieces = self._pieces.popitem()
            lines = list(self._unwrap(b"".join(pieces), _MAX_WRAPPERS))
            yield [self._line_count] * len(lines), lines
        if _JOURNAL_PRETTY.search(self.head):
            self._note_loss(_PRETTY_LOSS)

    def batch_of(self, block: bytes, before: bytes = b"") -> tuple[Sequence[int], list[bytes]]:
        """The next block's batch. A line that its carrier cut, and that the block does not end, waits for the next.

        A short block may not show how its carrier ends lines. `before`, the log's bytes before it, then does.
        """
        self.head = self.head or block[: 1 << 16]
        first = self._line_count + 1
        if lines := _bare_records(block):
            self._line_count += len(lines)
            return range(first, first + len(lines)), lines
        self._line_count += block.count(b"\n")
        self._block_to_search = before + block
        numbers, lines = [], []
        for number, line in self._lines_worth_reading(block, first):
            for record in self._unwrap(line, 0):
                numbers.append(number)
                lines.append(record)
        self._block_to_search = b""
        return numbers, lines

    @property
    def is_inside_a_line(self) -> bool:
        return bool(self._pieces)

    def _lines_worth_reading(self, block: bytes, first_number: int) -> list[tuple[int, bytes]]:
        """Most of a server's log is not ours. Searching for the sentinel skips it, unless a carrier may hide one."""
        marked = _lines_with_a_sentinel(block, first_number)
        if not self._pieces and not _may_hide_a_sentinel(block, marked):
            return marked
        self._note_journald_losses(block)
        if not self._pieces and _all_lines_are_whole(block):
            return marked
        return list(enumerate(block.split(b"\n"), first_number))

    def _note_journald_losses(self, block: bytes) -> None:
        if b"Suppressed " in block and _JOURNAL_BURST.search(block):
            self._note_loss(_BURST_LOSS)
        if b" blob data]" in block or (b'"MESSAGE"' in block and _JOURNAL_BLOB.search(block)):
            self._note_loss(_BLOB_LOSS)

    def _unwrap(self, line: bytes, depth: int) -> Iterator[bytes]:
        """The trace lines in one line of the log. Wrappers nest, as in Docker's JSON inside a journal."""
        if depth < _MAX_WRAPPERS:
            # Even a line with no prefix may lie in a CSV cell that has several.
            inner = quoting.unquoted(line) if line.startswith(_SENTINELS) else self._payloads(line, depth)
            if inner is not None:
                for payload in inner:
                    for inner_line in payload.split(b"\n"):
                        yield from self._unwrap(inner_line, depth + 1)
                return
        if IN_EVERY_SENTINEL in line:
            yield from self._records(line)

    def _payloads(self, line: bytes, depth: int) -> list[bytes] | None:
        """What one layer of wrapping holds, or None if `line` is not wrapped."""
        if cri := _CRI.match(line):
            piece = line[cri.end() :].removesuffix(b"\r")
            return self._join((depth, cri[1]), piece, whole=cri[2] == b"F")
        if label := _SLURM.match(line):
            self._has_slurm_labels = True
            piece = line[label.end() :].removesuffix(b"\r")
            return self._join((depth, label[0]), piece, whole=len(piece) != _SLURM_PIECE)
        if line.startswith(b"{") and b'"log"' in line and type(entry := quoting.json_or_none(line)) is dict:
            text = entry.get("log")
            if type(text) is str and "stream" in entry:
                piece = text.encode(errors="replace")
                return self._join((depth, str(entry["stream"])), piece, whole=self._ends_a_line(entry, piece))
        if b'"MESSAGE"' in line and (numbers := _JOURNAL_BYTES.search(line)):
            return [bytes(number & 0xFF for number in quoting.json_or_none(numbers[1]) or ())]
        return quoting.unquoted(line)

    def _ends_a_line(self, entry: dict[str, Any], piece: bytes) -> bool:
        """Docker keeps a line's newline. Fluent Bit and Fluentd drop it, and only sometimes mark the pieces."""
        marks = entry.get("_p"), entry.get("logtag")
        if piece.endswith(b"\n") or "F" in marks or entry.get("partial_last") in ("true", True):
            return True
        if "P" in marks or entry.get("partial_message") in ("true", True) or len(piece) in _DOCKER_PIECE:
            return False
        self._keeps_newlines = self._keeps_newlines or bool(_DOCKER_NEWLINE.search(self._block_to_search))
        self._block_to_search = b""
        return not self._keeps_newlines

    def _join(self, stream: object, piece: bytes, whole: bool) -> list[bytes]:
        """The line that this piece completes, or nothing if more is to come."""
        if whole:
            return [b"".join([*self._pieces.pop(stream, ()), piece])]
        pieces = self._pieces.setdefault(stream, [])
        pieces.append(piece)
        # Adding up the pieces after each one would take quadratic time.
        if len(pieces) % 1024 == 0 and sum(map(len, pieces)) > sources.MAX_LINE:
            raise PastLimit(f"{self._source.name} has a line, in pieces, longer than {sources.MAX_LINE >> 20} MiB")
        return []

    def _records(self, line: bytes) -> Iterator[bytes]:
        if b"\x1b" in line:
            line = _COLOUR.sub(b"", line)
        for text in record_bounds.from_each_sentinel(line):
            if b" across cluster]" in text:
                text = _RAY_REPEATS.sub(b"", text)
                self._note_loss(_RAY_LOSS)
            record = record_bounds.less_trailing_text(text.rstrip())
            if self._has_slurm_labels and not record_bounds.looks_whole(record):
                self._note_loss(_SLURM_LOSS)
            yield record

    def _note_loss(self, template: str) -> None:
        loss = template.format(self._source.name)
        if loss not in self.losses:
            self.losses.append(loss)


def may_cut_or_quote(line: bytes) -> bool:
    """Whether a line shows a carrier under which a search of the raw bytes can miss a record."""
    if line.startswith(_SENTINELS) and b'""' not in line:
        return False
    is_cut = _CRI.match(line) or _SLURM.match(line) or _DOCKER.match(line) or b'"MESSAGE"' in line
    return bool(is_cut) or quoting.unquoted(line) is not None


def _lines_with_a_sentinel(block: bytes, first_number: int) -> list[tuple[int, bytes]]:
    found = []
    number, searched = first_number, 0
    while (at := block.find(IN_EVERY_SENTINEL, searched)) >= 0:
        begin, end = block.rfind(b"\n", 0, at) + 1, block.find(b"\n", at)
        number += block.count(b"\n", searched, begin)
        found.append((number, block[begin:end]))
        searched = end
    return found


def _may_hide_a_sentinel(block: bytes, marked: list[tuple[int, bytes]]) -> bool:
    """Judges by the block's first, middle and last lines, and by those that show a sentinel."""
    starts = {block.rfind(b"\n", 0, at) + 1 for at in (0, len(block) // 2, len(block) - 1)}
    samples = [block[at : at + 4096] for at in starts] + [line for _, line in marked]
    return any(_MAY_HIDE_A_SENTINEL.match(line) for line in samples if not line.startswith(_PLAIN_LINE_STARTS))


def _bare_records(block: bytes) -> list[bytes]:
    """The lines of a block that holds nothing but our records, as under MARKERTRACE_DIR."""
    prefix = records.SERVER_PREFIX if block.startswith(records.SERVER_PREFIX) else records.PREFIX
    if not block.startswith(prefix) or b"\r" in block or b"\x1b" in block:
        return []
    lines = block.split(b"\n")[:-1]
    bare = all(line.rfind(prefix) == 0 and line[-9:-8] == b" " for line in lines)
    return lines if bare else []


def _all_lines_are_whole(block: bytes) -> bool:
    """Spares the usual block of each carrier a visit to every line."""
    lines, sample = block.count(b"\n"), block[block.rfind(b"\n", 0, -1) + 1 :]
    if sample.startswith(b"{"):
        whole = (b'\\n","stream":"', b'"_p":"F"', b'"logtag":"F"', b'"MESSAGE":"', b'"MESSAGE" : "')
        return any(block.count(sign) == lines for sign in whole if sign in sample)
    if _CRI.match(sample):
        return block.count(b" stdout F ") + block.count(b" stderr F ") == lines
    if _SLURM.match(sample):
        return max(map(len, block.split(b"\n"))) < _SLURM_PIECE
    return bool(_JOURNAL.match(sample))
