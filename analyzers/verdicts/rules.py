"""The frozen rules. A released set never changes its verdicts: a change is a new version. No I/O here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from markertrace.analyzers.model import Choice, RankTrace, Reason, Settings, Store, Trace
from markertrace.errors import MarkertraceError
from markertrace.format.records import BYPASSED, DECLINED, NATIVE, SKIPPED, STORED, UNSEEN, occurrences

FORCED, SAMPLED, UNKNOWN = "forced", "sampled", "unknown"
SIGHTS = {
    STORED: "a store",
    DECLINED: "no store",
    SKIPPED: "no budget in the batch",
    BYPASSED: "the budget's stage bypassed",
    UNSEEN: "nothing",
}

Rule = Callable[[Trace, Choice], Reason | None]


class RuleSet(NamedTuple):
    name: str
    rules: Sequence[Rule]


class Close(NamedTuple):
    at: int
    verdict: str
    origins: list[str]  # one for each token of the marker


class Judgement(NamedTuple):
    reasons: list[Reason]
    closes: list[Close]


def judge(rule_set: RuleSet, trace: Trace, choice: Choice) -> Judgement:
    """Each rule may rely on those before it. Any reason makes every close of the request unknown."""
    reasons = [*trace.start.reasons, *trace.reasons]
    for rule in rule_set.rules:
        if reasons:
            break
        if reason := rule(trace, choice):
            reasons.append(reason)
    marker = trace.start.markers.natural_end if trace.start.markers else ()
    indices = close_indices(choice.tokens, marker) if marker else []
    if reasons:
        return Judgement(reasons, [Close(index, UNKNOWN, [UNKNOWN] * len(marker)) for index in indices])

    stores = kept_stores(trace)
    closes = []
    for index in indices:
        origins = [origin(choice.tokens[i], stores.get(i)) for i in range(index, index + len(marker))]
        verdict = FORCED if FORCED in origins else UNKNOWN if UNKNOWN in origins else SAMPLED
        closes.append(Close(index, verdict, origins))
        if verdict == UNKNOWN:
            message = f"the close at index {index} came from a row on which the budget had stored another token"
            reasons.append(Reason("store_not_honoured", message))
    return Judgement(reasons, closes)


def origin(token: int, store: Store | None) -> str:
    """Only for a row that is known to have been observed."""
    if store is None:
        return SAMPLED
    return FORCED if store.token == token else UNKNOWN


def close_indices(tokens: Sequence[int], marker: Sequence[int]) -> list[int]:
    found: list[int] = []
    for index in occurrences(tokens, marker):
        if not found or index >= found[-1] + len(marker):
            found.append(index)
    return found


def kept_stores(trace: Trace) -> dict[int, Store]:
    return {store.at: store for rank in trace.ranks.values() for store in rank.stores if store.kept}


def merged_sight(trace: Trace) -> str:
    """Under batch-sharded sampling, each row was seen only by the rank that owned it."""
    views = {rank.seen for rank in trace.ranks.values()}
    if len(views) == 1:
        return views.pop()
    width = max(map(len, views))
    columns = zip(*(view.ljust(width, UNSEEN) for view in sorted(views)), strict=True)
    return "".join(next((letter for letter in column if letter != UNSEEN), UNSEEN) for column in columns)


def every_rank_is_present(trace: Trace, choice: Choice) -> Reason | None:
    """An absent rank may have seen something else, or may be the only one that saw the store."""
    if missing := [rank for rank in trace.start.ranks if rank not in trace.ranks]:
        message = f"the logs hold nothing of it from rank {missing[0]}. Pass every rank's log."
        return Reason("missing_rank", message + trace.start.losses)
    if extra := [rank for rank in trace.ranks if rank not in trace.start.ranks]:
        expected = ", ".join(map(str, trace.start.ranks))
        return Reason("unexpected_rank", f"rank {extra[0]} traced it, but the ranks are {expected}. See --ranks.")
    return None


def _distinct_views(trace: Trace) -> list[tuple[int, RankTrace]]:
    """Ranks that wrote the very same records share one view, which is checked once, under the first of them."""
    views: dict[int, tuple[int, RankTrace]] = {}
    for rank, view in trace.ranks.items():
        views.setdefault(id(view), (rank, view))
    return list(views.values())


def ranks_agree(trace: Trace, choice: Choice) -> Reason | None:
    views = _distinct_views(trace)
    for i, (rank, view) in enumerate(views):
        for other_rank, other in views[i + 1 :]:
            if view.settings != other.settings:
                return Reason("ranks_disagree", f"ranks {rank} and {other_rank} had different settings for it")
            index = _first_disagreement(view, other, trace.start.sharded)
            if index is not None:
                sights = f"rank {rank} {_sight(view, index)}; rank {other_rank} {_sight(other, index)}"
                return Reason("ranks_disagree", f"at {_step_of(index, view, other)}index {index}, {sights}")
    return None


def _first_disagreement(one: RankTrace, other: RankTrace, sharded: bool) -> int | None:
    stored, other_stored = ({s.at: s.token for s in rank.stores if s.kept} for rank in (one, other))
    rows = zip(one.tokens, other.tokens, one.seen, other.seen, strict=False)
    for index, (token, other_token, seen, other_seen) in enumerate(rows):
        both_saw = not sharded or UNSEEN not in (seen, other_seen)
        if token != other_token or (both_saw and (seen, stored.get(index)) != (other_seen, other_stored.get(index))):
            return index
    shorter, longer = sorted((one, other), key=lambda rank: len(rank.tokens))
    return len(shorter.tokens) if shorter.ended and len(shorter.tokens) < len(longer.tokens) else None


def _sight(rank: RankTrace, index: int) -> str:
    if index >= len(rank.tokens):
        return "committed nothing"
    return f"committed token {rank.tokens[index]} and saw {SIGHTS[rank.seen[index]]}"


def _step_of(index: int, *ranks: RankTrace) -> str:
    numbers = [step.number for rank in ranks for step in rank.steps if step.at <= index < step.at + step.kept]
    numbers += [store.step for rank in ranks for store in rank.stores if store.kept and store.at == index]
    return f"step {numbers[-1]}, " if numbers else ""


def response_is_a_prefix_of_the_commits(trace: Trace, choice: Choice) -> Reason | None:
    returned = choice.tokens
    for rank, view in _distinct_views(trace):
        if view.tokens[: len(returned)] == returned:
            continue
        for index, (committed, token) in enumerate(zip(view.tokens, returned, strict=False)):
            if committed != token:
                message = f"at index {index}, rank {rank} committed token {committed}, but the response has {token}"
                return Reason("sequence_mismatch", message + ". Check that both are from the same run.")
        counts = f"{len(view.tokens)} tokens were committed on rank {rank} and {len(returned)} returned"
        if view.ended:
            return Reason("sequence_mismatch", counts + ". Check that both are from the same run.")
        advice = trace.start.losses or " Save the log again, a moment later."
        return Reason("incomplete_trace", f"{counts}, and the trace has no end.{advice}")
    return None


def nothing_was_committed_beyond_it(trace: Trace, choice: Choice) -> Reason | None:
    committed, returned = len(trace.longest.tokens), len(choice.tokens)
    if committed != returned:
        return Reason(
            "sequence_mismatch",
            f"{committed} tokens were committed and {returned} returned. The response is a prefix of the commits, "
            "as when a worker runs past a stop; --rules stop-aware allows for that.",
        )
    if unended := [rank for rank, view in trace.ranks.items() if not view.ended]:
        return Reason("missing_end", f"rank {unended[0]} has no end record, so it may have committed more")
    return None


def ending(settings: Settings, choice: Choice) -> str | None:
    """What ended the response, or None if the settings do not explain its finish_reason."""
    count, finish = len(choice.tokens), choice.finish_reason
    if finish in ("repetition", "abort"):
        return finish
    if finish in ("stop", "tool_calls"):
        if count and choice.tokens[-1] in settings.stop_ids and choice.stop_reason in (None, choice.tokens[-1]):
            return "stop_token"
        if isinstance(choice.stop_reason, str):
            return "stop_string"
    if finish in ("length", "tool_calls"):
        if count == settings.max_tokens:
            return "max_tokens"
        if settings.prompt_length + count == settings.max_length:
            return "max_model_len"
    return None


def response_ends_where_the_engine_stops(trace: Trace, choice: Choice) -> Reason | None:
    settings, count = trace.longest.settings, len(choice.tokens)
    body = choice.tokens[:-1]
    if passed := [body.index(stop) for stop in settings.stop_ids if stop in body]:
        return Reason("stop_mismatch", f"the response goes on past the stop token at index {min(passed)}")
    if settings.max_tokens is not None and count > settings.max_tokens:
        return Reason("stop_mismatch", f"the response has {count} tokens, but max_tokens was {settings.max_tokens}")
    if ending(settings, choice) is None:
        return Reason(
            "stop_mismatch",
            f"the response ends after {count} tokens with finish_reason {choice.finish_reason!r:.40} and stop_reason "
            f"{choice.stop_reason!r:.40}, which the traced stop ids {list(settings.stop_ids)!s:.80} and max_tokens "
            f"{settings.max_tokens} do not explain. Check that it was saved whole.",
        )
    return None


def tokens_were_not_replayed(trace: Trace, choice: Choice) -> Reason | None:
    if "replay" in trace.longest.settings.shaping:
        return Reason("replayed_tokens", "trace_decode_token_ids dictated the tokens, so none was forced or sampled")
    return None


def every_row_was_observed(trace: Trace, choice: Choice) -> Reason | None:
    """Absence of a record is never "sampled"."""
    seen = merged_sight(trace)[: len(choice.tokens)]
    if BYPASSED in seen:
        message = f"the batch had a budget, but its kernel did not run for index {seen.index(BYPASSED)}"
        return Reason("unobserved_row", message)
    if UNSEEN in seen:
        return Reason("unobserved_row", f"no rank observed the row that index {seen.index(UNSEEN)} was committed from")
    return None


#: When these hold, the trace describes the response, whether or not it can be judged.
DESCRIBES_THE_RESPONSE = (every_rank_is_present, ranks_agree, response_is_a_prefix_of_the_commits)
_OBSERVED = (tokens_were_not_replayed, every_row_was_observed)
EXACT_1 = RuleSet("exact/1", (*DESCRIBES_THE_RESPONSE, nothing_was_committed_beyond_it, *_OBSERVED))
STOP_AWARE_1 = RuleSet("stop-aware/1", (*DESCRIBES_THE_RESPONSE, response_ends_where_the_engine_stops, *_OBSERVED))
_BY_NAME = {"exact/1": EXACT_1, "stop-aware/1": STOP_AWARE_1, "exact": EXACT_1, "stop-aware": STOP_AWARE_1}


def resolve(name: str) -> RuleSet:
    if name not in _BY_NAME:
        raise MarkertraceError(f"There is no rule set {name!r}. Choose one of: {', '.join(_BY_NAME)}.")
    return _BY_NAME[name]


def default_for(trace_format: str) -> RuleSet:
    return STOP_AWARE_1 if trace_format == NATIVE else EXACT_1
