"""Whether a completion's choice can be told from its siblings by name alone.

A response numbers its choices, and says neither how many prompts it had nor its n. Choice 2 of six is sample 2 of
prompt 0 if n was 3, and sample 0 of prompt 1 if n was 2. Whole logs show which. A partial log, or a stream that
lacks its last choices, may not, and then only token ids can show that a trace is this choice's own.
"""

from __future__ import annotations

from markertrace.analyzers.facts.client import Choice, Route
from markertrace.analyzers.facts.native import NativeLog
from markertrace.format.names import worker_name


def may_be_a_siblings(name: str, choice: Choice, log: NativeLog) -> bool:
    """Whether the request with this name may be another choice of the same response."""
    if choice.route != Route.COMPLETIONS or choice.has_token_ids or choice.id is None:
        return False
    response_id = choice.id

    def name_if(n: int) -> str:
        prompt, sample = divmod(choice.number, n)
        return worker_name(response_id, sample=sample, prompt=prompt)

    def is_ruled_out(n: int) -> bool:
        one_sample_more = worker_name(response_id, sample=n, prompt=0)
        one_prompt_more = worker_name(response_id, sample=0, prompt=choice.siblings // n)
        return log.has(one_sample_more) or log.has(one_prompt_more)

    counts = [n for n in range(2, choice.siblings + 1) if choice.siblings % n == 0]
    is_of_a_later_prompt = any(name == name_if(n) for n in counts if n <= choice.number)
    return is_of_a_later_prompt and {name_if(n) for n in counts if not is_ruled_out(n)} != {name}
