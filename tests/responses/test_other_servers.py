"""Other OpenAI-compatible servers. None runs here, so each body is written in the shape that its users have posted."""

import pytest

from markertrace.analyzers.facts.client import Route, Stated
from tests.responses.reading import only_choice, sse

USAGE = {"prompt_tokens": 5, "completion_tokens": 9}


def whole(message, usage=USAGE, **entry):
    choice = {"index": 0, "message": {"role": "assistant"} | message, "finish_reason": "stop"} | entry
    return {"id": "a", "object": "chat.completion", "choices": [choice], "usage": usage}


def chunk(delta, usage=None, **entry):
    choice = {"finish_reason": None, "index": 0, "delta": delta} | entry
    return {"choices": [choice], "id": "a", "object": "chat.completion.chunk", "usage": usage}


BODIES = {
    "sglang": whole({"content": "Yes", "reasoning_content": "Hm", "tool_calls": None}, USAGE | {"reasoning_tokens": 0}),
    "sglang, streamed": sse(
        chunk({"role": "assistant", "content": "", "reasoning_content": None}, matched_stop=None),
        chunk({"role": None, "content": None, "reasoning_content": "Hm"}, matched_stop=None),
        chunk({"content": "Yes"}, finish_reason="stop"),
        {"id": "a", "object": "chat.completion.chunk", "choices": [], "usage": USAGE},
    ),
    "llama.cpp, streamed": sse(
        chunk({"reasoning_content": "Hm"}) | {"timings": {"predicted_n": 1, "predicted_ms": 0.5}},
        chunk({"content": "Yes"}),
        chunk({}, USAGE, finish_reason="stop"),
    ),
    "ollama": whole({"content": "Yes", "reasoning": "Hm"}),
    "ollama, streamed": sse(
        chunk({"role": "assistant", "content": "", "reasoning": "Hm"}, finish_reason=""),
        chunk({"role": "assistant", "content": "Yes"}, USAGE, finish_reason="stop"),
    ),
    "openrouter": whole({"content": "Yes", "reasoning_details": [{"type": "reasoning.text", "text": "Hm"}]}),
    "openrouter, streamed": b": OPENROUTER PROCESSING\n\n"
    + sse(
        chunk({"content": "", "reasoning": "Hm", "reasoning_details": [{"type": "reasoning.text", "text": "Hm"}]}),
        chunk({"content": "Yes", "reasoning": None}, finish_reason="stop", native_finish_reason="STOP"),
        chunk({"role": "assistant", "content": ""}, USAGE),
    ),
    "deepseek, kept alive": b"\n\n\n"
    + sse(chunk({"reasoning_content": "Hm"}))
    + b": keep-alive\n\n"
    + sse(chunk({"content": "Yes", "reasoning_content": None}, USAGE, finish_reason="stop")),
    "content in parts": whole({"content": [{"type": "text", "text": "Yes"}], "reasoning": "Hm"}),
}


@pytest.mark.parametrize("name", BODIES)
def test_each_server_gives_the_same_facts(name):
    choice = only_choice(BODIES[name])
    assert (choice.route, choice.reasoning, choice.content, choice.finish_reason) == (Route.CHAT, "Hm", "Yes", "stop")
    assert (choice.stated, choice.flaw) == (Stated(5, 9), None)


def test_sglang_has_its_own_names_for_the_stop_and_the_reasoning_tokens():
    choice = only_choice(whole({"content": "Yes"}, USAGE | {"reasoning_tokens": 4}, matched_stop="END"))
    assert (choice.stop_reason, choice.stated.reasoning_tokens) == ("END", 4)


@pytest.mark.parametrize(
    "body",
    [
        whole({"content": "Ye"}, finish_reason="insufficient_system_resource"),
        whole({"content": "Ye"}, finish_reason="error", error={"code": 502, "message": "The provider went away"}),
        sse(chunk({"content": "Ye"}), chunk({}, finish_reason="error") | {"error": {"code": "server_error"}}),
    ],
    ids=["deepseek", "openrouter", "openrouter, streamed"],
)
def test_an_output_that_the_server_gave_up_on_has_failed(body):
    choice = only_choice(body)
    assert (choice.id, choice.route, choice.server_failed) == ("a", Route.CHAT, True)
