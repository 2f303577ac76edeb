"""The `markertrace` field: whether a request asks for it, and where it goes in each API's reply."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from markertrace.analyzers.verdicts.live import beam_search, no_live_verdict, not_ended
from markertrace.runtime_patches.live.listener import LiveOutput
from markertrace.runtime_patches.live.verdict import LiveClose, LiveVerdict

FIELD = "markertrace"
_QUOTED_FIELD = json.dumps(FIELD).encode()
_LAST_RESPONSE_EVENTS = ("response.completed", "response.incomplete", "response.failed")
#: Matches every event that gets the field, so that the others need not be parsed.
ENDING_EVENT = re.compile(rb'"finish_reason": ?"|"(?:message_delta|response\.(?:completed|incomplete|failed))"')


@dataclass
class OptIn:
    """An HTTP request that asked for the field, and the outputs that the engine has begun for it."""

    choices_per_prompt: int = 1
    hides_reasoning: bool = False
    uses_beam_search: bool = False
    outputs: list[LiveOutput] = field(default_factory=list)

    @classmethod
    def read(cls, body: bytes) -> OptIn | None:
        """None unless the request's body opts in. vLLM itself answers one that is malformed."""
        if _QUOTED_FIELD not in body:
            return None
        try:
            request = json.loads(body)
            if request["vllm_xargs"][FIELD] not in (1, "1"):
                return None
            return cls(
                choices_per_prompt=int(float(request.get("n") or 1)),
                # vLLM also takes 0, "no" and "off" for false, so all but a plain yes hides.
                hides_reasoning=request.get("include_reasoning", True) not in (True, "true"),
                uses_beam_search=request.get("use_beam_search") is True,
            )
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            return None

    def add_field(self, reply: dict[str, Any]) -> None:
        """Add the field to a whole reply, or to the event of a stream that ends an output."""
        if "choices" in reply:
            self._add_to_choices(reply)
        elif reply.get("type") in _LAST_RESPONSE_EVENTS:
            reply["response"][FIELD] = self._shown(self._verdict_of_reply())
        elif reply.get("object") == "response" or reply.get("type") in ("message", "message_delta"):
            reply[FIELD] = self._shown(self._verdict_of_reply())

    def _add_to_choices(self, reply: dict[str, Any]) -> None:
        for choice in reply["choices"]:
            if choice.get("finish_reason") is None:
                continue
            choice[FIELD] = self._shown(self._verdict_of_choice(reply, choice["index"]))
            if "delta" in choice:
                # The openai package's stream helper keeps a choice's deltas, and drops its other keys.
                choice["delta"][FIELD] = choice[FIELD]

    def _verdict_of_choice(self, reply: dict[str, Any], number: int) -> LiveVerdict:
        """Outputs are found by name, since a request's prompts can reach the engine in any order."""
        if self.uses_beam_search:
            return LiveVerdict(reasons=[beam_search()])
        prompt, index = divmod(number, self.choices_per_prompt)
        request_id = f"{reply['id']}-{prompt}" if reply["object"] == "text_completion" else reply["id"]
        for output in self.outputs:
            if output.index == index and output.request_id == request_id:
                return _verdict_of(output)
        return LiveVerdict(reasons=[no_live_verdict()])

    def _verdict_of_reply(self) -> LiveVerdict:
        if not self.outputs:
            return LiveVerdict(reasons=[no_live_verdict()])
        return _joined([_verdict_of(output) for output in self.outputs])

    def _shown(self, verdict: LiveVerdict) -> dict[str, Any]:
        return verdict.to_json_without_reasoning() if self.hides_reasoning else verdict.to_json()


def _verdict_of(output: LiveOutput) -> LiveVerdict:
    return output.verdict or LiveVerdict(reasons=[not_ended()])


def _joined(generations: Sequence[LiveVerdict]) -> LiveVerdict:
    """One verdict for a reply. Built-in tools make several generations, whose tokens are counted end to end."""
    closes: list[LiveClose] = []
    forced_indices: list[int] = []
    length = 0
    for generation in generations:
        closes += [replace(close, index=length + close.index) for close in generation.closes]
        forced_indices += [length + index for index in generation.forced_indices or ()]
        length += generation.length

    reasons = list(dict.fromkeys(reason for generation in generations for reason in generation.reasons))
    reasoning_tokens = sum(generation.reasoning_tokens or 0 for generation in generations)
    return LiveVerdict(
        closes=closes,
        forced_indices=None if reasons else forced_indices,
        reasoning_tokens=None if reasons else reasoning_tokens,
        findings=[code for generation in generations for code in generation.findings],
        reasons=reasons,
        length=length,
    )
