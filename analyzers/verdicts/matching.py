"""Finds the traced request that a response belongs to, in our format.

A response with an id matches on that id and its prompt. One without matches on its prompt and its tokens. Either way,
a request stays a candidate until the evidence rules it out, so a damaged twin still makes the match ambiguous.
"""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized

from markertrace.analyzers.facts.client import Choice, Route
from markertrace.analyzers.facts.native import LoggedRequest, NativeLog, ProcessRecords
from markertrace.analyzers.verdicts.codes import Code, Reason
from markertrace.analyzers.verdicts.contents import seems_to_differ, surely_differs
from markertrace.analyzers.verdicts.judgement import may_belong_to
from markertrace.analyzers.verdicts.model import Trace
from markertrace.analyzers.verdicts.ranks import trace_of
from markertrace.analyzers.verdicts.ruleset import RuleSet, Search, Unmatched, Untraced, first_reason
from markertrace.analyzers.verdicts.starts import describe_drops, judge_start
from markertrace.analyzers.verdicts.token_index import TokenIndex
from markertrace.format.names import worker_name
from markertrace.format.records import digest_of

MAX_NAMES = 3
_KEEP_THE_ID = "Keep the response's id."
_BEAM_NAME = re.compile(r"(.+?)(?:-[0-9]+)?-[0-9a-f]{16,32}-beam-[0-9]+")


class NativeMatcher:
    def __init__(self, rule_set: RuleSet, log: NativeLog, signs_of_loss: str) -> None:
        self._rule_set = rule_set
        self._log = log
        engines: dict[str, list[ProcessRecords]] = defaultdict(list)
        for process in log.processes():
            engines[process.engine].append(process)
        self._starts = {name: judge_start(rule_set, processes, signs_of_loss) for name, processes in engines.items()}
        self.starts = list(self._starts.values())
        drops = [sentence for processes in engines.values() if (sentence := describe_drops(processes))]
        self._signs_of_loss = signs_of_loss + "".join(drops[:2])
        self._tracer_dropped_records = bool(drops)
        #: Searches by content that found several requests. The response of each will ask the same.
        self._twins: dict[tuple[str, str], Search] = {}

    def outputs_behind(self, choice: Choice) -> list[Choice]:
        return [choice]

    def match(self, choice: Choice) -> Trace | Unmatched:
        if reason := first_reason(self._rule_set.response, choice):
            return Unmatched(reason, self._claim_of_unjudged(choice))
        return self._match_by_search(choice)

    def _match_by_search(self, choice: Choice) -> Trace | Unmatched:
        search = self._search(choice)
        if not search.fits:
            search = self._with_likely_causes(search, choice)
        reason = first_reason(self._rule_set.search, search, choice)
        return Unmatched(reason) if reason else search.fits[0]

    def doubts(self, claims: Mapping[str, Sized]) -> Iterator[tuple[str, Reason]]:
        for key, responses in claims.items():
            if reason := first_reason(self._rule_set.claims, len(responses)):
                yield key, reason

    def all_traces(self, is_wanted: Callable[[str], bool]) -> Iterator[Trace | Untraced]:
        return map(self._trace, self._requests(filter(is_wanted, self._log.names())))

    def _requests(self, names: Iterable[str]) -> Iterator[LoggedRequest]:
        for name in names:
            yield from self._log.all_named(name).requests

    def _trace(self, request: LoggedRequest) -> Trace:
        return trace_of(self._rule_set, request, self._starts[request.key.engine])

    def _search(self, choice: Choice) -> Search:
        digest = digest_of(choice.prompt)
        return self._by_content(choice, digest) if choice.id is None else self._by_id(choice, choice.id, digest)

    def _claim_of_unjudged(self, choice: Choice) -> str | None:
        """A response that cannot be judged still shows that a request was made, and the trace may be of that one."""
        if choice.id is None and not choice.has_prompt:
            return None
        fits = self._search(choice).fits
        return fits[0].key if len(fits) == 1 and may_belong_to(fits[0], choice) else None

    def _by_id(self, choice: Choice, response_id: str, digest: str) -> Search:
        names = dict.fromkeys(self._worker_names(choice, response_id))
        named = [self._trace(request) for name in names for request in self._log.named(name, digest)]
        fits = [trace for trace in named if not choice.has_prompt or _may_have_prompt(trace, digest)]
        return Search(fits, has_other_prompt=bool(named) and not fits)

    def _worker_names(self, choice: Choice, response_id: str) -> list[str]:
        """Each name that vLLM can have given this choice. A response does not say what its n was."""
        if choice.route != Route.COMPLETIONS:
            numbered = worker_name(response_id, sample=choice.number)
            is_only_choice = choice.number == 0 and choice.siblings == 1
            return [worker_name(response_id), numbered] if is_only_choice else [numbered]

        names = [worker_name(response_id, prompt=choice.number)]  # if n was 1
        for n in self._possible_sample_counts(response_id, choice.siblings):
            prompt, sample = divmod(choice.number, n)
            names.append(worker_name(response_id, sample=sample, prompt=prompt))
        return names

    def _possible_sample_counts(self, response_id: str, choices: int) -> list[int]:
        """The values of n above 1 that a completion can have had: six choices are 3 prompts x 2, 2 x 3 or 1 x 6."""

        def times_traced(sample: int) -> int:
            return self._log.count(worker_name(response_id, sample=sample, prompt=0))

        counts = [n for n in range(2, choices + 1) if choices % n == 0]
        if len(counts) > 1 and times_traced(0) == 1:
            # Only one request used this id. Samples count from 0, so if it has a sample 2, then n was not 2.
            counts = [n for n in counts if not times_traced(n)]
        return counts

    def _by_content(self, choice: Choice, digest: str) -> Search:
        contents = digest, digest_of(choice.tokens)
        if contents in self._twins:
            return self._twins[contents]
        fits, not_ruled_out = [], []
        for request in map(self._log.request, self._token_index.candidates(digest, choice.tokens)):
            if not all(seems_to_differ(records, choice) for records in request.ranks.values()):
                fits.append(self._trace(request))
            elif not all(surely_differs(records, choice) for records in request.ranks.values()):
                not_ruled_out.append(self._trace(request))
        search = Search(fits, not_ruled_out, tracer_dropped_records=self._tracer_dropped_records)
        if len(fits) > 1:
            self._twins[contents] = search
        return search

    @functools.cached_property
    def _token_index(self) -> TokenIndex:
        return TokenIndex(self._requests(self._log.names()), self._log.request, self._trace)

    def _with_likely_causes(self, search: Search, choice: Choice) -> Search:
        failed_start = None
        if not any(self._log.names()):
            failures = (reason for start in self.starts for reason in start.reasons)
            failed_start = next((reason for reason in failures if reason.code == Code.SELFTEST_FAILED), None)
        is_beam_search = choice.id is not None and choice.id in self._beam_search_ids
        return search._replace(
            is_beam_search=is_beam_search, failed_start=failed_start, signs_of_loss=self._signs_of_loss
        )

    @functools.cached_property
    def _beam_search_ids(self) -> set[str]:
        return {beam[1] for name in self._log.names() if (beam := _BEAM_NAME.fullmatch(name))}


def _may_have_prompt(trace: Trace, digest: str) -> bool:
    if trace.reasons:
        return True  # a rank that could not be read might have had any prompt
    return any(rank.settings.prompt_digest == digest for rank in trace.ranks.values())


def at_most_one_request_fits(search: Search, choice: Choice) -> Reason | None:
    """Two requests can share every token and still differ in verdict, as their budgets may differ."""
    if len(search.fits) <= 1:
        return None
    if choice.id is None:
        message = f"it has no id, and may be any of the traced requests {_names(search.fits)}. {_KEEP_THE_ID}"
    else:
        message = "several traced requests fit it. Give each request its own X-Request-Id."
    return Reason(Code.AMBIGUOUS_REQUEST, message)


def other_requests_are_ruled_out(search: Search, choice: Choice) -> Reason | None:
    if not search.not_ruled_out or not _has_one_sound_fit(search):
        return None
    return Reason(Code.AMBIGUOUS_REQUEST, f"it has no id, and {search.fits[0].name} fits it.{_describe_doubt(search)}")


def its_own_trace_was_not_dropped(search: Search, choice: Choice) -> Reason | None:
    if not search.tracer_dropped_records or not _has_one_sound_fit(search):
        return None
    message = f"it has no id, and {search.fits[0].name} fits it. But the tracer dropped records, perhaps a twin's."
    return Reason(Code.AMBIGUOUS_REQUEST, f"{message} {_KEEP_THE_ID}")


def _has_one_sound_fit(search: Search) -> bool:
    """A fit with damaged records gives no verdict anyway, and its own reasons say more."""
    return len(search.fits) == 1 and not search.fits[0].reasons


def _describe_doubt(search: Search) -> str:
    if not search.not_ruled_out:
        return ""
    return (
        f" The records of {_names(search.not_ruled_out)} have a gap or no end, so a preemption may have voided the "
        "tokens that differ there. Keep the response's id, or save the log again once every request has ended."
    )


def _names(traces: Sequence[Trace]) -> str:
    names = ", ".join(trace.name for trace in traces[:MAX_NAMES])
    return names if len(traces) <= MAX_NAMES else f"{names} and {len(traces) - MAX_NAMES} more"


def prompt_is_the_traced_one(search: Search, choice: Choice) -> Reason | None:
    if search.has_other_prompt:
        return Reason(Code.PROMPT_MISMATCH, "the traced request with its id had another prompt. Is it from this run?")
    return None


def was_not_a_beam_search(search: Search, choice: Choice) -> Reason | None:
    if search.is_beam_search:
        return Reason(Code.BEAM_SEARCH, "beam search picks its tokens in the API server, where they cannot be traced")
    return None


def server_got_past_its_selftest(search: Search, choice: Choice) -> Reason | None:
    return search.failed_start


def some_request_fits(search: Search, choice: Choice) -> Reason | None:
    if search.fits:
        return None
    if choice.id is None:
        message = "it has no id, and no traced request has its prompt and its tokens." + _describe_doubt(search)
    else:
        message = (
            "the logs hold no request with its id. "
            "Check that the log is from this run, was saved after the response came, and has not been rotated."
        )
    return Reason(Code.NO_MATCHING_TRACE, message + search.signs_of_loss)


def trace_has_one_response(responses: int) -> Reason | None:
    """If two fit it, one of them came from a request that the logs lack."""
    if responses == 1:
        return None
    message = "two responses fit its one traced request. Pass each response once, with an id of its own."
    return Reason(Code.AMBIGUOUS_REQUEST, message)
