"""Builds a request's entry from its judgement and its findings."""

from __future__ import annotations

from markertrace.analyzers.facts.client import Choice
from markertrace.analyzers.facts.request import SentRequest
from markertrace.analyzers.findings.catalog import find
from markertrace.analyzers.findings.output import Output as OutputStructure
from markertrace.analyzers.findings.output import TracedOutput
from markertrace.analyzers.findings.vocabulary import Vocabulary
from markertrace.analyzers.receipts.entry import (
    Close,
    Ending,
    Entry,
    Output,
    OutputRank,
    OutputStep,
    OutputStore,
    RankEvidence,
)
from markertrace.analyzers.verdicts.codes import FORCED, UNKNOWN, Reason
from markertrace.analyzers.verdicts.endings import ON_THE_RESPONSES_WORD
from markertrace.analyzers.verdicts.judgement import Judgement, unknown_close
from markertrace.analyzers.verdicts.model import RankTrace, Store
from markertrace.analyzers.verdicts.ruleset import CloseVerdict, Untraced
from markertrace.analyzers.verdicts.witnesses import Judged
from markertrace.format.records import BYPASSED, DECLINED, SKIPPED, STORED, UNSEEN
from markertrace.format.times import iso_time

_SAW = {STORED: "store", DECLINED: "no_store", SKIPPED: "no_budget_in_batch", BYPASSED: "bypassed", UNSEEN: "nothing"}


def bare_entry(choice: Choice, judgement: Judgement) -> Entry:
    """All that can be said without a trace."""
    return Entry(
        id=choice.id,
        choice=choice.number,
        status=judgement.status,
        closes=_numbered(judgement.closes),
        reasons=judgement.reasons,
        findings=[],
        tokens=len(choice.tokens),
        forced_indices=judgement.forced_indices,
        response_from=judgement.response_from,
    )


def untraced_entry(request: Untraced) -> Entry:
    """For a request that only the server recorded. Its time is that of its end."""
    entry = Entry(request.name, 0, UNKNOWN, [], [request.reason], findings=[], tokens=request.served.length)
    entry.time = _iso(request.time)
    return entry


def traced_entry(
    judged: Judged, vocabulary: Vocabulary, requested: SentRequest | None = None, *, with_output: bool
) -> Entry:
    """Where something is wrong, the entry holds its output even without `with_output`."""
    trace, choice, judgement = judged
    entry = bare_entry(choice, judgement)
    entry.engine, entry.time = trace.start.engine, _iso(trace.time)
    if not judgement.describes_output:
        return entry

    output = TracedOutput(trace, choice, judgement, vocabulary.roles(trace.start))
    entry.findings = find(output, requested, vocabulary)
    entry.budget = output.budget
    entry.reasoning_tokens = output.reasoning_tokens
    entry.spans = [(span.first, span.until) for span in output.spans]
    _add_evidence(entry.closes, output)
    if judgement.is_finished:
        entry.tail = len(trace.longest.tokens) - len(choice.tokens)
    if judgement.ending:
        entry.ended = Ending(judgement.ending, "response" if judgement.ending in ON_THE_RESPONSES_WORD else "trace")
    if with_output or entry.troubles or entry.faults:
        entry.output = _output(output)
    return entry


def as_ambiguous(entry: Entry, reason: Reason) -> Entry:
    """The same entry without all that came from its trace, once that may be another request's."""
    closes = _numbered([unknown_close(close.index, len(close.origins)) for close in entry.closes])
    return Entry(entry.id, entry.choice, UNKNOWN, closes, reasons=[reason], findings=[], tokens=entry.tokens)


def _iso(seconds: int | None) -> str | None:
    return None if seconds is None else iso_time(seconds)


def _numbered(closes: list[CloseVerdict]) -> list[Close]:
    return [Close(close.index, close.verdict, number, close.origins) for number, close in enumerate(closes, start=1)]


def _add_evidence(closes: list[Close], output: TracedOutput) -> None:
    trace = output.trace
    kept = {rank: view.kept_stores() for rank, view in trace.ranks.items()}
    for close in closes:
        if close.verdict == UNKNOWN:
            continue
        deciding = close.index + close.origins.index(close.verdict)
        close.shaping = list(output.shaping)
        close.ranks = [_rank_evidence(rank, view, kept[rank], deciding) for rank, view in trace.ranks.items()]
        if close.verdict == FORCED:
            _add_first_store(close, output.first_store_of(deciding))


def _add_first_store(close: Close, store: Store) -> None:
    close.first_forced_index = store.index
    close.logit = store.logit
    close.probability = store.probability
    close.was_argmax = None if store.top_token is None else store.top_token == store.token
    close.top_token = store.top_token
    close.accepted_draft = store.accepted_draft


def _rank_evidence(rank: int, view: RankTrace, kept: dict[int, Store], index: int) -> RankEvidence:
    evidence = RankEvidence(rank, _SAW[view.observations[index]], len(view.stores), len(kept))
    if store := kept.get(index):
        evidence.step, evidence.row = store.step, store.row
    return evidence


def _output(output: TracedOutput) -> Output:
    ranks = [_output_rank(rank, view) for rank, view in output.trace.ranks.items()]
    return output_of(output, output.trace.longest.tokens, output.trace.observations(), ranks)


def output_of(output: OutputStructure, token_ids: list[int], seen: str, ranks: list[OutputRank]) -> Output:
    return Output(
        token_ids=token_ids,
        seen=seen,
        spans=[(span.first, span.until) for span in output.spans],
        budget_lines=[due[0] for span in output.spans if (due := output.due(span))],
        ranks=ranks,
    )


def _output_rank(rank: int, view: RankTrace) -> OutputRank:
    steps = [OutputStep(step.number, step.index, step.rows_kept, step.observations) for step in view.steps]
    return OutputRank(rank, list(map(_output_store, view.stores)), steps)


def _output_store(store: Store) -> OutputStore:
    return OutputStore(
        index=store.index,
        step=store.step,
        row=store.row,
        kept=store.kept,
        token=store.token,
        logit=store.logit,
        probability=store.probability,
        top_token=store.top_token,
    )
