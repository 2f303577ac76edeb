"""Finds trace lines in a log, whatever carried them: prefixes, colours, JSON wrappers and lines cut into pieces."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from markertrace.analyzers.inputs import sources
from markertrace.analyzers.inputs.sources import OnChunk, Source
from markertrace.format import records
from markertrace.format.anvil import ANVIL_SENTINEL

_IN_BOTH_SENTINELS = b"MARKER"
_SLURM_PIECE = 1024
_MAX_WRAPPERS = 8

# Left as text and compiled on first use: a plain log needs few of them, and a replay's time is mostly start-up.
_RECORD_START = rb"MARKERTRACE/[0-9]+ [0-9a-f]{8}\.|ANVIL_MARKER_TRACE +[{\[]|^ANVIL_MARKER_TRACE "
_COLOUR = rb"\x1b\[[0-9;?]*[A-Za-z]"
_RAY_REPEATS = rb" \[repeated [0-9]+x across cluster\].*"
_CRI = rb"[0-9]{4}-[0-9-]+T\S+ (stdout|stderr) ([PF])(?: |\r?$)"
_SLURM = rb" *([0-9]{1,7}): "
_JOURNAL = rb'(?:\w{3} [ 0-9][0-9] [0-9:.]{8,}|[0-9-]{10}T\S+) \S+ \S+: |\{.*"MESSAGE"'
_NEEDS_EVERY_LINE = b"|".join((_CRI, _SLURM, _JOURNAL, rb'\{ ?"(?:log|stream|time)" ?:'))
_OPENS_A_JSON_STRING = rb'(?:^|[:,=\[])\s*+"'
_ENDS_AS_A_BARE_RECORD = rb' [a-p]{8}\s*$|ANVIL_MARKER_TRACE \{"'
_JSON_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_BYTE_ARRAY = rb'"MESSAGE" ?: ?(\[[0-9, ]+\])'

_LOSSES = {
    "ray": "Ray merged lines of {} that it took for repeats. Set RAY_DEDUP_LOGS=0.",
    "burst": "journald dropped a burst of {}. Set LogRateLimitIntervalSec=0 in the unit.",
    "blob": "journalctl hid long or coloured lines of {}. Export it with --all.",
}


class Carrier:
    """Reads one log. `losses` says where the carrier shows that it dropped lines, and which setting prevents it."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._pieces: dict[object, list[bytes]] = {}
        self.losses: dict[str, None] = {}
        self.head = b""
        self.line_count = 0

    def batches(self, on_chunk: OnChunk = len) -> Iterator[tuple[Sequence[int], list[bytes]]]:
        """Line numbers, and the trace lines found there, each from its sentinel on."""
        for block in sources.blocks(self._source, on_chunk, self.losses.setdefault):
            self.head = self.head or block[: 1 << 16]
            first = self.line_count + 1
            if lines := _bare_records(block):
                self.line_count += len(lines)
                yield range(first, first + len(lines)), lines
                continue
            self.line_count += block.count(b"\n")
            found = [(n, record) for n, line in self._candidates(block, first) for record in self._unwrap(line, 0)]
            yield [n for n, _ in found], [record for _, record in found]
        while self._pieces:  # the log ends inside a line
            last = list(self._unwrap(b"".join(self._pieces.popitem()[1]), _MAX_WRAPPERS))
            yield [self.line_count] * len(last), last

    def _candidates(self, block: bytes, number: int) -> list[tuple[int, bytes]]:
        hits, done, first = [], 0, number
        while (at := block.find(_IN_BOTH_SENTINELS, done)) >= 0:
            begin, end = block.rfind(b"\n", 0, at) + 1, block.find(b"\n", at)
            number += block.count(b"\n", done, begin)
            hits.append((number, block[begin:end]))
            done = end
        # Some carriers cut a sentinel in two or spell it in numbers, and then searching for it is not enough.
        starts = {block.rfind(b"\n", 0, at) + 1 for at in (0, len(block) // 2, len(block) - 1)}
        samples = [block[at : at + 4096] for at in starts] + [line for _, line in hits]
        unusual = (line for line in samples if not line.startswith((records.SENTINEL, b"ANVIL_", b"(", b"\n")))
        if not self._pieces and not any(re.match(_NEEDS_EVERY_LINE, line) for line in unusual):
            return hits
        if b"Suppressed " in block and re.search(rb"Suppressed [0-9]+ messages", block):
            self._lost("burst")
        if b" blob data]" in block or (b'"MESSAGE"' in block and re.search(rb'"MESSAGE" ?: ?null', block)):
            self._lost("blob")
        return hits if not self._pieces and _all_lines_are_whole(block) else list(enumerate(block.split(b"\n"), first))

    def _unwrap(self, line: bytes, depth: int) -> Iterator[bytes]:
        if depth < _MAX_WRAPPERS and not line.startswith((records.SENTINEL, ANVIL_SENTINEL)):
            inner = self._payloads(line, depth)
            if inner is not None:
                for payload in inner:
                    for inner_line in payload.split(b"\n"):
                        yield from self._unwrap(inner_line, depth + 1)
                return
        if _IN_BOTH_SENTINELS in line:
            yield from self._records(line)

    def _payloads(self, line: bytes, depth: int) -> list[bytes] | None:
        """What one layer of wrapping holds, or None if `line` is not wrapped."""
        if cri := re.match(_CRI, line):
            piece = line[cri.end() :].removesuffix(b"\r")
            return self._join((depth, cri[1]), piece, whole=cri[2] == b"F")
        if label := re.match(_SLURM, line):
            piece = line[label.end() :].removesuffix(b"\r")
            return self._join((depth, label[1]), piece, whole=len(piece) != _SLURM_PIECE)
        if line.startswith(b"{") and b'"log"' in line and type(entry := _json(line)) is dict:
            text = entry.get("log")
            if type(text) is str and "stream" in entry:
                # Fluent Bit and Fluentd drop the newline, and may say in its place that the line is full.
                whole = text.endswith("\n") or "F" in (entry.get("_p"), entry.get("logtag"))
                return self._join((depth, str(entry["stream"])), _utf8(text), whole)
        if b'"MESSAGE"' in line and (numbers := re.search(_BYTE_ARRAY, line)):
            return [bytes(number & 0xFF for number in _json(numbers[1]) or ())]
        at = line.find(_IN_BOTH_SENTINELS)
        if at > 0 and re.search(_OPENS_A_JSON_STRING, line[:at]) and not re.search(_ENDS_AS_A_BARE_RECORD, line):
            return _strings_with_a_sentinel(line)
        return None

    def _join(self, stream: object, piece: bytes, whole: bool) -> list[bytes]:
        if whole:
            return [b"".join([*self._pieces.pop(stream, ()), piece])]
        pieces = self._pieces.setdefault(stream, [])
        pieces.append(piece)
        if len(pieces) % 1024 == 0 and sum(map(len, pieces)) > sources.MAX_LINE:
            raise sources.past_limit(
                f"{self._source.name} has a line, in pieces, longer than {sources.MAX_LINE >> 20} MiB"
            )
        return []

    def _records(self, line: bytes) -> Iterator[bytes]:
        """Usually one. There are more where a write was torn, or where lines end in CR alone."""
        if b"\x1b" in line:
            line = re.sub(_COLOUR, b"", line)
        starts = [match.start() for match in re.finditer(_RECORD_START, line)]
        for begin, end in zip(starts, [*starts[1:], None], strict=False):
            record = line[begin:end].partition(b"\r")[0]
            if b" across cluster]" in record:
                record = re.sub(_RAY_REPEATS, b"", record)
                self._lost("ray")
            yield _less_trailing_text(record.rstrip())

    def _lost(self, how: str) -> None:
        self.losses.setdefault(_LOSSES[how].format(self._source.name))


def _less_trailing_text(record: bytes) -> bytes:
    """Another writer's text can follow a whole record, where its newline was lost."""
    if record.startswith(ANVIL_SENTINEL):
        try:
            text = record.decode("latin-1")
            return record if text[-1] == "}" else record[: json.JSONDecoder().raw_decode(text, len(ANVIL_SENTINEL))[1]]
        except (ValueError, RecursionError):
            return record
    ends = (found.end() for found in re.finditer(rb" [a-p]{8}", record[: records.MAX_LINE]))
    sealed = record[-9:-8] == b" " and record[-8:] == records.checksum(record[:-9])
    return record if sealed else next((record[:end] for end in ends if records.parse(record[:end])), record)


def _bare_records(block: bytes) -> list[bytes]:
    """The lines of a block that holds nothing but our records, as under MARKERTRACE_DIR."""
    if not block.startswith(records.PREFIX) or b"\r" in block or b"\x1b" in block:
        return []
    lines = block.split(b"\n")[:-1]
    bare = all(line.rfind(records.PREFIX) == 0 and line[-9:-8] == b" " for line in lines)
    return lines if bare else []


def _all_lines_are_whole(block: bytes) -> bool:
    """Spares the usual block of each carrier a visit to every line."""
    lines, sample = block.count(b"\n"), block[block.rfind(b"\n", 0, -1) + 1 :]
    if sample.startswith(b"{"):
        whole = (b'\\n","stream":"', b'"_p":"F"', b'"logtag":"F"', b'"MESSAGE":"', b'"MESSAGE" : "')
        return any(block.count(sign) == lines for sign in whole if sign in sample)
    if re.match(_CRI, sample):
        return block.count(b" stdout F ") + block.count(b" stderr F ") == lines
    if re.match(_SLURM, sample):
        return max(map(len, block.split(b"\n"))) < _SLURM_PIECE
    return bool(re.match(_JOURNAL, sample))


def _strings_with_a_sentinel(line: bytes) -> list[bytes]:
    found, at = [], 0
    string = re.compile(_JSON_STRING, re.DOTALL)
    while (at := line.find(b'"', at)) >= 0:
        match = string.match(line, at)
        # A string that is cut short still holds whole lines.
        literal = match[0] if match else line[at : max(line.rfind(b"\\n"), at + 1)] + b'"'
        if _IN_BOTH_SENTINELS in literal and (text := _json(literal)):
            found.append(_utf8(str(text)))
        at = match.end() if match else len(line)
    return found


def _json(text: bytes) -> Any:
    try:
        return json.loads(text.decode(errors="replace"), strict=False)
    except (ValueError, RecursionError):
        return None


def _utf8(text: str) -> bytes:
    return text.encode(errors="replace")
