"""An output with no trace: its structure comes from the response's ids, and its settings from the request."""

from __future__ import annotations

from markertrace.analyzers.facts.client import Choice
from markertrace.analyzers.facts.request import SentRequest
from markertrace.analyzers.findings.conventions import Conventions
from markertrace.analyzers.findings.output import Output
from markertrace.analyzers.findings.prompts import PromptEnd, prompt_end_of_ids
from markertrace.analyzers.findings.request_fields import budget_in_place
from markertrace.analyzers.verdicts.codes import FORCED, SAMPLED, Verdict
from markertrace.analyzers.verdicts.judgement import close_indices
from markertrace.format.header import Markers
from markertrace.format.records import occurrences


class UntracedOutput(Output):
    """Only for a choice that has token ids, and conventions that have markers."""

    def __init__(self, choice: Choice, conventions: Conventions, request: SentRequest | None) -> None:
        markers = conventions.markers
        assert markers
        self.conventions = conventions
        has_request, request = request is not None, request or SentRequest()
        budget = budget_in_place(request, choice)
        #: Another server may read a budget where vLLM does not, and an SDK moves `extra_body` to the top level.
        self._may_have_another_budget = budget is None and bool(request.budgets)
        closes = close_indices(choice.tokens, markers.natural_end)
        if choice.has_prompt:
            prompt = prompt_end_of_ids(choice.prompt, markers, conventions.roles)
        else:
            prompt = _likely_prompt_end(choice, closes, markers)
        super().__init__(
            choice=choice,
            markers=markers,
            roles=conventions.roles,
            prompt=prompt,
            closes=closes,
            ending=_ending(choice, conventions),
            budget=budget.value if budget else None,
            knows_the_budget=has_request,
            stop_ids=request.stop_token_ids,
            ignore_eos=request.ignore_eos,
            shaping=request.shaping,
        )

    def hints(self) -> list[Verdict | None]:
        """For each close, the origin that it is consistent with. These are no verdicts: nothing observed the rows.

        A close past the budget has none. It may end a forced phrase, or the budget may not have acted.
        """
        if self._may_have_another_budget or not (self.knows_the_budget and self.choice.has_prompt):
            return [None] * len(self.closes)
        hints: dict[int, Verdict | None] = {}
        for span in self.spans:
            if span.close is not None and (due := self.due(span)):
                hints[span.close] = FORCED if due[0] >= span.close else None
        return [hints.get(close, SAMPLED) for close in self.closes]


def _likely_prompt_end(choice: Choice, closes: list[int], markers: Markers) -> PromptEnd:
    """Reasoning that comes before any open marker is taken to have been opened by the prompt's last token."""
    first_open = next(occurrences(choice.tokens, markers.start), None)
    if closes:
        return PromptEnd(since_open=0) if first_open is None or closes[0] < first_open else PromptEnd()
    return PromptEnd(since_open=0) if first_open is None and choice.reasoning else PromptEnd()


def _ending(choice: Choice, conventions: Conventions) -> str | None:
    """On the response's word."""
    if choice.finish_reason == "length":
        return "max_tokens"
    if choice.finish_reason not in ("stop", "tool_calls"):
        return choice.finish_reason if choice.finish_reason in ("abort", "repetition") else None
    if isinstance(choice.stop_reason, str):
        return "stop_string"
    last = choice.tokens[-1]
    # Some servers leave the stop token out of the ids, or do not say that a stop string matched.
    return "stop_token" if last == choice.stop_reason or last in conventions.stop_ids else "stop"
