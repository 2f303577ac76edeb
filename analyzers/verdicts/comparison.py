"""Rules about a trace and its response together, in either format."""

from __future__ import annotations

from itertools import combinations

from markertrace.analyzers.facts.client import Choice
from markertrace.analyzers.verdicts.codes import UNKNOWN, Code, Reason
from markertrace.analyzers.verdicts.endings import ending_of, engine_stop
from markertrace.analyzers.verdicts.model import RankTrace, Trace
from markertrace.analyzers.verdicts.ruleset import CloseVerdict
from markertrace.format.anvil import ANVIL
from markertrace.format.masking import HIDDEN
from markertrace.format.records import BYPASSED, DECLINED, SKIPPED, STORED, UNSEEN

_SAME_RUN = "Check that both are from the same run."
SAVE_AGAIN = " Save the log again, a moment later."
_OBSERVATION_TEXT = {
    STORED: "a store",
    DECLINED: "no store",
    SKIPPED: "no budget in the batch",
    BYPASSED: "the budget's stage bypassed",
    UNSEEN: "nothing",
}


def every_rank_is_present(trace: Trace, choice: Choice) -> Reason | None:
    """An absent rank may have seen something else, or may be the only one that saw the store."""
    for rank in trace.start.ranks:
        if rank not in trace.ranks:
            message = f"the logs hold nothing of it from rank {rank}. Pass every rank's log."
            return Reason(Code.MISSING_RANK, message + trace.start.signs_of_loss)
    return None


def no_rank_is_unexpected(trace: Trace, choice: Choice) -> Reason | None:
    for rank in trace.ranks:
        if rank not in trace.start.ranks:
            expected = ", ".join(map(str, trace.start.ranks))
            return Reason(Code.UNEXPECTED_RANK, f"rank {rank} traced it, but the ranks are {expected}. See --ranks.")
    return None


def ranks_agree(trace: Trace, choice: Choice) -> Reason | None:
    for (rank, view), (other_rank, other) in combinations(_distinct_views(trace).items(), 2):
        if view.settings != other.settings:
            return Reason(Code.RANKS_DISAGREE, f"ranks {rank} and {other_rank} had different settings for it")
        index = _first_disagreement(view, other, trace.start.is_sharded)
        if index is not None:
            accounts = f"rank {rank} {_account(view, index)}; rank {other_rank} {_account(other, index)}"
            return Reason(Code.RANKS_DISAGREE, f"at {_place(index, view, other)}, {accounts}")
    return None


def _distinct_views(trace: Trace) -> dict[int, RankTrace]:
    """Ranks that saw just the same are checked once, under the first of them."""
    views: dict[int, RankTrace] = {}
    for rank, view in trace.ranks.items():
        if view not in views.values():
            views[rank] = view
    return views


def _first_disagreement(one: RankTrace, other: RankTrace, is_sharded: bool) -> int | None:
    stored = {index: store.token for index, store in one.kept_stores().items()}
    other_stored = {index: store.token for index, store in other.kept_stores().items()}
    shorter, longer = sorted((one, other), key=lambda rank: len(rank.tokens))
    for index in range(len(shorter.tokens)):
        if one.tokens[index] != other.tokens[index]:
            return index
        saw, other_saw = one.observations[index], other.observations[index]
        if is_sharded and UNSEEN in (saw, other_saw):
            continue  # another rank owned the row
        if saw != other_saw or stored.get(index) != other_stored.get(index):
            return index
    if shorter.ended and len(shorter.tokens) < len(longer.tokens):
        return len(shorter.tokens)
    return None


def _account(rank: RankTrace, index: int) -> str:
    if index >= len(rank.tokens):
        return "committed nothing"
    return f"committed {_spell(rank.tokens[index])} and saw {_OBSERVATION_TEXT[rank.observations[index]]}"


def _spell(token: int) -> str:
    return "text" if token == HIDDEN else f"token {token}"


def _place(index: int, *ranks: RankTrace) -> str:
    """The index, with its step where a record names that."""
    steps = [step.number for rank in ranks for step in rank.steps if 0 <= index - step.index < step.rows_kept]
    kept = [store for rank in ranks for store in rank.stores if store.kept and store.index == index]
    steps += [store.step for store in kept if store.step is not None]
    return f"step {steps[-1]}, index {index}" if steps else f"index {index}"


def response_is_a_prefix_of_the_commits(trace: Trace, choice: Choice) -> Reason | None:
    for rank, view in _distinct_views(trace).items():
        if view.tokens[: len(choice.tokens)] == choice.tokens:
            continue
        for index, (committed, returned) in enumerate(zip(view.tokens, choice.tokens, strict=False)):
            if committed != returned:
                message = (
                    f"at index {index}, rank {rank} committed {_spell(committed)}, but the response has {returned}"
                )
                return Reason(Code.SEQUENCE_MISMATCH, f"{message}. {_SAME_RUN}")
        counts = f"{len(view.tokens)} tokens were committed on rank {rank} and {len(choice.tokens)} returned"
        if view.ended:
            return Reason(Code.SEQUENCE_MISMATCH, f"{counts}. {_SAME_RUN}")
        advice = trace.start.signs_of_loss or SAVE_AGAIN
        return Reason(Code.INCOMPLETE_TRACE, f"{counts}, and the trace has no end.{advice}")
    return None


def nothing_was_committed_beyond_the_response(trace: Trace, choice: Choice) -> Reason | None:
    committed, returned = len(trace.longest.tokens), len(choice.tokens)
    if committed == returned:
        return None
    return Reason(
        Code.SEQUENCE_MISMATCH,
        f"{committed} tokens were committed and {returned} returned. The response is a prefix of the commits, "
        "as when a worker runs past a stop; --rules stop-aware allows for that.",
    )


def every_rank_has_ended(trace: Trace, choice: Choice) -> Reason | None:
    for rank, view in trace.ranks.items():
        if not view.ended:
            return Reason(Code.MISSING_END, f"rank {rank} has no end record, so it may have committed more")
    return None


def response_does_not_run_past_a_stop(trace: Trace, choice: Choice) -> Reason | None:
    settings, count = trace.longest.settings, len(choice.tokens)
    before_the_last = choice.tokens[:-1]
    if passed := [before_the_last.index(stop) for stop in settings.stop_ids if stop in before_the_last]:
        return Reason(Code.STOP_MISMATCH, f"the response goes on past the stop token at index {min(passed)}")
    if settings.max_tokens is not None and count > settings.max_tokens:
        return Reason(Code.STOP_MISMATCH, f"the response has {count} tokens, but max_tokens was {settings.max_tokens}")
    return None


def settings_explain_the_ending(trace: Trace, choice: Choice) -> Reason | None:
    settings = trace.longest.settings
    if ending_of(settings, choice):
        return None
    stated = f"finish_reason {choice.finish_reason!r:.40} and stop_reason {choice.stop_reason!r:.40}"
    if trace.start.format == ANVIL and not settings.stop_ids:
        message = f"the trace has no stop ids, so it cannot explain {stated}. --rules exact needs none."
        return Reason(Code.STOP_MISMATCH, message)
    traced = f"stop ids {list(settings.stop_ids)!s:.80} and max_tokens {settings.max_tokens}"
    return Reason(
        Code.STOP_MISMATCH,
        f"the response ends after {len(choice.tokens)} tokens with {stated}, which the traced {traced} do not explain. "
        "Check that it was saved whole.",
    )


def tokens_were_not_replayed(trace: Trace, choice: Choice) -> Reason | None:
    if "replay" in trace.longest.settings.shaping:
        return Reason(Code.REPLAYED_TOKENS, "trace_decode_token_ids dictated the tokens, so none was forced or sampled")
    return None


def every_row_was_observed(trace: Trace, choice: Choice) -> Reason | None:
    """Absence of a record is never "sampled"."""
    observations = trace.observations()[: len(choice.tokens)]
    if BYPASSED in observations:
        message = f"the batch had a budget, but its kernel did not run for index {observations.index(BYPASSED)}"
        return Reason(Code.UNOBSERVED_ROW, message)
    if UNSEEN in observations:
        message = f"no rank observed the row that index {observations.index(UNSEEN)} was committed from"
        return Reason(Code.UNOBSERVED_ROW, message)
    return None


def store_was_honoured(close: CloseVerdict) -> Reason | None:
    if close.verdict != UNKNOWN:
        return None
    message = f"the close at index {close.index} came from a row on which the budget had stored another token"
    return Reason(Code.STORE_NOT_HONOURED, message)


def request_has_finished(trace: Trace) -> Reason | None:
    """Without a response, only a stop token, a cap or an end record shows that no more tokens came."""
    shortest = trace.shortest
    count = len(shortest.tokens)
    if engine_stop(shortest) or any(view.ended and len(view.tokens) == count for view in trace.ranks.values()):
        return None
    lengths = {rank: len(view.tokens) for rank, view in trace.ranks.items()}
    if len(set(lengths.values())) == 1:
        stops = f"its records stop at {count} tokens"
    else:
        stops = ", ".join(f"rank {rank} stops at {length} tokens" for rank, length in lengths.items())
    advice = trace.start.signs_of_loss or " If it was still running, save the log again later."
    return Reason(Code.INCOMPLETE_TRACE, f"the request is unfinished: {stops}, and more may have followed.{advice}")
