"""Drops the lines of a log that cannot matter to one request, before anything is parsed.

That is safe only where each record stands whole on a line. From the first sign of a carrier that cuts or quotes lines,
everything is passed on, and the analyzer's own reader puts it together.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice

from markertrace.analyzers.inputs import carriers
from markertrace.analyzers.inputs.sources import Source
from markertrace.format.anvil import ANVIL_SENTINEL
from markertrace.format.names import is_spelled_out
from markertrace.format.records import PROCESS_KINDS, SENTINEL
from markertrace.lookup.reading import Block, BlockReader
from markertrace.lookup.search import ManyTexts, first_and_last, positions_of

#: Beyond so many matches in a block, as for the id "7", picking out their lines is slower than reading them all.
MAX_MATCHES = 10_000
#: So many lines of a block, evenly spread, are looked at for signs of a carrier.
_LINES_LOOKED_AT = 9

#: Their " - " in place of a request's name would be one text to look for, but each line of vLLM's access log has it.
_ABOUT_A_PROCESS = [f" {kind}".encode() for kind in PROCESS_KINDS]
_IN_A_REQUEST_RECORD = b'"ignore_eos":'


class Sieve:
    """Keeps each line that may be a record of the wanted names, about a process, or in the older format.

    It also keeps a file's first line, which shows what it is, and two records of each block, for their times.
    """

    def __init__(self, request_id: str, digests: Collection[str]) -> None:
        self._texts = [*_ABOUT_A_PROCESS, ANVIL_SENTINEL.strip()]
        if is_spelled_out(request_id.removeprefix("#")):
            part = max(request_id.split("/"), key=len) or request_id  # JSON may escape a slash
            self._texts.append(part.encode())
        self._digests = ManyTexts([digest.encode() for digest in digests]) if digests else None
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
        positions = [0] if is_first else []
        positions += islice(positions_of(self._texts, block), MAX_MATCHES + 1)
        if self._digests:
            positions += self._digests.positions(block)
        if len(positions) > MAX_MATCHES:
            return None
        positions += first_and_last(_IN_A_REQUEST_RECORD, block) or first_and_last(SENTINEL, block)
        lines, end = [], 0
        for position in sorted(positions):
            if position >= end:
                start, end = block.line_at(position)
                lines.append(bytes(block.data[start:end]))
        return lines


def _shows_a_wrapper(block: Block, kept_lines: Iterable[bytes]) -> bool:
    places = {block.line_at((block.end - 1) * step // (_LINES_LOOKED_AT - 1)) for step in range(_LINES_LOOKED_AT)}
    samples = [bytes(block.data[start:end]) for start, end in places]
    return any(map(carriers.may_cut_or_quote, [*samples, *kept_lines]))
