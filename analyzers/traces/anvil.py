"""Requests in marker-trace/v1 logs. They have no ids, so they match responses in the order given."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from markertrace.analyzers.model import (
    Choice,
    Markers,
    RankTrace,
    Reason,
    ServerStart,
    Settings,
    Step,
    Store,
    Trace,
    Unreadable,
)
from markertrace.analyzers.traces.anvil_lines import Begin, End, V1Line, V1Step
from markertrace.analyzers.traces.index import Logs
from markertrace.format.anvil import ANVIL
from markertrace.format.records import occurrences

DEFAULT_RANKS = (0, 1)
_LIKELY_CAUSES = {
    "missing_start": " If the log was rotated, pass the older files too, or raise the runtime's max-size.",
    "missing_end": " The log was saved too soon, or the server died during this request.",
}
#: Request, then rank, then kind and step.
Epoch = dict[int, "Ranks"]
Ranks = dict[int, dict[tuple[str, int], V1Line]]


class V1Traces:
    format = ANVIL

    def __init__(self, logs: Logs, ranks: Sequence[int] | None = None) -> None:
        self._why_lost = logs.why_lost()
        self._problems: dict[int | None, list[Reason]] = {}
        self._cut: dict[int | None, Reason] = {}
        epochs = self._sort(logs.v1)
        receipts = [line.content for line in logs.v1 if line.kind == "gpu_selftest"]
        reasons = [receipt for receipt in receipts if isinstance(receipt, Reason)][:1] + self._problems.get(None, [])[
            :3
        ]
        if not receipts:
            advice = "Pass the server's start-up log with --startup-logs."
            cut = f" {self._cut[None].message}." if None in self._cut else ""
            reasons.append(Reason("missing_selftest", f"the logs hold no gpu_selftest record. {advice}{cut}"))
        steps = (line.content for line in logs.v1 if isinstance(line.content, V1Step))
        markers = next((_markers(step) for step in steps), None)
        device = "cuda" if receipts and not any(receipts) else None
        self.starts = [ServerStart(ANVIL, ANVIL, ranks or DEFAULT_RANKS, markers, device, {}, reasons, self._why_lost)]
        self._requests = self._in_order(epochs)
        self._matched, self._unsure = 0, False
        self._claims: dict[str, tuple[int, list[int]]] = {}

    def _sort(self, lines: list[V1Line]) -> list[Epoch]:
        """A receipt begins a new start. A start whose records conflict with none before it is a copy of those."""
        runs: list[list[V1Line]] = [[]]
        for line in lines:
            if line.kind == "gpu_selftest":
                runs.append([])
            elif line.kind == "cut" and isinstance(line.content, Reason):
                # Whatever it was, either a whole copy is there too or the request has a gap.
                self._cut.setdefault(line.request, line.content)
            elif isinstance(line.content, Reason):
                self._problems.setdefault(line.request, []).append(line.content)
            else:
                runs[-1].append(line)
        runs = list(filter(None, runs))
        self._restarted_after = max(line.request or 0 for line in runs[0]) if len(runs) > 1 else None
        epochs: list[Epoch] = [{}]
        for run in runs:
            restarts = (run[0].kind, run[0].request) == ("request_start", 1)
            if restarts and any((known := _slot(epochs[-1], line)) and known.content != line.content for line in run):
                epochs.append({})
            for line in run:
                self._place(epochs[-1], line)
        return epochs

    def _place(self, epoch: Epoch, line: V1Line) -> None:
        lines = epoch.setdefault(line.request or 0, {}).setdefault(line.rank or 0, {})
        known = lines.setdefault((line.kind, line.step), line)
        if known.content != line.content:
            message = (
                f"{known.where} and {line.where} are different records for the same {line.kind} of rank {line.rank}. "
                "If they are from two server starts, analyze each start alone."
            )
            self._problems.setdefault(line.request, []).append(Reason("conflicting_records", message))

    def _in_order(self, epochs: list[Epoch]) -> dict[int, tuple[int, Ranks]]:
        requests: dict[int, tuple[int, Ranks]] = {}
        before = 0
        for epoch in epochs:
            requests |= {before + number: (number, ranks) for number, ranks in sorted(epoch.items())}
            before += max(epoch, default=0)
        return requests

    def skip(self, choice: Choice) -> None:
        """For what cannot be judged. A refusal never reached a worker, and neither did a file that is no response."""
        self._unsure = True
        self._matched += choice.problem is None or choice.problem.code not in ("request_refused", "no_response")

    def match(self, choice: Choice) -> Trace:
        self._matched += 1
        if self._matched not in self._requests:
            if known := self._problems.get(self._matched) or self._problems.get(None):
                raise Unreadable(*known[0])
            message = f"it is response {self._matched}, and the logs hold no request {self._matched}."
            raise Unreadable("no_matching_trace", f"{message} Give responses in the order sent.{self._why_lost}")
        trace = self._trace(self._matched)
        self._claims[trace.name] = self._matched, choice.tokens
        if trace.ranks and not trace.reasons and (problem := self._prompt_problem(self._matched, choice)):
            trace.reasons.append(Reason("prompt_mismatch", f"{problem}. Give responses in the order sent."))
        return trace

    def doubts(self) -> Iterator[tuple[str, Reason]]:
        """Order is all that ties a response to its request. Unless they pair off exactly, it may be off by some."""
        surplus = self._matched - max(self._requests, default=0)
        if not (surplus or self._unsure):
            return
        advice = "Give one response for each request, in the order sent."
        views = {trace.name: trace.longest for trace in self.every_trace() if trace.ranks}
        alike: dict[tuple[int, ...], dict[tuple[tuple[int, ...], str], str]] = {}
        for name, view in views.items():
            twins = alike.setdefault((view.settings.prompt_length, *view.tokens[:1]), {})
            twins.setdefault((tuple(view.tokens), view.seen), name)
        for name, (place, tokens) in self._claims.items():
            if surplus > 0 and self._restarted_after is not None and place > self._restarted_after:
                message = "the logs hold several starts and fewer requests than there are responses."
                yield name, Reason("ambiguous_request", f"{message} Analyze each start alone.")
            elif name in views:
                view, count = views[name], len(tokens)
                for (committed, seen), other in alike.get((view.settings.prompt_length, *tokens[:1]), {}).items():
                    if seen[:count] != view.seen[:count] and list(committed[:count]) == tokens:
                        yield name, Reason("ambiguous_request", f"{other} fits it too, with other stores. {advice}")
                        break

    def every_trace(self) -> Iterator[Trace]:
        return map(self._trace, self._requests)

    def _trace(self, place: int) -> Trace:
        number, lines = self._requests[place]
        ranks, reasons, markers = {}, self._problems.get(number, [])[:3], set()
        for rank in sorted(lines):
            try:
                ranks[rank] = _rank(lines[rank])
                markers |= {
                    line.content.constants.marker_ids
                    for line in lines[rank].values()
                    if isinstance(line.content, V1Step)
                }
            except Unreadable as error:
                code, message = error.reason
                cut = self._cut.get(number) or self._cut.get(None)
                signs = (f" {cut.message}." if cut else "") + self._why_lost
                cause = (signs or _LIKELY_CAUSES.get(code, "")) if code.startswith("missing") else ""
                reasons.append(Reason(code, f"rank {rank} {message}.{cause}"))
        if len(markers) > 1:
            reasons.append(Reason("ranks_disagree", "the ranks have different marker ids"))
        start = self.starts[0]
        if markers:
            opening, closing = min(markers)
            start = start._replace(markers=Markers([opening], [closing], [closing]))
        return Trace(f"request {place}", start, ranks, reasons)

    def _prompt_problem(self, place: int, choice: Choice) -> str:
        for lines in self._requests[place][1].values():
            step = lines["step", 1].content
            assert isinstance(step, V1Step)
            if step.length != len(choice.prompt):
                return f"the traced prompt had {step.length} tokens, and the response's has {len(choice.prompt)}"
            for marker, positions in zip(step.constants.marker_ids, step.markers_before, strict=True):
                if list(occurrences(choice.prompt, [marker])) != positions:
                    return f"the traced prompt had token {marker} in other places than the response's"
        return ""


def _slot(epoch: Epoch, line: V1Line) -> V1Line | None:
    return epoch.get(line.request or 0, {}).get(line.rank or 0, {}).get((line.kind, line.step))


def _markers(step: V1Step) -> Markers:
    opening, closing = step.constants.marker_ids
    return Markers([opening], [closing], [closing])


def _rank(lines: dict[tuple[str, int], V1Line]) -> RankTrace:
    begin, end = (lines[key].content if key in lines else None for key in (("request_start", 0), ("request_end", 0)))
    if not isinstance(begin, Begin):
        raise Unreadable("missing_start", "has no request_start record")
    steps = []
    for number in range(1, max(len(lines) - 2, end.steps if isinstance(end, End) else 0, 1) + 1):
        step = lines["step", number].content if ("step", number) in lines else None
        if not isinstance(step, V1Step):
            # A lost step may have held a store, so nothing after it can be called sampled.
            raise Unreadable("missing_step", f"has no step {number}")
        steps.append(step)
    if not isinstance(end, End):
        raise Unreadable("missing_end", "has no request_end record")
    trace = _replay(begin, steps)
    if end != End(begin.slot, begin.prompt_length, len(steps), len(trace.tokens)):
        message = f"ends with {end.steps} steps and {end.generated} tokens after a prompt of {end.prompt_length}"
        raise Unreadable(
            "contradictory_records", f"{message} in slot {end.slot}, which its other records do not bear out"
        )
    return trace


def _replay(begin: Begin, steps: list[V1Step]) -> RankTrace:
    prompt, constants = begin.prompt_length, steps[0].constants
    if constants[:2] != (begin.slot, begin.budget) or (constants.boundary and constants.boundary[0] != prompt):
        raise Unreadable("contradictory_records", "has another slot, budget or prompt in step 1 than in request_start")
    tokens: list[int] = []
    seen, stores, summaries = [], [], []
    markers = steps[0].markers_before
    for number, step in enumerate(steps, start=1):
        index, kept = len(tokens), len(step.tokens)
        grown = tuple(
            before + [step.length + i for i, token in enumerate(step.tokens) if token == marker]
            for marker, before in zip(constants.marker_ids, markers, strict=True)
        )
        if (step.constants, step.length, step.markers_before, step.markers_after) != (
            constants,
            prompt + index,
            markers,
            grown,
        ):
            raise Unreadable("contradictory_records", f"has a step {number} that does not follow from those before it")
        markers = step.markers_after
        tokens += step.tokens
        seen.append(step.rows[:kept])
        summaries.append(Step(number, index, kept, step.rows))
        stores += [
            Store(number, index + row, row, row < kept, row + 1 < kept, token, logit, None, None, begin.budget, *state)
            for row, token, logit, *state in step.stores
        ]
    last_open, last_close = (max(positions, default=-1) for positions in steps[0].markers_before)
    cap = constants.boundary[1] if constants.boundary else None
    settings = Settings(prompt, None, last_open, last_close, begin.budget, begin.max_tokens, cap, constants.stop_ids)
    return RankTrace(settings, tokens, "".join(seen), stores, summaries, ended=True)
