"""Judges an output with the analyzer's own rules and findings, as a trace of one rank."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from markertrace.analyzers.facts.client import Choice
from markertrace.analyzers.facts.native import LoggedRequest, RequestKey
from markertrace.analyzers.findings.catalog import find
from markertrace.analyzers.findings.output import TracedOutput
from markertrace.analyzers.findings.vocabulary import Vocabulary
from markertrace.analyzers.verdicts import sets
from markertrace.analyzers.verdicts.codes import FORCED
from markertrace.analyzers.verdicts.judgement import judge
from markertrace.analyzers.verdicts.model import ServerStart
from markertrace.analyzers.verdicts.ranks import trace_of
from markertrace.analyzers.verdicts.ruleset import CloseVerdict
from markertrace.format.bodies import RecordBody
from markertrace.format.header import PASSED, WAIVED, Build, Header, Markers, SelftestSummary
from markertrace.format.records import NATIVE, UNSEEN
from markertrace.runtime_patches.live.verdict import LiveClose, LiveVerdict

#: The notes came with the tokens, so there is nothing to find a trace by.
_NO_KEY = RequestKey(name=b"", engine="", serial=b"")


class LiveJudge:
    """Judges the outputs of one engine. `roles` are the served tokenizer's, as in a header."""

    def __init__(self, markers: Markers, roles: Mapping[str, Sequence[int]]) -> None:
        self.markers, self.roles = markers, roles
        self._rule_set = sets.default_for(NATIVE)
        self._start = _start_of(markers, roles)
        self._vocabulary = Vocabulary()

    def judge(
        self, records: Sequence[RecordBody], tokens: list[int], finish_reason: str, stop_reason: int | str | None
    ) -> LiveVerdict:
        trace = trace_of(self._rule_set, LoggedRequest(_NO_KEY, {0: records}), self._start)
        choice = Choice(
            "the output",
            tokens=tokens,
            has_prompt_token_ids=False,  # the request's settings say all that the findings need of it
            finish_reason=finish_reason,
            stop_reason=stop_reason,
        )
        judgement = judge(self._rule_set, trace, choice)
        if not judgement.describes_output:
            closes = [LiveClose(close.index, close.verdict) for close in judgement.closes]
            return LiveVerdict(length=len(tokens), closes=closes, reasons=judgement.reasons)

        output = TracedOutput(trace, choice, judgement, self._vocabulary.roles(self._start))
        # Where a note is missing, a forced close would look like a budget that was not applied.
        findings = [] if UNSEEN in trace.observations() else find(output, None, self._vocabulary)
        return LiveVerdict(
            length=len(tokens),
            closes=[LiveClose(close.index, close.verdict, _probability(close, output)) for close in judgement.closes],
            forced_indices=judgement.forced_indices,
            has_lost_store=any(map(output.is_lost, output.stores)),
            reasoning_tokens=None if judgement.reasons else output.reasoning_tokens,
            findings=[finding.code for finding in findings],
            reasons=judgement.reasons,
            budget=output.settings.budget,
        )


def _start_of(markers: Markers, roles: Mapping[str, Sequence[int]]) -> ServerStart:
    """What a front end knows of its workers. One that fails a gate stops the server, so there are no reasons.

    The rest of a header only shapes the findings' advice, and a live verdict gives just their codes.
    """
    header = Header(
        build=Build(vllm="", releases=(), unlisted=False, patches=(), sources={}),
        ranks=1,
        topology={"sharded": False},
        markers=markers,
        shaping=(),
        roles=roles,
        device={"type": ""},
        selftest=SelftestSummary(
            status=PASSED, device=None, gates={"marker": PASSED, "sampling": WAIVED}, sources_sha256=None
        ),
    )
    return ServerStart(
        format=NATIVE, engine="", ranks=[0], markers=markers, selftest_device=None, headers={0: header}, reasons=[]
    )


def _probability(close: CloseVerdict, output: TracedOutput) -> float | None:
    if close.verdict != FORCED:
        return None
    probability = output.first_store_of(close.index + close.origins.index(FORCED)).probability
    return None if isinstance(probability, str) else probability  # a string stands for NaN
