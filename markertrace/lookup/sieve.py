"""Drops the lines of a log that cannot matter to one request, before anything is parsed.

That is safe only where each record stands whole on a line. From the first sign of a carrier that cuts or quotes lines,
everything is passed on, and the analyzer's own reader puts it together.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np

from markertrace.analyzers.inputs import carriers
from markertrace.analyzers.inputs.sources import Source
from markertrace.format.anvil import ANVIL_SENTINEL
from markertrace.format.names import is_spelled_out
from markertrace.format.records import NO_REQUEST, SENTINEL
from markertrace.lookup.reading import Block, BlockReader
from markertrace.lookup.search import Bytes, Needle, Needles

#: Beyond so many matches in a block, as for the id "7", picking out their lines is slower than reading them all.
MAX_MATCHES = 10_000
#: How much of each end of a block is searched first, for a sample of its records.
EDGE = 128 << 10
#: So many lines of a block, evenly spread, are looked at for signs of a carrier.
_LINES_LOOKED_AT = 9

#: In place of a request's name on a header, a selftest and a count of drops. A serial number follows it.
_NO_REQUEST = f" {NO_REQUEST} ".encode()
_IN_A_REQUEST_RECORD = b'"ignore_eos":'


class Sieve:
    """Keeps each line that may be a record of the wanted names, about a process, or in the older format.

    It also keeps a file's first line, which shows what it is, and two records of each block, for their times.
    """

    def __init__(self, request_id: str, digests: Collection[str]) -> None:
        #: Each with a byte of it that few logs have, or None. A search for one byte costs next to nothing.
        self._needles: list[tuple[Needle | Needles, bytes | None]] = [
            (Needle(_NO_REQUEST, then_a_digit=True), None),
            (Needle(ANVIL_SENTINEL.strip()), b"V"),
        ]
        if is_spelled_out(request_id.removeprefix("#")):
            part = max(request_id.split("/"), key=len) or request_id  # JSON may escape a slash
            self._needles.append((Needle(part.encode()), None))
        if digests:
            self._needles.append((Needles([digest.encode() for digest in digests], common_start=b"#"), b"#"))
        self._request_record = Needle(_IN_A_REQUEST_RECORD)
        self._reader = BlockReader()

    def blocks(self, source: Source, damaged: Callable[[str], object]) -> Iterator[bytes]:
        """Like `sources.blocks`, but with fewer lines in each."""
        is_wrapped = False
        for number, block in enumerate(self._reader.blocks(source, damaged)):
            lines = None if is_wrapped else self._lines_to_keep(block, is_first=number == 0)
            is_wrapped = is_wrapped or _shows_a_wrapper(block, lines or ())
            yield bytes(block.data[: block.end]) if is_wrapped or lines is None else b"".join(lines)

    def _lines_to_keep(self, block: Block, is_first: bool) -> list[bytes] | None:
        """None if there are too many."""
        array = np.frombuffer(block.data, np.uint8, block.end)
        positions = [0] if is_first else []
        for needle, rare_byte in self._needles:
            if rare_byte is None or block.data.find(rare_byte, 0, block.end) >= 0:
                positions += needle.positions(array).tolist()
        if len(positions) > MAX_MATCHES:
            return None
        lines, end = [], 0
        for position in sorted(positions + self._samples(block, array)):
            if position >= end:
                start, end = block.line_at(position)
                lines.append(bytes(block.data[start:end]))
        return lines

    def _samples(self, block: Block, array: Bytes) -> list[int]:
        """Positions in a block's first and last `request` records, or else in any records near its ends."""
        requests = _near_both_ends(block, _IN_A_REQUEST_RECORD)
        if len(requests) < 2:
            requests = self._request_record.positions(array).tolist()
        return [min(requests), max(requests)] if requests else _near_both_ends(block, SENTINEL)


def _near_both_ends(block: Block, text: bytes) -> list[int]:
    first = block.data.find(text, 0, min(EDGE, block.end))
    last = block.data.rfind(text, max(block.end - EDGE, 0), block.end)
    return [position for position in (first, last) if position >= 0]


def _shows_a_wrapper(block: Block, kept_lines: Iterable[bytes]) -> bool:
    places = {block.line_at((block.end - 1) * step // (_LINES_LOOKED_AT - 1)) for step in range(_LINES_LOOKED_AT)}
    samples = [bytes(block.data[start:end]) for start, end in places]
    return any(map(carriers.may_cut_or_quote, [*samples, *kept_lines]))
