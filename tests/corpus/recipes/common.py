"""Cases that both trace formats can express."""

import json
from dataclasses import replace

from tests.corpus.recipes.parts import (
    FORCED,
    SAMPLED,
    Case,
    answering,
    mixed_ranks,
    one,
    two,
    unhonoured,
    with_choice,
    with_lines,
)
from tests.traces import compact


def in_either_format(anvil):
    healthy, pair = one(FORCED, anvil), two(FORCED, anvil)
    with_tail = one("r X! $ r", anvil)
    request = compact({"messages": [], "thinking_token_budget": 1}) + b"\n"
    return {
        "forced": healthy,
        "sampled": one(SAMPLED, anvil, budget=9),
        "forced-then-sampled": Case(two("r X! X $", anvil), ranks=2),
        "no-close": one("r r", anvil, budget=None),
        "force-lost": one("r 0! X! $", anvil),
        "store-not-honoured": unhonoured(anvil),
        "tail": with_tail,
        "forced-only-in-the-tail": one("X $ O r X!", anvil),
        "stop-string": with_choice(one("r X! a $", anvil), token_ids=[1, 101, 2], stop_reason="a"),
        "cap": one("r X! a a", anvil, max_tokens=3),
        "past-a-stop-token": with_choice(with_tail, token_ids=[1, 101, 9, 1], finish_reason="abort"),
        "past-the-cap": with_choice(one("r X! a", anvil, max_tokens=2), token_ids=[1, 101, 2], finish_reason="abort"),
        "unexplained-ending": with_choice(healthy, finish_reason="error"),
        "other-tokens": answering(healthy, one("a X $")),
        "more-tokens": answering(one("r X!", anvil), healthy),
        "other-prompt-length": answering(healthy, one(prompt="O r")),
        "other-prompt-markers": answering(healthy, one(prompt="r")),
        "no-such-request": healthy + replace(one(id="other"), lines=[]),
        "unobserved-row": one(SAMPLED, anvil, quiet="N"),
        "rank-lost": Case(pair.without(rank=1), ranks=2),
        "ranks-disagree": Case(mixed_ranks(pair, two(SAMPLED, anvil)), ranks=2),
        "ranks-have-other-settings": Case(mixed_ranks(pair, two(FORCED, anvil, max_tokens=7)), ranks=2),
        "log-given-twice": with_lines(healthy, *healthy.lines),
        "conflicting-records": with_lines(healthy, *one(SAMPLED, anvil).lines[1:]),
        "log-past-the-limit": Case(healthy, zipped_padding=65 << 20),
        "no-response-file": replace(healthy, responses=[]),
        "request-given-as-response": replace(healthy, responses=[{"messages": []}]),
        "refused": replace(healthy, responses=[{"error": {"message": "The prompt is too long."}}]),
        "response-of-another-api": replace(healthy, responses=[{"type": "message"}]),
        "response-malformed": with_choice(healthy, token_ids=[1, True]),
        "response-too-deep": replace(healthy, responses=[json.loads("[" * 70 + "]" * 70)]),
        "no-token-ids": with_choice(healthy, token_ids=None),
        "no-prompt-token-ids": healthy.with_response(lambda response: response.pop("prompt_token_ids")),
        "no-finish-reason": with_choice(healthy, finish_reason=None),
        "usage-disagrees": healthy.with_response(lambda response: response.update(usage={"completion_tokens": 9})),
        "request-unusable": Case(healthy, requests=b"[1]\n"),
        "requests-do-not-pair-off": Case(healthy, requests=request * 2),
        "alone": Case(with_tail, with_responses=False),
        "alone-with-no-request": Case(replace(healthy, lines=healthy.lines[: 1 if anvil else 2]), with_responses=False),
    }
