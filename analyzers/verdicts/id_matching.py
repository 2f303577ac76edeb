"""Finds a response's trace by its id, with or without token ids, and joins the server's records to the traces.

Requests with one id stay apart where their prompts, their caps or the server's records of them differ. As in
`matching.py`, a request stays a candidate until the evidence rules it out.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, islice, takewhile

from markertrace.analyzers.facts.client import Choice, Route, Stated
from markertrace.analyzers.facts.native import LoggedRequest, NativeLog
from markertrace.analyzers.verdicts.candidates import Candidate, Crowd, Known
from markertrace.analyzers.verdicts.codes import Code, Reason
from markertrace.analyzers.verdicts.matching import MAX_NAMES, NativeMatcher, some_request_fits
from markertrace.analyzers.verdicts.model import Trace
from markertrace.analyzers.verdicts.ruleset import RuleSet, Search, Unmatched, Untraced, first_reason
from markertrace.analyzers.verdicts.samples import may_be_a_siblings
from markertrace.analyzers.verdicts.served import join, why_untraced
from markertrace.format.bodies import Settings
from markertrace.format.names import request_name, worker_name
from markertrace.format.served import ServedOutput

_CHAT_ID_THAT_VLLM_MADE = re.compile(r"chatcmpl-[0-9a-f]{16,32}")

#: A candidate with its trace. It has none if only the server recorded it.
_Found = tuple[Candidate, Trace | None]


class IdMatcher(NativeMatcher):
    def __init__(self, rule_set: RuleSet, log: NativeLog, signs_of_loss: str) -> None:
        super().__init__(rule_set, log, signs_of_loss)
        self._crowds: dict[str, Crowd] = {}

    def outputs_behind(self, choice: Choice) -> list[Choice]:
        """Built-in tools on /v1/responses make one output a turn. The response's text and usage span them all."""
        if choice.route != Route.RESPONSES or choice.id is None:
            return [choice]
        turns = self._count_turns(choice.id, choice.stated)
        if turns <= 1:
            return [choice]
        without_text = replace(choice, content="", reasoning="", stated=Stated(), siblings=turns, is_a_turn=True)
        return [replace(without_text, number=turn) for turn in range(turns)]

    def _count_turns(self, response_id: str, stated: Stated) -> int:
        """Those that the logs lack count too, as far as the response's usage shows them."""
        names = list(takewhile(self._log.has, (_numbered(response_id, turn) for turn in count())))
        if stated.turns is not None:
            return max(stated.turns, len(names))
        if len(names) <= 1 or stated.output_tokens is None:
            return len(names)  # the rules compare an only turn with the usage
        records = [self._log.all_named(name).served for name in names]
        if not all(records):
            return len(names)
        recorded_tokens = sum(record.length for of_a_turn in records for record in of_a_turn)
        return len(names) + 1 if recorded_tokens < stated.output_tokens else len(names)

    def match(self, choice: Choice) -> Trace | Unmatched:
        failure = first_reason(self._rule_set.delivery, choice)
        if failure is None:
            return super().match(choice)
        if choice.id is None:
            return Unmatched(Reason(failure.code, f"{failure.message} {self._where_to_look()}"))
        match = self._match_by_search(choice)
        if isinstance(match, Unmatched):
            return Unmatched(Reason(failure.code, f"{failure.message} No trace is shown, as {match.reason.message}"))
        return match

    def all_traces(self, is_wanted: Callable[[str], bool]) -> Iterator[Trace | Untraced]:
        for name in filter(is_wanted, self._log.names()):
            named = self._log.all_named(name)
            joined = join(named)
            for request in named.requests:
                yield self._served_trace(request, joined.by_request.get(request.key))
            for record in joined.untraced:
                yield Untraced(name, record, why_untraced(record, self._signs_of_loss))

    def _where_to_look(self) -> str:
        names = list(islice(self._log.names(), MAX_NAMES + 1))
        advice = "It has no id to find its trace by."
        if not names:
            return f"{advice} The logs hold no request at all."
        if len(names) <= MAX_NAMES:
            return f"{advice} The logs hold {', '.join(names)}: see `markertrace show {names[0]} --logs ...`."
        return f"{advice} Leave out --response to see the traces, and pick the time with --since and --until."

    def _search(self, choice: Choice) -> Search:
        if choice.id is None:
            return super()._search(choice)
        known = Known.of(choice, has_failed=first_reason(self._rule_set.delivery, choice) is not None)
        named = list(self._with_its_names(choice, choice.id, known))
        same_prompt = [found for found in named if found[0].may_have_the_prompt(known)]
        left = [found for found in same_prompt if not found[0].is_only_the_prefill(known)]
        if len(left) > 1:
            # If none has the output, the rules say how the only one differs, or that there are several.
            left = [found for found in left if found[0].may_have_the_output(known)] or left
        fits = [trace for _, trace in left if trace]
        return Search(
            fits=fits,
            fit_may_be_a_sibling=any(may_be_a_siblings(trace.name, choice, self._log) for trace in fits),
            untraced=[candidate.served for candidate, trace in left if candidate.served and not trace],
            has_other_prompt=bool(named) and not same_prompt,
            has_only_a_prefill=bool(same_prompt) and not left,
        )

    def _with_its_names(self, choice: Choice, response_id: str, known: Known) -> Iterator[_Found]:
        for name in self._names(choice, response_id):
            # The Rust front end writes no record, so a request that has one was named after another id.
            must_be_rusts = choice.route == Route.COMPLETIONS and name in _rust_completion_names(choice, response_id)
            for candidate, trace in self._named(name, known):
                if not (must_be_rusts and candidate.served):
                    yield candidate, trace

    def _names(self, choice: Choice, response_id: str) -> list[str]:
        """Each name that this choice can have, on any route and behind either front end."""
        if choice.route == Route.RESPONSES:
            turn = _numbered(response_id, choice.number)
            return [turn] if choice.is_a_turn else [turn, request_name(response_id)]
        names = list(dict.fromkeys(self._worker_names(choice, response_id)))
        if any(map(self._log.has, names)):
            return names
        # The rest come second, as `cmpl-a-0` is also what the Python front end makes of the id `cmpl-a`.
        if choice.route == Route.COMPLETIONS:
            return _other_completion_names(choice, response_id)
        if choice.route == Route.CHAT and _CHAT_ID_THAT_VLLM_MADE.fullmatch(response_id):
            return [_numbered(response_id, choice.number)]  # /v1/chat/completions/batch
        return names

    def _named(self, name: str, known: Known) -> list[_Found]:
        if not self._log.is_crowded(name):
            return list(self._all_named(name))
        if name not in self._crowds:
            self._crowds[name] = Crowd([candidate for candidate, _ in self._all_named(name)])
        return [
            (candidate, candidate.key and self._served_trace(self._log.request(candidate.key), candidate.served))
            for candidate in self._crowds[name].few(known)
        ]

    def _all_named(self, name: str) -> Iterator[_Found]:
        named = self._log.all_named(name)
        joined = join(named)
        for request in named.requests:
            trace = self._served_trace(request, joined.by_request.get(request.key))
            yield Candidate(request.key, _agreed_settings(trace), trace.served), trace
        for record in [*joined.untraced, *joined.perhaps_untraced]:
            yield Candidate(None, None, record), None

    def _served_trace(self, request: LoggedRequest, served: ServedOutput | None) -> Trace:
        trace = self._trace(request)
        trace.served = served
        return trace


def _numbered(response_id: str, number: int) -> str:
    return request_name(f"{response_id}_{number}")


def _rust_completion_names(choice: Choice, response_id: str) -> list[str]:
    """The Rust front end numbers no prompt when there is only one."""
    names = [worker_name(response_id, sample=choice.number)]
    if choice.number == 0 and choice.siblings == 1:
        names.append(worker_name(response_id))
    return names


def _other_completion_names(choice: Choice, response_id: str) -> list[str]:
    names = _rust_completion_names(choice, response_id)
    if choice.was_streamed:  # one that broke off need not show how many choices it had
        names.append(worker_name(response_id, sample=choice.number, prompt=0))
    return names


def _agreed_settings(trace: Trace) -> Settings | None:
    """A rank that could not be read, or that disagrees, may have had any."""
    if trace.reasons or not trace.ranks:
        return None
    first, *others = (view.settings for view in trace.ranks.values())
    return first if all(other == first for other in others) else None


def no_untraced_request_fits_too(search: Search, choice: Choice) -> Reason | None:
    if not search.fits or not search.untraced:
        return None
    message = (
        "the server recorded another request with its id, of which the workers' logs hold nothing. "
        "Pass every worker's log, and give each request its own X-Request-Id."
    )
    return Reason(Code.AMBIGUOUS_REQUEST, message)


def fit_is_no_other_choice(search: Search, choice: Choice) -> Reason | None:
    if not search.fit_may_be_a_sibling:
        return None
    message = (
        f"{search.fits[0].name} fits it, but may be another of the response's choices, "
        "as the logs do not show how those divide into prompts and samples. "
        "Pass the whole response and every log, older files too, or send return_token_ids."
    )
    return Reason(Code.AMBIGUOUS_REQUEST, message)


def log_has_tokens_to_match_by(search: Search, choice: Choice) -> Reason | None:
    """Without a digest of the prompt and the text's tokens, any request of the same shape would fit."""
    if choice.id is not None or not any(trace.is_masked for trace in search.fits):
        return None
    message = "it has no id, and a log of markers only has no tokens to find it by. Keep the response's id."
    return Reason(Code.AMBIGUOUS_REQUEST, message)


def some_trace_fits(search: Search, choice: Choice) -> Reason | None:
    if search.untraced:
        return why_untraced(search.untraced[0], search.signs_of_loss)
    if search.has_only_a_prefill:
        return Reason(Code.NO_MATCHING_TRACE, "the logs hold only its prefill. Pass the decoding engine's log too.")
    return some_request_fits(search, choice)
