"""Prompts of a requested length. The server's own counts are the measure, so no tokenizer is needed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from markertrace.plans.qualification import prompts
from markertrace.plans.qualification.examiner import Body, Examiner, Trial, open_check
from markertrace.plans.qualification.failures import Failed
from markertrace.plans.qualification.results import Attempt, Check, Finding, Gate
from markertrace.plans.qualification.turns import Turn

TOLERANCE = 0.05
_MOST_SAMPLE_SENTENCES = 64


@dataclass(frozen=True)
class Fit:
    tokens: int
    sentences: int
    tokens_a_sentence: float

    def judge(self, turn: Turn) -> None:
        observed = _prompt_tokens(turn)
        if abs(observed - self.tokens) > max(self.tokens * TOLERANCE, self.tokens_a_sentence):
            advice = "Does the server or the router cut prompts?" if observed < self.tokens else "Ask for more."
            raise Failed("wrong_length", f"The server counted {observed} prompt tokens, not {self.tokens}. {advice}")


async def fit(examiner: Examiner, gate: Gate, check: Check, tokens: int, request: Callable[[int], Body]) -> Fit:
    """`request` takes a number of filler sentences. Two small ones, of one output token, give the line through both."""
    trial = Trial(examiner, f"{gate.name}-{check.name}-sizing", 0, Attempt())

    async def count(sentences: int) -> int:
        return _prompt_tokens(await trial.send(trial.body(request(sentences)) | {"max_tokens": 1}))

    bare = await count(0)
    sample = min(max((tokens - bare) // prompts.SENTENCE_BYTES, 1), _MOST_SAMPLE_SENTENCES)
    each = (await count(sample) - bare) / sample
    if each < 1:
        raise Failed("no_usage", "The server's count of prompt tokens does not grow with the prompt.")
    return Fit(tokens, max(round((tokens - bare) / each), 0), each)


@contextmanager
def sized(check: Check) -> Iterator[None]:
    """Around a check of sized prompts: it fails if they cannot be sized, and reports the lengths observed."""
    try:
        yield
    except Failed as failure:
        check.failure = Finding(failure.code, f"The prompt could not be sized. {failure.message}")
    counts = [e.prompt_tokens for attempt in check.attempts for e in attempt.exchanges if e.prompt_tokens]
    if counts:
        span = " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))
        check.notes.insert(0, f"{span} prompt tokens observed")


async def find_needle(examiner: Examiner, gate: Gate, name: str, tokens: int, times: int) -> None:
    check = open_check(gate, name, times)
    with sized(check):
        size = await fit(examiner, gate, check, tokens, lambda n: prompts.needle(0, 0, n).request())

        async def step(trial: Trial) -> None:
            case = prompts.needle(tokens, trial.number, size.sentences)
            turn = await trial.ask(trial.body(case.request()))
            size.judge(turn)
            case.judge(turn)

        await examiner.attempt(gate, check, step)


def _prompt_tokens(turn: Turn) -> int:
    if not turn.prompt_tokens:
        raise Failed("no_usage", "The reply has no usage.prompt_tokens, so the prompt's length is unknown.")
    return turn.prompt_tokens
