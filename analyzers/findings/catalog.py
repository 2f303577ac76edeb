"""What went wrong and what to do, from the evidence alone. No finding changes a verdict."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice, pairwise

from markertrace.analyzers.findings import budget
from markertrace.analyzers.findings.finding import POST_STOP_TAIL
from markertrace.analyzers.findings.spans import History
from markertrace.analyzers.findings.vocabulary import Vocabulary
from markertrace.analyzers.model import Finding
from markertrace.analyzers.responses.requests import Asked
from markertrace.analyzers.verdicts import rules

MOST_OF_A_KIND = 20


def find(history: History, asked: Asked | None, vocabulary: Vocabulary) -> list[Finding]:
    kinds = [repeated_close(history), reasoning_exhausted(history), missing_stop_token(history)]
    if history.settings.budget is not None or history.stores:
        kinds += [budget.budget_not_applied(history), budget.budget_spent_by_prompt(history)]
    if history.stores:
        kinds += [budget.force_lost(history), budget.force_not_due(history), budget.forced_sequence_broken(history)]
        kinds.append(forced_in_tool_call(history))
    if asked:
        kinds.append(budget.budget_not_received(history, asked))
    if vocabulary.has_text:
        kinds.append(text_split_mismatch(history, vocabulary))
    found = [finding for kind in kinds for finding in islice(kind, MOST_OF_A_KIND)]
    return [*sorted(found, key=lambda finding: finding.at or 0), *post_stop_tail(history)]


def repeated_close(history: History) -> Iterator[Finding]:
    for index in history.stray_closes:
        by_budget = any(map(history.is_forced, range(index, index + len(history.markers.natural_end))))
        earlier = max((close for close in history.closes if close < index), default=None)
        yield Finding(
            "repeated_close",
            index,
            f"{'The budget forced' if by_budget else 'The model wrote'} a close at index {index} with no span open"
            + (f"; the one before was at index {earlier}." if earlier is not None else "."),
            "Run `markertrace selftest` on this build, and report it with a bundle of this request."
            if by_budget
            else "Raise the budget, or put a phrase that winds up the reasoning before the close in reasoning_end_str."
            if history.forced
            else "Check that the chat template opens the reasoning as the model expects.",
            {"earlier_close": earlier, "forced": by_budget},
        )


def _open_tool_call(history: History, first: int, index: int) -> int | None:
    opened = max((at for at in history.places("tool_start") if first <= at < index), default=None)
    return None if opened is None or any(opened < at < index for at in history.places("tool_end")) else opened


def forced_in_tool_call(history: History) -> Iterator[Finding]:
    for span in history.spans if history.places("tool_start") else ():
        index = next((at for at in history.due(span) if at in history.stores), None)
        if (
            index is not None
            and history.is_forced(index)
            and (opened := _open_tool_call(history, span.first, index)) is not None
        ):
            yield Finding(
                "forced_in_tool_call",
                index,
                f"The forced close at index {index} landed inside the tool call that opened at index {opened}.",
                "Raise the budget, or send none, for requests with tools: the budget does not see a call as an end.",
                {"tool_call": opened},
            )


def reasoning_exhausted(history: History) -> Iterator[Finding]:
    if history.ending not in ("max_tokens", "max_model_len") or not history.ends_in_reasoning:
        return
    count, spans = len(history.tokens), history.spans
    # Tokens between a close and the next open marker were an answer.
    answered = any(later.first - span.until > len(history.markers.start) for span, later in pairwise(spans))
    if answered or any(at >= spans[-1].first for at in history.places("tool_start")):
        return
    advice = "Set thinking_token_budget to leave room for one, or turn thinking off."
    if history.due(spans[-1]) and not history.forced:
        advice = "The budget should have ended it; see the finding before this one. Or turn thinking off."
    elif history.settings.budget is not None:
        advice = "Lower thinking_token_budget or raise the cap, to leave room for one. Or turn thinking off."
    yield Finding(
        "reasoning_exhausted",
        count - 1,
        f"All {count} tokens that {history.ending} allowed were spent before any answer.",
        advice,
        {"cap": history.ending, "tokens": count, "budget": history.settings.budget},
    )


def missing_stop_token(history: History) -> Iterator[Finding]:
    turns = history.places("turn_start")
    if not turns or history.settings.ignore_eos:
        return
    # An end of turn is the better token to stop on, so a tool call's end is named only where there is none.
    for index in (*history.places("turn_end"), *reversed(history.places("tool_end"))):
        token = history.tokens[index]
        later = [
            at for at in turns if at >= index and not (at == len(history.tokens) - 1 and history.ending == "stop_token")
        ]
        if later and token not in history.settings.stop_ids and index < len(history.tokens) - 1:
            yield Finding(
                "missing_stop_token",
                index,
                f"Token {token} at index {index} ends a turn but is not a stop token, so another turn followed.",
                f"Add {token} to eos_token_id in generation_config.json, to the request's stop_token_ids, or to "
                "--override-generation-config with the eos-override patch.",
                {"token": token, "stop_ids": list(history.settings.stop_ids), "next_turn": later[0]},
            )
            return


def text_split_mismatch(history: History, vocabulary: Vocabulary) -> Iterator[Finding]:
    choice = history.choice
    simple = len(history.spans) == 1 and not history.stray_closes and not history.places("turn_start")
    if not (choice.chat and simple and vocabulary.knows(choice.tokens)) or history.ending == "stop_string":
        return
    span, end = history.spans[0], len(choice.tokens) - (history.ending == "stop_token")
    first, last = max(span.first, 0), min([end if span.close is None else span.close, *history.places("tool_start")])
    reasoning, content = _bare(choice.reasoning), _bare(choice.content)
    thought = _bare(vocabulary.text(choice.tokens[first:last]))
    calls = history.places("tool_start") or choice.has_tool_calls
    answer = content if calls else _bare(vocabulary.text(choice.tokens[span.until : end]))
    # What stands before the open marker may go to either field.
    lead = _bare(vocabulary.text(choice.tokens[: max(first - len(history.markers.start), 0)]))
    if reasoning not in (thought, lead + thought) and not (calls and reasoning.startswith(thought)):
        index, problem = first, "drops or alters some of the reasoning"
        if thought and thought in content:
            problem = "puts the reasoning in content"
        elif answer and reasoning.endswith(answer):
            index, problem = span.until, "puts the answer in reasoning"
    elif content not in (answer, lead + answer):
        index, problem = (
            span.until,
            "puts the reasoning or its marker in content" if answer in content else "drops some of the answer",
        )
    else:
        return
    yield Finding(
        "text_split_mismatch",
        index,
        f"The token ids are right, but the response {problem}. The fault is the parser's, not the budget's.",
        "Check that --reasoning-parser fits this model and its chat template.",
        {"reasoning_characters": len(choice.reasoning), "content_characters": len(choice.content)},
    )


def _bare(text: str) -> str:
    """Parsers trim white space, and hold back a character that the last token left unfinished."""
    return "".join(text.split()).replace("\ufffd", "")


def post_stop_tail(history: History) -> Iterator[Finding]:
    count = len(history.tokens)
    tail = history.trace.longest.tokens[count:]
    if tail:
        forced = [
            at for at, s in rules.kept_stores(history.trace).items() if at >= count and s.token == tail[at - count]
        ]
        yield Finding(
            POST_STOP_TAIL,
            count,
            f"The workers committed {len(tail)} token{'s' if len(tail) > 1 else ''} that the client never got"
            + (f", with a forced one at index {min(forced)}." if forced else "."),
            "None: workers run ahead of the engine's stop.",
            {"tokens": len(tail), "forced_indices": sorted(forced)},
        )
