"""One request's entry in a receipt."""

from __future__ import annotations

from typing import Any

from markertrace.analyzers.findings import catalog
from markertrace.analyzers.findings.finding import POST_STOP_TAIL
from markertrace.analyzers.findings.spans import History
from markertrace.analyzers.findings.vocabulary import Vocabulary
from markertrace.analyzers.model import Choice, RankTrace, Reason, Store, Trace
from markertrace.analyzers.responses.requests import Asked
from markertrace.analyzers.verdicts import rules
from markertrace.format.records import BYPASSED, DECLINED, SKIPPED, STORED, UNSEEN

Entry = dict[str, Any]
RECONCILED, UNKNOWN = "reconciled", "unknown"
_SAW = {STORED: "store", DECLINED: "no_store", SKIPPED: "no_budget_in_batch", BYPASSED: "bypassed", UNSEEN: "nothing"}
_ON_THE_RESPONSES_WORD = ("stop_string", "repetition", "abort")


def unjudged(choice: Choice, reasons: list[Reason], closes: list[Entry] | None = None) -> Entry:
    return {
        "id": choice.id,
        "choice": choice.number,
        "status": UNKNOWN if reasons else RECONCILED,
        "closes": closes or [],
        "reasons": [reason._asdict() for reason in reasons],
        "findings": [],
        "tokens": len(choice.tokens),
        "budget": None,
        "reasoning_tokens": None,
        "forced_indices": None,
        "ended": None,
        "tail": None,
        "engine": None,
    }


def unmatched(choice: Choice, reason: Reason, marker: list[int]) -> Entry:
    """`marker` is the close, if the logs leave no doubt about it."""
    indices = rules.close_indices(choice.tokens, marker) if marker else []
    closes = [_close(rules.Close(at, UNKNOWN, [UNKNOWN] * len(marker)), n) for n, at in enumerate(indices, start=1)]
    return unjudged(choice, [reason], closes)


def judged(
    rule_set: rules.RuleSet, trace: Trace, choice: Choice, asked: Asked | None, vocabulary: Vocabulary, full: bool
) -> Entry:
    """With `full`, or where something is wrong, the entry holds every token and row, for a report."""
    reasons, closes = rules.judge(rule_set, trace, choice)
    entry = unjudged(choice, reasons, [_close(close, n) for n, close in enumerate(closes, start=1)])
    entry["engine"] = trace.start.engine
    unsound = trace.reasons or trace.start.reasons
    if reasons and (unsound or any(rule(trace, choice) for rule in rules.DESCRIBES_THE_RESPONSE)):
        return entry

    history = History(trace, choice, [close.at for close in closes], vocabulary.roles(trace.start))
    found = catalog.find(history, asked, vocabulary)
    kept = {rank: {store.at: store for store in view.stores if store.kept} for rank, view in trace.ranks.items()}
    for close, item in zip(closes, entry["closes"], strict=True):
        if close.verdict != UNKNOWN:
            item |= _evidence(close, history, kept)
    entry["findings"] = [
        {"code": f.code, "index": f.at, "message": f.message, "next_step": f.next_step, "evidence": f.evidence}
        for f in found
    ]
    entry["budget"], entry["reasoning_tokens"] = history.settings.budget, history.reasoning_tokens
    entry["tail"] = len(trace.longest.tokens) - len(choice.tokens)
    if not reasons:
        entry["forced_indices"] = history.forced
    if history.ending:
        entry["ended"] = {
            "by": history.ending,
            "proof": "response" if history.ending in _ON_THE_RESPONSES_WORD else "trace",
        }
    if full or reasons or any(finding.code != POST_STOP_TAIL for finding in found):
        entry["output"] = _output(history)
    return entry


def withdrawn(entry: Entry, reason: Reason) -> Entry:
    """The same entry, once another one has cast doubt on its match."""
    closes = [
        _close(rules.Close(c["index"], UNKNOWN, [UNKNOWN] * len(c["origins"])), c["ordinal"]) for c in entry["closes"]
    ]
    return unjudged(Choice("", entry["id"], entry["choice"]), [reason], closes) | {"tokens": entry["tokens"]}


def _close(close: rules.Close, ordinal: int) -> Entry:
    return {"index": close.at, "verdict": close.verdict, "ordinal": ordinal, "origins": close.origins}


def _evidence(close: rules.Close, history: History, kept: dict[int, dict[int, Store]]) -> Entry:
    """What the model would have done is judged by the first forced token, as the later ones follow from it."""
    index = close.at + close.origins.index(close.verdict)
    evidence: Entry = {}
    if close.verdict == rules.FORCED:
        first, lead_in = index, len(history.markers.forced_end) - 1
        while index - first < lead_in and history.is_forced(first - 1):  # a phrase may come before the close
            first -= 1
        store = history.stores[first]
        evidence = {
            "first_forced_index": first,
            "logit": store.logit,
            "probability": store.probability,
            "was_argmax": None if store.top_token is None else store.top_token == store.token,
            "top_token": store.top_token,
            "accepted_draft": store.accepted_draft,
        }
    evidence["shaping"] = [*history.settings.shaping, *history.trace.start.header.get("shaping", ())]
    evidence["ranks"] = [_rank_evidence(rank, view, kept[rank], index) for rank, view in history.trace.ranks.items()]
    return evidence


def _rank_evidence(rank: int, view: RankTrace, kept: dict[int, Store], index: int) -> Entry:
    evidence: Entry = {
        "rank": rank,
        "saw": _SAW[view.seen[index]],
        "stores": len(view.stores),
        "stores_kept": len(kept),
    }
    if store := kept.get(index):
        evidence["step"], evidence["row"] = store.step, store.row
    return evidence


def _output(history: History) -> Entry:
    trace = history.trace
    budget = history.settings.budget
    return {
        "token_ids": trace.longest.tokens,
        "seen": rules.merged_sight(trace),
        "spans": [[span.first, span.until] for span in history.spans],
        "budget_lines": [] if budget is None else [due[0] for span in history.spans if (due := history.due(span))],
        "ranks": [
            {
                "rank": rank,
                "stores": [_store(store) for store in view.stores],
                "steps": [{"step": s.number, "index": s.at, "kept": s.kept, "rows": s.rows} for s in view.steps],
            }
            for rank, view in trace.ranks.items()
        ],
    }


def _store(store: Store) -> Entry:
    fields = ("step", "row", "kept", "token", "logit", "probability", "top_token")
    return {"index": store.at} | {name: getattr(store, name) for name in fields}
