"""Prompts of a requested length. The server's own counts are the measure, so no tokenizer is needed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from markertrace.plans.api.client import JsonObject
from markertrace.plans.qualification import prompts
from markertrace.plans.qualification.check_runner import Attempt, CheckRunner
from markertrace.plans.qualification.failures import AttemptFailed
from markertrace.plans.qualification.results import AttemptResult, CheckResult, GateOutcome, Problem
from markertrace.plans.qualification.turns import ModelTurn

#: The share by which a prompt may miss its length.
TOLERANCE = 0.05
MAX_SAMPLE_SENTENCES = 64


@dataclass(frozen=True)
class PromptSize:
    """How many sentences of filler make a prompt of so many tokens."""

    tokens: int
    sentences: int
    tokens_per_sentence: float

    def judge(self, turn: ModelTurn) -> None:
        counted = _prompt_tokens(turn)
        allowed_error = max(self.tokens * TOLERANCE, self.tokens_per_sentence)
        if abs(counted - self.tokens) > allowed_error:
            advice = "Does the server or the router cut prompts?" if counted < self.tokens else "Ask for more."
            message = f"The server counted {counted} prompt tokens, not {self.tokens}. {advice}"
            raise AttemptFailed("wrong_length", message)


async def find_size(
    runner: CheckRunner, gate: GateOutcome, check: CheckResult, tokens: int, request_with: Callable[[int], JsonObject]
) -> PromptSize:
    """Send the request with no filler and with a little, and extrapolate. `request_with` takes a count of sentences."""
    sizing = Attempt(runner, f"{gate.name}-{check.name}-sizing", 0, AttemptResult())

    async def count_tokens(sentences: int) -> int:
        turn = await sizing.send(sizing.body(request_with(sentences)) | {"max_tokens": 1})
        return _prompt_tokens(turn)

    bare_tokens = await count_tokens(0)
    filler_tokens = tokens - bare_tokens
    # No token is shorter than a byte, so the sample is never longer than the prompt that is wanted.
    sentences_that_fit = max(filler_tokens // prompts.SENTENCE_BYTES, 1)
    sample_sentences = min(sentences_that_fit, MAX_SAMPLE_SENTENCES)
    tokens_per_sentence = (await count_tokens(sample_sentences) - bare_tokens) / sample_sentences
    if tokens_per_sentence < 1:
        raise AttemptFailed("no_usage", "The server's count of prompt tokens does not grow with the prompt.")
    sentences = max(round(filler_tokens / tokens_per_sentence), 0)
    return PromptSize(tokens, sentences, tokens_per_sentence)


@contextmanager
def sized_check(gate: GateOutcome, name: str, times: int) -> Iterator[CheckResult]:
    """Adds a check that uses `find_size`. It fails if that does, and it reports the lengths that the server counted."""
    check = gate.add_check(name, times)
    try:
        yield check
    except AttemptFailed as failure:
        check.failure = Problem(failure.code, f"The prompt could not be sized. {failure.message}")
    exchanges = [exchange for attempt in check.attempts for exchange in attempt.exchanges]
    counts = {exchange.prompt_tokens for exchange in exchanges if exchange.prompt_tokens}
    if counts:
        span = f"{min(counts):,}" if len(counts) == 1 else f"{min(counts):,} to {max(counts):,}"
        check.notes.insert(0, f"{span} prompt tokens observed")


async def check_needle(runner: CheckRunner, gate: GateOutcome, name: str, tokens: int, times: int) -> None:
    """The model must find a code that is hidden in a prompt of this many tokens."""
    with sized_check(gate, name, times) as check:
        size = await find_size(runner, gate, check, tokens, lambda sentences: prompts.needle(0, 0, sentences).request())

        async def find_needle(attempt: Attempt) -> None:
            case = prompts.needle(tokens, attempt.number, size.sentences)
            turn = await attempt.ask(attempt.body(case.request()))
            size.judge(turn)
            case.judge(turn)

        await runner.run_attempts(gate, check, find_needle)


def _prompt_tokens(turn: ModelTurn) -> int:
    if not turn.prompt_tokens:
        raise AttemptFailed("no_usage", "The reply has no usage.prompt_tokens, so the prompt's length is unknown.")
    return turn.prompt_tokens
