"""Rules about one request's records from one rank, in our format, and what those records add up to.

The messages here read on from "rank N".
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from markertrace.analyzers.facts.flaws import Flaw, FlawKind
from markertrace.analyzers.facts.native import LoggedRequest, RankRecords
from markertrace.analyzers.verdicts.codes import Code, Reason
from markertrace.analyzers.verdicts.model import RankTrace, ServerStart, Step, Store, Trace
from markertrace.analyzers.verdicts.ruleset import RuleSet, first_reason
from markertrace.format.bodies import (
    KIND_OF_TYPE,
    Commit,
    End,
    Lost,
    Number,
    RecordBody,
    Resume,
    Settings,
    Steps,
    StoreRow,
    Stores,
)
from markertrace.format.masking import HIDDEN, Mark
from markertrace.format.records import STORED, UNSEEN

MAX_REASONS = 4
_ROTATION = " If older files were rotated away, raise the runtime's max-size, or MARKERTRACE_MAX_BYTES."
_CODE_OF_FLAW = {
    FlawKind.GAP: Code.MISSING_RECORD,
    FlawKind.CONFLICT: Code.CONFLICTING_RECORDS,
    FlawKind.MALFORMED: Code.MALFORMED_RECORD,
}


def trace_of(rule_set: RuleSet, request: LoggedRequest, start: ServerStart) -> Trace:
    ranks, reasons = {}, []
    judged: tuple[RankRecords, RankTrace | Reason] | None = None
    for rank, records in sorted(request.ranks.items()):
        if judged is None or records != judged[0]:  # ranks nearly always write the same records
            judged = records, _judge_rank(rule_set, records)
        result = judged[1]
        if isinstance(result, RankTrace):
            ranks[rank] = result
        else:
            cause = (start.signs_of_loss or _ROTATION) if result.code == Code.MISSING_RECORD else ""
            reasons.append(Reason(result.code, f"rank {rank} {result.message}.{cause}"))
    name, engine, serial = request.key
    key, settings = f"{name!r} {engine} {serial!r}", request.settings
    time = settings.time if settings else None
    return Trace(name.decode(errors="replace"), key, start, ranks, reasons[:MAX_REASONS], time=time)


def _judge_rank(rule_set: RuleSet, records: RankRecords) -> RankTrace | Reason:
    if reason := first_reason(rule_set.records, records):
        return reason
    rank = _add_up(records)
    return first_reason(rule_set.rank, rank) or rank


def records_are_in_their_places(records: RankRecords) -> Reason | None:
    """The request's own record comes first and only there, and nothing follows the end."""
    previous: RecordBody | None = None
    for record, _, _ in _with_counts(records):
        if isinstance(previous, End):
            in_place = False
        elif previous is None:
            in_place = isinstance(record, Settings | Lost)
        else:
            in_place = not isinstance(record, Settings)
        if not in_place:
            return Reason(Code.MALFORMED_RECORD, f"has a record of kind {KIND_OF_TYPE[type(record)]} out of its place")
        previous = record
    return None


def resumptions_follow_observed_tokens(records: RankRecords) -> Reason | None:
    for record, prompt_length, committed in _with_counts(records):
        if isinstance(record, Resume):
            handed = record.position - prompt_length
            if handed < 0:
                return Reason(Code.MALFORMED_RECORD, "resumes inside the prompt")
            if handed > committed:
                message = f"was handed {handed} output tokens, of which it had committed only {committed}"
                return Reason(Code.UNOBSERVED_ROW, message)
    return None


def lengths_add_up(records: RankRecords) -> Reason | None:
    for record, prompt_length, committed in _with_counts(records):
        if isinstance(record, Commit) and record.position != prompt_length + committed:
            message = f"commits at index {record.position - prompt_length} after {committed} tokens"
            return Reason(Code.CONTRADICTORY_RECORDS, message)
        if isinstance(record, End) and record.length != prompt_length + committed:
            message = f"ends at {record.length - prompt_length} tokens, but committed {committed}"
            return Reason(Code.CONTRADICTORY_RECORDS, message)
    return None


def tracer_did_not_give_up(records: RankRecords) -> Reason | None:
    for record, _, committed in _with_counts(records):
        if isinstance(record, Lost):
            return Reason(Code.TRACER_GAVE_UP, f"gave it up at index {committed}: {record.cause}")
    return None


def no_record_is_lost(records: RankRecords) -> Reason | None:
    """A lost record may have held a store, so nothing after it can be called sampled."""
    if not records:
        return Reason(Code.MISSING_RECORD, "has only a part of record 0")
    for record in records:
        if isinstance(record, Flaw):
            return Reason(_CODE_OF_FLAW[record.kind], record.description)
    return None


def _with_counts(records: RankRecords) -> Iterator[tuple[RecordBody, int, int]]:
    """Each record that can be trusted, with the prompt's length and the count of tokens committed before it."""
    prompt_length = committed = 0
    for record in records:
        if isinstance(record, Flaw):
            return
        yield record, prompt_length, committed
        if isinstance(record, Commit):
            committed += len(record.tokens)
        elif isinstance(record, Settings):
            prompt_length = record.prompt_length
        elif isinstance(record, Resume):
            committed = record.position - prompt_length
        elif isinstance(record, Lost):
            return


def stores_agree_with_commits(rank: RankTrace) -> Reason | None:
    """Both kinds of record say which committed rows were stored to."""
    kept = [store.index for store in rank.stores if store.kept]
    marked = {index for index in kept if 0 <= index < len(rank.observations) and rank.observations[index] == STORED}
    if len(kept) == len(marked) == rank.observations.count(STORED):
        return None
    return Reason(Code.CONTRADICTORY_RECORDS, "has stores and commits that disagree on which rows were stored to")


def steps_agree_with_commits(rank: RankTrace) -> Reason | None:
    for step in rank.steps:
        by_commit = rank.observations[max(step.index, 0) : max(step.index + step.rows_kept, 0)]
        by_step = step.observations.ljust(len(by_commit), UNSEEN)
        if not by_step.startswith(by_commit):
            return Reason(Code.CONTRADICTORY_RECORDS, f"has a step {step.number} that disagrees with its commit")
    return None


def _add_up(records: RankRecords) -> RankTrace:
    settings = records[0]
    assert isinstance(settings, Settings), "records_are_in_their_places comes first"
    prompt_length = settings.prompt_length
    rank = RankTrace(settings=settings, tokens=[], observations="", stores=[], steps=[], ended=False)
    for record in records:
        if isinstance(record, Commit):
            rank.tokens += record.tokens
            rank.observations += record.observations
            _reveal(rank, record.revealed)
        elif isinstance(record, Stores):
            rank.stores += [_store(row, prompt_length) for row in record.rows]
        elif isinstance(record, Steps):
            rank.steps += [
                Step(row.step, row.position - prompt_length, row.rows_kept, row.observations) for row in record.rows
            ]
        elif isinstance(record, Resume):
            _void_from(rank, record.position - prompt_length)
        elif isinstance(record, End):
            rank.ended = True
    if not rank.ended:
        # A store is written before its commit, so the last ones may have none yet.
        rank.stores = [store for store in rank.stores if not store.kept or store.index < len(rank.tokens)]
    return rank


def _reveal(rank: RankTrace, marks: Sequence[Mark]) -> None:
    for position, token in marks:
        index = position - rank.settings.prompt_length
        if index >= 0 and rank.tokens[index] == HIDDEN:  # a marker may begin in the prompt
            rank.tokens[index] = token


def _store(row: StoreRow, prompt_length: int) -> Store:
    return Store(
        step=row.step,
        index=row.position - prompt_length,
        row=row.row,
        kept=row.row < row.rows_kept,
        accepted_draft=row.row + 1 < row.rows_kept,  # a later row is kept only if this one's draft was accepted
        token=row.token,
        logit=None if row.logit is None else _finite(row.logit),
        probability=_finite(row.probability),
        top_token=row.top_token,
        budget=row.budget,
        last_open=row.last_open,
        last_close=row.last_close,
    )


def _void_from(rank: RankTrace, index: int) -> None:
    """When it preempts a request, the scheduler may drop tokens that the worker has already committed."""
    del rank.tokens[index:]
    rank.observations = rank.observations[:index]
    for store in rank.stores:
        if store.index >= index:
            store.kept = store.accepted_draft = False
    for step in rank.steps:
        step.rows_kept = max(0, min(step.rows_kept, index - step.index))


def _finite(value: Number) -> Number:
    """Python reads 1e999 as infinity, which a receipt could not hold."""
    return value if isinstance(value, str) or abs(value) < 1e300 else "inf"
