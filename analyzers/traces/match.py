"""Finds the traced request that a response belongs to, in our format."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from itertools import islice

from markertrace.analyzers.inputs import spool
from markertrace.analyzers.model import Choice, RankTrace, Reason, ServerStart, Trace, Unreadable
from markertrace.analyzers.traces.header import Starts
from markertrace.analyzers.traces.index import Logs, Piece
from markertrace.analyzers.traces.rank import read_commit, read_rank, read_settings
from markertrace.format import records
from markertrace.format.names import request_name
from markertrace.format.records import NATIVE
from markertrace.strict_json import Malformed

#: The request's name, its engine and its serial there.
Key = tuple[bytes, str, bytes]
Ranks = dict[int, list[Piece]]
_HEAD = 32
_ROTATION = " If older files were rotated away, raise the runtime's max-size, or MARKERTRACE_MAX_BYTES."
#: A name with more fragments than this is probably an id that a client sends with every request.
_CROWDED = 64


class NativeTraces:
    format = NATIVE

    def __init__(self, logs: Logs) -> None:
        self._logs = logs
        self._starts = Starts(logs)
        self._crowds: dict[bytes, dict[str, dict[Key, Ranks]]] = {}
        self.starts: list[ServerStart] = list(self._starts.by_engine.values())

    def match(self, choice: Choice) -> Trace:
        """Raises Unreadable unless exactly one traced request can be this one."""
        digest = records.prompt_digest(records.pack_tokens(choice.prompt))
        fits = self._by_content(choice, digest) if choice.id is None else self._by_id(choice, choice.id, digest)
        if len(fits) > 1:
            advice = "Keep the response's id." if choice.id is None else "Give each request its own X-Request-Id."
            raise Unreadable("ambiguous_request", f"several traced requests fit it. {advice}")
        return fits[0]

    def skip(self, choice: Choice) -> None:
        """Order plays no part in a match here."""

    def doubts(self) -> Iterator[tuple[str, Reason]]:
        """Each match was decided as it was made."""
        return iter(())

    def every_trace(self) -> Iterator[Trace]:
        for name in self._logs.requests:
            for key, ranks in self._groups(name).items():
                yield self._trace(key, ranks)

    def _by_id(self, choice: Choice, response_id: str, digest: str) -> list[Trace]:
        names = [request_name(name).encode() for name in dict.fromkeys(self._worker_names(choice, response_id))]
        named = [self._trace(key, ranks) for name in names for key, ranks in self._candidates(name, digest)]
        # One with a rank that could not be read might have had any prompt.
        fits = [t for t in named if t.reasons or any(r.settings.prompt_digest == digest for r in t.ranks.values())]
        if fits:
            return fits
        if named:
            raise Unreadable(
                "prompt_mismatch", "the traced request with its id had another prompt. Is it from this run?"
            )
        if response_id.encode(errors="replace") in self._beam_searches:
            raise Unreadable(
                "beam_search", "beam search picks its tokens in the API server, where they cannot be traced"
            )
        advice = "Check that the log is from this run, was saved after the response came, and has not been rotated."
        raise self._no_trace(f"the logs hold no request with its id. {advice}")

    def _candidates(self, name: bytes, digest: str) -> list[tuple[Key, Ranks]]:
        """Enough of the requests with this name to tell whether none, one or several have this prompt."""
        if len(self._logs.requests.get(name, ())) <= _CROWDED:
            return list(self._groups(name).items())
        if name not in self._crowds:
            self._crowds[name] = {}
            for key, groups in self._groups(name).items():
                for found in {_digest(pieces) for pieces in groups.values()}:
                    self._crowds[name].setdefault(found, {})[key] = groups
        crowd = self._crowds[name]
        wanted = dict(item for found in (digest, "") for item in islice(crowd.get(found, {}).items(), 2))
        return list(wanted.items()) or list(islice(next(iter(crowd.values())).items(), 1))

    def _worker_names(self, choice: Choice, response_id: str) -> list[str]:
        """Each name that vLLM can have given this choice. A response does not say what its n was."""
        number = choice.number
        if choice.chat:
            return [response_id] * ((number, choice.siblings) == (0, 1)) + [f"{number}_{response_id}"]

        def traced(sample: int) -> int:
            return len(self._groups(request_name(f"{sample}_{response_id}-0").encode()))

        samples = [n for n in range(2, choice.siblings + 1) if choice.siblings % n == 0]
        if len(samples) > 1 and traced(0) == 1:
            # The id was used once, so a sample numbered n shows that n is too small.
            samples = [n for n in samples if not traced(n)]
        return [f"{response_id}-{number}", *(f"{number % n}_{response_id}-{number // n}" for n in samples)]

    def _by_content(self, choice: Choice, digest: str) -> list[Trace]:
        keys = [
            key for key, head in self._heads.get(digest, ()) if head[: len(choice.tokens)] == choice.tokens[: len(head)]
        ]
        groups = ((key, self._groups(key[0])[key]) for key in (*keys, *(key for key, _ in self._heads.get("", ()))))
        fits = [self._trace(key, ranks) for key, ranks in groups if _could_be(ranks, choice)]
        if not fits:
            raise self._no_trace("it has no id, and no traced request has its prompt and its tokens.")
        return fits

    def _no_trace(self, message: str) -> Unreadable:
        failed = [reason for start in self.starts for reason in start.reasons if reason.code == "selftest_failed"]
        if failed and not self._logs.requests:
            return Unreadable(*failed[0])
        return Unreadable("no_matching_trace", message + self._starts.losses)

    def _groups(self, name: bytes) -> dict[Key, Ranks]:
        groups: dict[Key, Ranks] = {}
        for fragment in self._logs.requests.get(name, ()):
            process, serial, pieces = spool.read(fragment) if isinstance(fragment, int) else fragment
            engine, rank = self._starts.places[process]
            groups.setdefault((name, engine, serial), {}).setdefault(rank, []).extend(pieces)
        return groups

    def _trace(self, key: Key, groups: Ranks) -> Trace:
        start = self._starts.by_engine[key[1]]
        ranks: dict[int, RankTrace] = {}
        reasons: list[Reason] = []
        last: tuple[list[Piece], RankTrace] | None = None
        for rank in sorted(groups):
            try:
                if last is None or groups[rank] != last[0]:  # ranks nearly always write the same records
                    last = groups[rank], read_rank(groups[rank])
                ranks[rank] = last[1]
            except Unreadable as error:
                code, message = error.reason
                cause = (start.losses or _ROTATION) if code == "missing_record" else ""
                reasons.append(Reason(code, f"rank {rank} {message}.{cause}"))
        name = b"%s %s %s" % (key[0], key[1].encode(), key[2])
        return Trace(name.decode(errors="replace"), start, ranks, reasons[:4])

    @functools.cached_property
    def _beam_searches(self) -> set[bytes]:
        beams = (re.fullmatch(rb"(.+?)(?:-[0-9]+)?-[0-9a-f]{16,32}-beam-[0-9]+", name) for name in self._logs.requests)
        return {beam[1] for beam in beams if beam}

    @functools.cached_property
    def _heads(self) -> dict[str, list[tuple[Key, list[int]]]]:
        """Prompt digest -> requests and their first tokens. Those whose prompt is not known stand under ""."""
        heads: dict[str, list[tuple[Key, list[int]]]] = {}
        for name in self._logs.requests:
            for key, groups in self._groups(name).items():
                trace = self._trace(key, groups)
                digests = {_digest(pieces) for pieces in groups.values()} - {""}
                head = trace.longest.tokens[:_HEAD] if trace.ranks and trace.longest.ended and not trace.reasons else []
                heads.setdefault(digests.pop() if len(digests) == 1 else "", []).append((key, head))
        return heads


def _digest(pieces: list[Piece]) -> str:
    try:
        return next((read_settings(body).prompt_digest or "" for _, kind, body in pieces if kind == b"request"), "")
    except Malformed:
        return ""


def _could_be(groups: Ranks, choice: Choice) -> bool:
    """False only if every rank's records rule it out, so that a damaged twin still makes a match ambiguous."""
    return any(not _rules_out(pieces, choice) for pieces in groups.values())


def _rules_out(pieces: list[Piece], choice: Choice) -> bool:
    ordered = sorted(set(pieces))
    if ordered[-1][1] != b"end" or ordered[-1][0] - ordered[0][0] != len(ordered) - 1:
        # A resumption that is missing here could have voided any of these commits, so only early ones count.
        ordered = [piece for piece in ordered if piece[1] == b"commit"][:-1]
    resumed = max((number for number, kind, _ in ordered if kind == b"resume"), default=-1)
    whole, length = choice.prompt + choice.tokens, 0
    try:
        for number, kind, body in ordered:
            if kind == b"commit" and number > resumed:
                at, _, tokens = read_commit(body)
                overlap, length = whole[at : at + len(tokens)], at + len(tokens)
                if at < len(choice.prompt) or overlap != tokens[: len(overlap)]:
                    return True
    except Malformed:
        return False
    return bool(length) and ordered[-1][1] == b"end" and length < len(whole)
