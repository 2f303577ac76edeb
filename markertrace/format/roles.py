"""The tokens that shape a conversation, by their spellings in the Qwen3, DeepSeek, GLM and Harmony families."""

from __future__ import annotations

from collections.abc import Mapping

SPELLINGS = {
    "turn_start": (
        *("<|im_start|>", "<|start|>"),
        *("<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>", "<\uff5cbegin\u2581of\u2581sentence\uff5c>"),
        *("<|assistant|>", "<|system|>", "<|user|>", "<|observation|>"),
    ),
    # GLM has no end-of-turn token: the model hands over by naming the next speaker.
    "turn_end": (
        *("<|im_end|>", "<|endoftext|>", "<|call|>", "<|return|>"),
        *("<\uff5cend\u2581of\u2581sentence\uff5c>", "<|user|>", "<|observation|>"),
    ),
    "tool_start": ("<tool_call>", "<\uff5ctool\u2581calls\u2581begin\uff5c>"),
    "tool_end": ("</tool_call>", "<\uff5ctool\u2581calls\u2581end\uff5c>"),
}


def roles_in(vocabulary: Mapping[str, int]) -> dict[str, list[int]]:
    return {role: sorted(vocabulary[s] for s in spellings if s in vocabulary) for role, spellings in SPELLINGS.items()}
