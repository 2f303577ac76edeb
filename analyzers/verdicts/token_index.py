"""For a response with no id: the traced requests that its prompt and its tokens do not plainly rule out.

A whole trace is ruled out if its first 32 tokens differ from the response's. That is part of the frozen rules. Past
those, a request is left out only where `contents.py` would find that it surely differs, which spares a comparison.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from markertrace.analyzers.facts.native import LoggedRequest, RequestKey, prompt_digest_in
from markertrace.analyzers.verdicts.contents import is_one_run
from markertrace.analyzers.verdicts.model import Trace
from markertrace.format.masking import HIDDEN
from markertrace.format.records import pack_tokens

OPENING_TOKENS = 32
_TOKEN_BYTES = 4

#: Requests are numbered in the order of the log, and are given back in that order.
_Number = int


class _Sorted:
    """Requests in the order of their packed tokens, so that those with a given beginning stand together."""

    def __init__(self, entries: Iterable[tuple[bytes, _Number]]) -> None:
        self._entries = sorted(entries)

    def beginning_with(self, packed: bytes) -> Iterator[_Number]:
        for place in range(bisect_left(self._entries, (packed,)), len(self._entries)):
            tokens, number = self._entries[place]
            if not tokens.startswith(packed):
                return
            yield number


class TokenIndex:
    """Holds each request's opening. It holds whole outputs only for requests that share a prompt and an opening."""

    def __init__(
        self,
        requests: Iterable[LoggedRequest],
        fetch: Callable[[RequestKey], LoggedRequest],
        trace_of: Callable[[LoggedRequest], Trace],
    ) -> None:
        self._fetch, self._trace_of = fetch, trace_of
        self._keys: list[RequestKey] = []
        self._prompt_in_doubt: list[_Number] = []
        self._by_opening: dict[str, dict[bytes, list[_Number]]] = defaultdict(lambda: defaultdict(list))
        self._sorted_openings: dict[str, _Sorted] = {}
        self._crowds: dict[tuple[str, bytes], tuple[_Sorted, list[_Number]]] = {}
        for request in requests:
            self._add(request)

    def candidates(self, digest: str, tokens: Sequence[int]) -> list[RequestKey]:
        numbers = sorted(self._with_the_prompt(digest, pack_tokens(tokens)))
        return [self._keys[number] for number in (*numbers, *self._prompt_in_doubt)]

    def _add(self, request: LoggedRequest) -> None:
        number = len(self._keys)
        self._keys.append(request.key)
        digests = {digest for records in request.ranks.values() if (digest := prompt_digest_in(records))}
        if len(digests) != 1:
            self._prompt_in_doubt.append(number)
            return
        trace = self._trace_of(request)
        is_whole = not trace.reasons and trace.longest.ended
        opening = trace.longest.tokens[:OPENING_TOKENS] if is_whole else []
        self._by_opening[digests.pop()][b"" if HIDDEN in opening else pack_tokens(opening)].append(number)

    def _with_the_prompt(self, digest: str, packed: bytes) -> Iterator[_Number]:
        """Those whose opening is the beginning of these tokens, or begins with them all."""
        by_opening = self._by_opening.get(digest, {})
        opening = packed[: OPENING_TOKENS * _TOKEN_BYTES]
        for length in range(0, len(opening), _TOKEN_BYTES):
            yield from by_opening.get(opening[:length], ())
        if len(opening) < OPENING_TOKENS * _TOKEN_BYTES:
            if digest not in self._sorted_openings:
                entries = ((tokens, number) for tokens, numbers in by_opening.items() for number in numbers)
                self._sorted_openings[digest] = _Sorted(entries)
            yield from self._sorted_openings[digest].beginning_with(opening)
        elif len(by_opening.get(opening, ())) <= 1:
            yield from by_opening.get(opening, ())
        else:
            if (digest, opening) not in self._crowds:
                self._crowds[digest, opening] = self._split(by_opening[opening])
            certain, uncertain = self._crowds[digest, opening]
            yield from (*certain.beginning_with(packed), *uncertain)

    def _split(self, crowd: list[_Number]) -> tuple[_Sorted, list[_Number]]:
        """Those whose every token is certain on every rank, and the others."""
        certain, uncertain = [], []
        for number in crowd:
            request = self._fetch(self._keys[number])
            trace = self._trace_of(request)
            tokens = trace.longest.tokens
            ranks_agree = all(view.tokens == tokens for view in trace.ranks.values())
            if ranks_agree and HIDDEN not in tokens and all(map(is_one_run, request.ranks.values())):
                certain.append((pack_tokens(tokens), number))
            else:
                uncertain.append(number)
        return _Sorted(certain), uncertain
