"""Rules about a log in the older format, and what one request's records there add up to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from markertrace.analyzers.facts.anvil import (
    AnvilEnd,
    AnvilLog,
    AnvilRank,
    AnvilRequest,
    AnvilStep,
    FlawedLine,
    GaveUp,
    Incident,
)
from markertrace.analyzers.facts.flaws import FlawKind
from markertrace.analyzers.verdicts.codes import Code, Reason
from markertrace.analyzers.verdicts.model import RankTrace, ServerStart, Step, Store, Trace
from markertrace.analyzers.verdicts.ruleset import RuleSet, all_reasons, first_reason
from markertrace.format.anvil import ANVIL
from markertrace.format.bodies import Settings
from markertrace.format.header import CUDA, Markers

MAX_INCIDENTS = 3
_CODE_OF_FLAW = {
    FlawKind.PAST_LIMIT: Code.PAST_LIMIT,
    FlawKind.MALFORMED: Code.MALFORMED_RECORD,
    FlawKind.CUT_SHORT: Code.MALFORMED_RECORD,
    FlawKind.SELF_CONTRADICTORY: Code.CONTRADICTORY_RECORDS,
    FlawKind.CONFLICT: Code.CONFLICTING_RECORDS,
}
_USUAL_CAUSE_OF_GAP: dict[str, str] = {
    Code.MISSING_START: " If the log was rotated, pass the older files too, or raise the runtime's max-size.",
    Code.MISSING_STEP: "",
    Code.MISSING_END: " The log was saved too soon, or the server died during this request.",
}


def judge_start(rule_set: RuleSet, log: AnvilLog, ranks: Sequence[int], signs_of_loss: str) -> ServerStart:
    """The format does not name its starts, so the whole log counts as one."""
    all_passed = bool(log.selftests) and all(selftest.passed for selftest in log.selftests)
    return ServerStart(
        format=ANVIL,
        engine=ANVIL,
        ranks=ranks,
        markers=_markers(*log.marker_ids) if log.marker_ids else None,
        selftest_device=CUDA if all_passed else None,
        headers={},
        reasons=[reason for rule in rule_set.anvil_start for reason in rule(log)],
        signs_of_loss=signs_of_loss,
    )


def trace_of(rule_set: RuleSet, log: AnvilLog, place: int, start: ServerStart) -> Trace:
    request = log.requests[place]
    reasons = [reason for rule in rule_set.anvil_request for reason in rule(log, request)]
    sound = {}
    for number, rank in sorted(request.ranks.items()):
        reason = first_reason(rule_set.anvil_rank, rank)
        if reason is None:
            sound[number] = rank
            continue
        cause = ""
        if reason.code in _USUAL_CAUSE_OF_GAP:
            signs = _describe_cut(log, request.number) or _describe_cut(log, None)
            cause = (signs + start.signs_of_loss) or _USUAL_CAUSE_OF_GAP[reason.code]
        reasons.append(Reason(reason.code, f"rank {number} {reason.message}.{cause}"))
    reasons += all_reasons(rule_set.anvil_sound_ranks, list(sound.values()))
    if sound:
        marker_ids = min(rank.steps[1].constants.marker_ids for rank in sound.values())
        start = replace(start, markers=_markers(*marker_ids))
    name = f"request {place}"
    return Trace(name, name, start, {number: _add_up(rank) for number, rank in sound.items()}, reasons)


def no_selftest_failed(log: AnvilLog) -> list[Reason]:
    """A receipt does not name its start, so one that failed touches every request."""
    failed = [selftest for selftest in log.selftests if not selftest.passed]
    if not failed:
        return []
    return [Reason(Code.SELFTEST_FAILED, f"{failed[0].where} is a gpu_selftest record that did not pass")]


def no_incident_touches_every_request(log: AnvilLog) -> list[Reason]:
    return incident_reasons(log, None)


def some_selftest_was_logged(log: AnvilLog) -> list[Reason]:
    if log.selftests:
        return []
    message = "the logs hold no gpu_selftest record. Pass the server's start-up log with --startup-logs."
    return [Reason(Code.MISSING_SELFTEST, message + _describe_cut(log, None))]


def no_incident_names_the_request(log: AnvilLog, request: AnvilRequest) -> list[Reason]:
    return incident_reasons(log, request.number)


def incident_reasons(log: AnvilLog, number: int | None) -> list[Reason]:
    incidents = [incident for incident in log.incidents.get(number, ()) if not _is_harmless(incident)]
    return [_reason_for(incident) for incident in incidents[:MAX_INCIDENTS]]


def _is_harmless(incident: Incident) -> bool:
    """A routine line that was cut has a whole copy, or shows as a gap. Any other might have told of a failure."""
    return isinstance(incident, FlawedLine) and incident.flaw.kind == FlawKind.CUT_SHORT and incident.begins_as_routine


def _reason_for(incident: Incident) -> Reason:
    if isinstance(incident, GaveUp):
        return Reason(Code.TRACER_GAVE_UP, f"{incident.where} says that the tracer gave up: {incident.cause}")
    return Reason(_CODE_OF_FLAW[incident.flaw.kind], incident.flaw.description)


def _describe_cut(log: AnvilLog, number: int | None) -> str:
    cuts = filter(_is_harmless, log.incidents.get(number, ()))
    return next((f" {_reason_for(cut).message}." for cut in cuts), "")


# The messages of the rules about one rank read on from "rank N".


def rank_has_its_start(rank: AnvilRank) -> Reason | None:
    return None if rank.start else Reason(Code.MISSING_START, "has no request_start record")


def rank_has_every_step(rank: AnvilRank) -> Reason | None:
    """A lost step may have held a store, so nothing after it can be called sampled."""
    # Without an end record, a gap just before the last step is reported as the missing end.
    expected = max(len(rank.steps), rank.end.steps) if rank.end else len(rank.steps) - 1
    for number in range(1, max(expected, 1) + 1):
        if number not in rank.steps:
            return Reason(Code.MISSING_STEP, f"has no step {number}")
    return None


def rank_has_its_end(rank: AnvilRank) -> Reason | None:
    return None if rank.end else Reason(Code.MISSING_END, "has no request_end record")


def first_step_agrees_with_the_start(rank: AnvilRank) -> Reason | None:
    assert rank.start
    constants = rank.steps[1].constants
    same_prompt = constants.boundary is None or constants.boundary.prompt_length == rank.start.prompt_length
    if same_prompt and constants.slot == rank.start.slot and constants.budget == rank.start.budget:
        return None
    return Reason(Code.CONTRADICTORY_RECORDS, "has another slot, budget or prompt in step 1 than in request_start")


def each_step_follows_from_the_last(rank: AnvilRank) -> Reason | None:
    assert rank.start
    first = rank.steps[1]
    length, markers = rank.start.prompt_length, first.markers_before
    for number, step in sorted(rank.steps.items()):
        takes_over = step.constants == first.constants and step.length == length and step.markers_before == markers
        if not takes_over or step.markers_after != _markers_after(step):
            message = f"has a step {number} that does not follow from those before it"
            return Reason(Code.CONTRADICTORY_RECORDS, message)
        length += len(step.tokens)
        markers = step.markers_after
    return None


def _markers_after(step: AnvilStep) -> tuple[list[int], ...]:
    """Where the markers must stand once the step's tokens are committed."""
    return tuple(
        before + [step.length + offset for offset, token in enumerate(step.tokens) if token == marker]
        for marker, before in zip(step.constants.marker_ids, step.markers_before, strict=True)
    )


def end_agrees_with_the_steps(rank: AnvilRank) -> Reason | None:
    assert rank.start and rank.end
    end = rank.end
    generated = sum(len(step.tokens) for step in rank.steps.values())
    if end == AnvilEnd(rank.start.slot, rank.start.prompt_length, len(rank.steps), generated):
        return None
    stated = f"{end.steps} steps and {end.generated} tokens after a prompt of {end.prompt_length} in slot {end.slot}"
    return Reason(Code.CONTRADICTORY_RECORDS, f"ends with {stated}, which its other records do not bear out")


def ranks_have_the_same_markers(ranks: Sequence[AnvilRank]) -> Reason | None:
    if len({rank.steps[1].constants.marker_ids for rank in ranks}) > 1:
        return Reason(Code.RANKS_DISAGREE, "the ranks have different marker ids")
    return None


def _markers(opening: int, closing: int) -> Markers:
    return Markers(start=(opening,), forced_end=(closing,), natural_end=(closing,))


def _add_up(rank: AnvilRank) -> RankTrace:
    trace = RankTrace(settings=_settings(rank), tokens=[], observations="", stores=[], steps=[], ended=True)
    observations = []
    for number, step in sorted(rank.steps.items()):
        index, rows_kept = len(trace.tokens), len(step.tokens)
        trace.tokens += step.tokens
        observations.append(step.observations[:rows_kept])
        trace.steps.append(Step(number, index, rows_kept, step.observations))
        trace.stores += [
            Store(
                step=number,
                index=index + store.row,
                row=store.row,
                kept=store.row < rows_kept,
                accepted_draft=store.row + 1 < rows_kept,
                token=store.token,
                logit=store.logit,
                probability=None,
                top_token=None,
                budget=step.constants.budget,
                last_open=store.last_open,
                last_close=store.last_close,
            )
            for store in step.stores
        ]
    trace.observations = "".join(observations)
    return trace


def _settings(rank: AnvilRank) -> Settings:
    assert rank.start
    first = rank.steps[1]
    opens, closes = first.markers_before
    boundary = first.constants.boundary
    return Settings(
        prompt_length=rank.start.prompt_length,
        prompt_digest=None,
        last_open=max(opens, default=-1),
        last_close=max(closes, default=-1),
        budget=rank.start.budget,
        max_tokens=rank.start.max_tokens,
        max_length=boundary.max_length if boundary else None,
        stop_ids=first.constants.stop_ids,
    )
