"""The model families that markertrace knows: how each spells its markers, turns and tool calls, and their ids.

Only findings and messages use this table, and no verdict does.
docs/reference/families.md says where each id was checked.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

#: Spelling -> the id of that token, or the ids of a phrase of several tokens.
IdSet = Mapping[str, int | tuple[int, ...]]

ROLES = ("turn_start", "turn_end", "tool_start", "tool_end")


@dataclass(frozen=True, kw_only=True)
class Family:
    """Models that spell a conversation alike. Markers and tool calls may be phrases; a turn's sign is one token."""

    open: str = "<think>"
    close: str = "</think>"
    turn_start: tuple[str, ...]
    turn_end: tuple[str, ...]  # these are also its usual stop tokens
    tool_start: tuple[str, ...] = ("<tool_call>",)
    tool_end: tuple[str, ...] = ("</tool_call>",)
    #: What the model writes after the open marker, and vLLM's parser removes.
    label: str = ""
    #: What it writes before and after the answer, and the parser removes.
    answer_wrapper: tuple[str, str] = ("", "")
    #: Whether a healthy reply has several messages, each with its own start of turn.
    has_several_messages: bool = False
    #: Its reasoning parsers in vLLM that name no markers, so that a budget needs --reasoning-config.
    parsers_without_markers: tuple[str, ...] = ()
    #: By the models that share a tokenizer. A spelling whose id is not known is left out.
    id_sets: Mapping[str, IdSet] = field(default_factory=dict)

    def spellings(self, role: str) -> tuple[str, ...]:
        spellings: tuple[str, ...] = getattr(self, role)
        return spellings


_CHATML = Family(turn_start=("<|im_start|>",), turn_end=("<|im_end|>", "<|endoftext|>"))

_QWEN3 = replace(
    _CHATML,
    id_sets={
        "Qwen3": {
            "<think>": 151667,
            "</think>": 151668,
            "<|im_start|>": 151644,
            "<|im_end|>": 151645,
            "<|endoftext|>": 151643,
            "<tool_call>": 151657,
            "</tool_call>": 151658,
        },
        "Qwen3.5 and 3.6": {
            "<think>": 248068,
            "</think>": 248069,
            "<|im_start|>": 248045,
            "<|im_end|>": 248046,
            "<|endoftext|>": 248044,
            "<tool_call>": 248058,
            "</tool_call>": 248059,
        },
    },
)

_DEEPSEEK_COMMON_IDS = {
    "<｜begin▁of▁sentence｜>": 0,
    "<｜end▁of▁sentence｜>": 1,
    "<｜User｜>": 128803,
    "<｜Assistant｜>": 128804,
    "<｜tool▁calls▁begin｜>": 128806,
    "<｜tool▁calls▁end｜>": 128807,
}

# The DSML phrases lack their last ">", as it merges with the newline that follows.
_DEEPSEEK = Family(
    turn_start=("<｜begin▁of▁sentence｜>", "<｜System｜>", "<｜User｜>", "<｜Assistant｜>"),
    turn_end=("<｜end▁of▁sentence｜>",),
    tool_start=("<｜tool▁calls▁begin｜>", "<｜DSML｜function_calls", "<｜DSML｜tool_calls", "<｜DSML｜ calls"),
    tool_end=("<｜tool▁calls▁end｜>", "</｜DSML｜function_calls", "</｜DSML｜tool_calls", "</｜DSML｜ calls"),
    parsers_without_markers=("deepseek_v3",),
    id_sets={
        "DeepSeek V3.1": {**_DEEPSEEK_COMMON_IDS, "<think>": 128798, "</think>": 128799},
        "DeepSeek V4 and V4.1": {
            **_DEEPSEEK_COMMON_IDS,
            "<think>": 128821,
            "</think>": 128822,
            "<｜System｜>": 128799,
            "<｜DSML｜tool_calls": (30, 128825, 72461, 4941, 12548),
            "</｜DSML｜tool_calls": (1718, 128825, 72461, 4941, 12548),
            "<｜DSML｜ calls": (30, 128825, 10699),
            "</｜DSML｜ calls": (1718, 128825, 10699),
        },
    },
)

# GLM has no end-of-turn token: the model hands over by naming the next speaker.
_GLM = Family(
    turn_start=("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),
    turn_end=("<|endoftext|>", "<|user|>", "<|observation|>"),
    id_sets={
        "GLM-5": {
            "<think>": 154841,
            "</think>": 154842,
            "<|endoftext|>": 154820,
            "<|system|>": 154826,
            "<|user|>": 154827,
            "<|assistant|>": 154828,
            "<|observation|>": 154829,
            "<tool_call>": 154843,
            "</tool_call>": 154844,
        },
        "GLM-4.5": {
            "<think>": 151350,
            "</think>": 151351,
            "<|endoftext|>": 151329,
            "<|system|>": 151335,
            "<|user|>": 151336,
            "<|assistant|>": 151337,
            "<|observation|>": 151338,
            "<tool_call>": 151352,
            "</tool_call>": 151353,
        },
    },
)

# A bare <|end|> would let the model open another analysis, so the close also starts the final message.
_HARMONY = Family(
    open="<|channel|>analysis<|message|>",
    close="<|end|><|start|>assistant<|channel|>final<|message|>",
    turn_start=("<|start|>",),
    turn_end=("<|endoftext|>", "<|return|>", "<|call|>"),
    tool_start=(),
    tool_end=(),
    has_several_messages=True,
    parsers_without_markers=("openai_gptoss",),
    id_sets={
        "gpt-oss": {
            "<|channel|>analysis<|message|>": (200005, 35644, 200008),
            "<|end|><|start|>assistant<|channel|>final<|message|>": (200007, 200006, 173781, 200005, 17196, 200008),
            "<|start|>": 200006,
            "<|endoftext|>": 199999,
            "<|return|>": 200002,
            "<|call|>": 200012,
        },
    },
)

_GEMMA4 = Family(
    open="<|channel>",
    close="<channel|>",
    label="thought\n",
    turn_start=("<|turn>",),
    turn_end=("<turn|>", "<eos>", "<|tool_response>"),
    tool_start=("<|tool_call>",),
    tool_end=("<tool_call|>",),
    id_sets={
        "Gemma 4": {
            "<|channel>": 100,
            "<channel|>": 101,
            "<|turn>": 105,
            "<turn|>": 106,
            "<eos>": 1,
            "<|tool_response>": 50,
            "<|tool_call>": 48,
            "<tool_call|>": 49,
        },
    },
)

_LAGUNA = Family(
    turn_start=("<assistant>",),
    turn_end=("</assistant>", "〈|EOS|〉"),
    parsers_without_markers=("poolside_v1",),
    id_sets={"Laguna": {"<think>": 18, "</think>": 19, "<assistant>": 23, "</assistant>": 24, "〈|EOS|〉": 2}},
)

_KIMI_K2 = Family(
    turn_start=("<|im_system|>", "<|im_user|>", "<|im_assistant|>"),
    turn_end=("<|im_end|>",),
    tool_start=("<|tool_calls_section_begin|>",),
    tool_end=("<|tool_calls_section_end|>",),
    id_sets={
        "Kimi K2": {
            "<think>": 163606,
            "</think>": 163607,
            "<|im_system|>": 163594,
            "<|im_user|>": 163587,
            "<|im_assistant|>": 163588,
            "<|im_end|>": 163586,
            "<|tool_calls_section_begin|>": 163595,
            "<|tool_calls_section_end|>": 163596,
        },
    },
)

# A turn starts with <|open|>, and so does every other element, so no token stands for that role.
_KIMI_K3 = Family(
    open="<|open|>think<|sep|>",
    close="<|close|>think<|sep|>",
    answer_wrapper=("<|open|>response<|sep|>", "<|close|>response<|sep|><|close|>message<|sep|>"),
    turn_start=(),
    turn_end=("<|end_of_msg|>",),
    tool_start=("<|open|>tools<|sep|>",),
    tool_end=("<|close|>tools<|sep|>",),
    id_sets={
        "Kimi K3": {
            "<|open|>think<|sep|>": (163587, 39964, 163589),
            "<|close|>think<|sep|>": (163588, 39964, 163589),
            "<|end_of_msg|>": 163586,
        },
    },
)

_MINIMAX_M2 = Family(
    turn_start=("]~b]",),
    turn_end=("[e~[",),
    tool_start=("<minimax:tool_call>",),
    tool_end=("</minimax:tool_call>",),
    parsers_without_markers=("minimax_m2_append_think",),
    id_sets={
        "MiniMax M2": {
            "<think>": 200050,
            "</think>": 200051,
            "]~b]": 200019,
            "[e~[": 200020,
            "<minimax:tool_call>": 200052,
            "</minimax:tool_call>": 200053,
        },
    },
)

_MINIMAX_M3 = Family(
    open="<mm:think>",
    close="</mm:think>",
    turn_start=("]~b]",),
    turn_end=("[e~[",),
    id_sets={"MiniMax M3": {"<mm:think>": 200059, "</mm:think>": 200060, "]~b]": 200019, "[e~[": 200020}},
)

_SEED_OSS = Family(
    open="<seed:think>",
    close="</seed:think>",
    turn_start=("<seed:bos>",),
    turn_end=("<seed:eos>",),
    tool_start=("<seed:tool_call>",),
    tool_end=("</seed:tool_call>",),
)

#: By the name that --family takes.
FAMILIES: Mapping[str, Family] = {
    "qwen3": _QWEN3,
    "deepseek": _DEEPSEEK,
    "glm": _GLM,
    "harmony": _HARMONY,
    "gemma4": _GEMMA4,
    "laguna": _LAGUNA,
    "kimi-k2": _KIMI_K2,
    "kimi-k3": _KIMI_K3,
    "minimax-m2": _MINIMAX_M2,
    "minimax-m3": _MINIMAX_M3,
    "nemotron3": _CHATML,
    "seed-oss": _SEED_OSS,
}

#: Every family's open marker and close, as text.
MARKER_TEXTS = tuple(dict.fromkeys((family.open, family.close) for family in FAMILIES.values()))
