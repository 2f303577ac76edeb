import difflib
import json
import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from markertrace.plans.qualification import capacity, judges, prompts, turns
from markertrace.plans.qualification.diffs import apply_diff
from markertrace.plans.qualification.failures import AttemptFailed
from markertrace.plans.qualification.thinking import ThinkingControl, ThinkingSettings, judge_turn
from markertrace.plans.qualification.turns import ModelTurn, ToolCall
from tests.qualify.tiny import GOOD_DIFF

EVIDENCE = Path(__file__).resolve().parents[3] / "shared" / "evidence"
ALLOWANCE = ThinkingSettings(answer_tokens=50, headroom_tokens=200)


def verdict(judge, *arguments):
    try:
        judge(*arguments)
    except AttemptFailed as failure:
        return failure.code
    return "passed"


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ('{"language":"python","ok":true}', "passed"),
        ('\n\n{ "ok": true, "language": "python" }\n', "passed"),
        ('```json\n{"language":"python","ok":true}\n```', "invalid_json"),
        ('{"language":"python","ok":true} Done!', "invalid_json"),
        ('{"language":"python","ok":false,"ok":true}', "invalid_json"),
        ('{"language":"python","ok":NaN}', "invalid_json"),
        ("[" * 100_000, "invalid_json"),
        (" \n", "invalid_json"),
        ('\u00a0{"language":"python","ok":true}', "invalid_json"),
        ('{"language":"python","ok":1}', "wrong_answer"),
        ('{"language":"python","ok":true,"more":1}', "wrong_answer"),
        ("null", "wrong_answer"),
    ],
    ids=lambda value: value[:40],
)
def test_strict_json(answer, expected):
    assert verdict(prompts.JSON.judge, ModelTurn(content=answer)) == expected


def test_the_real_restoration_smoke_fails_strict_json():
    path = next(EVIDENCE.glob("*/context/restoration-smoke.json"), None) or pytest.skip("no shared evidence")
    answer = json.loads(path.read_text())["observations"][0]["content"]
    assert verdict(prompts.JSON.judge, ModelTurn(content=answer)) == "invalid_json"
    assert verdict(prompts.JSON.judge, ModelTurn(content=answer[answer.rindex("{") :])) == "passed"


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("def add(a, b):\n    return a + b", "passed"),
        ('Here:\n```python\ndef add(x: int, y: int) -> int:\n    """Sum."""\n    return y + x\n```\nEnjoy', "passed"),
        ("def add(a, b):\n    total = a + b\n    return total", "passed"),
        ("def add(a, b):\n    return a - b", "wrong_answer"),
        ("def add(a, b):\n    return a + a", "wrong_answer"),
        ("def add(a, b):\n    return a + b\ndef add(a, b):\n    return 0", "wrong_answer"),
        ("# def add(a, b): return a + b", "wrong_answer"),
        ("def add(a, b)\n    return a + b", "invalid_code"),
        ("\0", "invalid_code"),
        ("-" * 100_000 + "1", "invalid_code"),
    ],
    ids=lambda value: ascii(value[:40]),
)
def test_coding(answer, expected):
    assert verdict(judges.adds_two_numbers, answer, "add") == expected


def test_code_is_never_executed(tmp_path):
    answer = f"open({str(tmp_path / 'ran')!r}, 'w')\ndef add(a, b):\n    return a + b"
    assert verdict(judges.adds_two_numbers, answer, "add") == "passed"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("case", "answer", "expected"),
    [
        (prompts.TRIAGE, "`proxy_read_timeout`.", "passed"),
        (prompts.TRIAGE, "proxy_read_timeout or client_timeout", "wrong_answer"),
        (prompts.RECALL, "**Room 735**", "passed"),
        (prompts.RECALL, "412, or 735", "wrong_answer"),
        (prompts.THINKING, "It takes 20 minutes.", "passed"),
        (prompts.THINKING, "120", "wrong_answer"),
        (prompts.THINKING, "20.5", "wrong_answer"),
        (prompts.THINKING, "1,20", "wrong_answer"),
    ],
)
def test_words_and_numbers(case, answer, expected):
    assert verdict(case.judge, ModelTurn(content=answer)) == expected


RIGHT_CALL = ToolCall("1", "scale_service", '{"replicas": 3, "service": "billing"}')


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ([RIGHT_CALL], "passed"),
        ([], "no_tool_call"),
        ([RIGHT_CALL] * 2, "extra_tool_calls"),
        ([ToolCall("1", "scale_service<|channel|>", RIGHT_CALL.arguments)], "wrong_tool_call"),
        ([ToolCall("", "scale_service", RIGHT_CALL.arguments)], "wrong_tool_call"),
        ([ToolCall("1", "scale_service", '{"replicas": "3", "service": "billing"}')], "wrong_tool_call"),
        ([ToolCall("1", "scale_service", '{"replicas": 3')], "wrong_tool_call"),
    ],
)
def test_tool_calls(calls, expected):
    assert verdict(prompts.TOOL.judge, ModelTurn(calls=tuple(calls))) == expected


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (GOOD_DIFF, "passed"),
        (f"```diff\ndiff --git a/settings.py b/settings.py\n{GOOD_DIFF}```", "passed"),
        (GOOD_DIFF.replace("+TIMEOUT", "+ TIMEOUT"), "wrong_answer"),
        (GOOD_DIFF.replace("60", "60 "), "wrong_answer"),
        (GOOD_DIFF.replace("-TIMEOUT", "- TIMEOUT"), "diff_does_not_apply"),
        (" " + GOOD_DIFF, "diff_does_not_apply"),
        (GOOD_DIFF.replace("-2,3", "-2,4"), "diff_does_not_apply"),
        (GOOD_DIFF.replace("b/settings.py", "b/../other.py"), "diff_does_not_apply"),
        (GOOD_DIFF + "+import os\n", "diff_does_not_apply"),
        ("TIMEOUT = 60", "diff_does_not_apply"),
    ],
)
def test_diffs(answer, expected):
    assert verdict(prompts.DIFF.judge, ModelTurn(content=answer)) == expected


@pytest.mark.skipif(not shutil.which("git"), reason="git is the witness")
def test_a_diff_that_applies_here_gives_the_same_file_under_git(tmp_path):
    rng, applied = random.Random(8), 0
    for _ in range(150):
        before = [f"line {rng.randrange(6)}\n" for _ in range(rng.randrange(3, 14))]
        after = [line for old in before for line in rng.choices([[old], [], ["new\n", old]], [6, 1, 1])[0]]
        lines = list(difflib.unified_diff(before, after, "a/f", "b/f", n=rng.randrange(4)))
        damaged = bool(lines) and rng.random() < 0.4
        if damaged:
            at = rng.randrange(len(lines))
            cut = rng.randrange(len(lines[at]))
            lines[at] = lines[at][:cut] + " " + lines[at][cut:]
        (tmp_path / "f").write_text("".join(before))
        git = subprocess.run(["git", "apply"], input="".join(lines).encode(), cwd=tmp_path, capture_output=True)
        try:
            ours = apply_diff("".join(lines), "f", "".join(before))
        except AttemptFailed:
            assert damaged or git.returncode, "".join(lines)
        else:
            applied += 1
            assert (git.returncode, (tmp_path / "f").read_text()) == (0, ours), "".join(lines)
    assert 40 < applied < 140


def turn(content="a", reasoning="", finish="stop", output=10, counted=None, calls=()):
    return ModelTurn("", "m", "", content, reasoning, calls, finish, 5, output, counted)


ANY, REQUIRED, FORBIDDEN = (
    ThinkingControl(),
    ThinkingControl(reasoning="required"),
    ThinkingControl(reasoning="forbidden"),
)


@pytest.mark.parametrize(
    ("reply", "control", "expected"),
    [
        (turn("", "r r", "length"), ANY, "reasoning_exhausted"),
        (turn("\n\n", "r r", "length"), ANY, "reasoning_exhausted"),
        (turn("<think>r r", "", "length"), ANY, "reasoning_exhausted"),
        (turn("<think>r</think>a", "", "length"), ANY, "answer_cut_short"),
        (turn("a", "r", "length"), ANY, "answer_cut_short"),
        (turn("", "r"), ANY, "no_answer"),
        (turn("", finish="tool_calls", output=250, calls=(RIGHT_CALL,)), ANY, "ran_on"),
        (turn("a<|im_end|><|im_start|>user"), ANY, "ran_on"),
        (turn(finish="abort"), ANY, "bad_finish"),
        (turn("r</think>a"), ANY, "reasoning_in_answer"),
        (turn("<|channel>thought\nr<channel|>a"), ANY, "reasoning_in_answer"),
        (turn("r</mm:think>a"), ANY, "reasoning_in_answer"),
        (turn("<seed:think>r r", "", "length"), ANY, "reasoning_exhausted"),
        (turn("a<turn|><|turn>user"), ANY, "ran_on"),
        (turn("a", "r"), REQUIRED, "passed"),
        (turn("a", counted=8), REQUIRED, "passed"),
        (turn("a", "\n\n", counted=3), REQUIRED, "reasoning_missing"),
        (turn("a", "\n\n", counted=3), FORBIDDEN, "passed"),
        (turn("a", "r"), FORBIDDEN, "reasoning_forbidden"),
        (turn("a", counted=8), FORBIDDEN, "reasoning_forbidden"),
        (turn("<think>r</think>a"), FORBIDDEN, "reasoning_forbidden"),
        (turn("a", "r", output=30, counted=20), ThinkingControl(budget=16), "passed"),
        (turn("a", "r", output=110, counted=100), ThinkingControl(budget=16), "budget_exceeded"),
        (turn("a", "r " * 100, output=110), ThinkingControl(budget=16), "budget_exceeded"),
        (turn("a", "r", output=240, counted=190), ANY, "passed"),
        (turn("a", "r", output=60, counted=9), ANY, "answer_too_long"),
        (turn("a", "r", output=60), ANY, "passed"),
        (turn("a " * 51, "r", output=60), ANY, "answer_too_long"),
        (turn("", "r r", "stop", output=250), ANY, "reasoning_exhausted"),
    ],
)
def test_what_every_turn_must_satisfy(reply, control, expected):
    assert verdict(judge_turn, reply, control, ALLOWANCE) == expected


def test_a_count_of_reasoning_at_the_top_of_usage_is_evidence():
    reply = {"choices": [{"message": {"content": "20"}, "finish_reason": "stop"}], "usage": {"reasoning_tokens": 40}}
    read = turns.from_completion(json.dumps(reply).encode())
    assert verdict(judge_turn, read, FORBIDDEN, ALLOWANCE) == "reasoning_forbidden"


def test_a_streamed_call_is_joined_from_its_pieces():
    pieces = [
        {"id": "c", "function": {"name": "f"}},
        {"function": {"arguments": '{"a"'}},
        {"function": {"arguments": ":1}"}},
    ]
    chunks = [{"choices": [{"delta": {"tool_calls": [piece | {"index": 0}]}}]} for piece in pieces]
    stream = ": keep-alive\r\n\r\n" + "".join(f"data:{json.dumps(c)}\r\n\r\n" for c in chunks) + "data: [DONE]\r\n\r\n"
    assert turns.from_stream(stream.encode()).calls == (ToolCall("c", "f", '{"a":1}'),)


@pytest.mark.parametrize(
    "body", [b"", b"<html>", b"[]", b"{}", b'{"choices": [{}]}', b'{"choices": [{"message": {"content": 1}}]}', b"\xff"]
)
def test_a_malformed_reply_is_a_failure_and_no_crash(body):
    assert verdict(turns.from_completion, body) == verdict(turns.from_response, body) == "malformed_reply"


@pytest.mark.parametrize("samples", [[0.5], [2.0, 1.0], [0.3, 0.1, 9.0, 0.2, 0.2, 4.5, 0.7]])
def test_percentiles_are_numpys_which_vllm_bench_uses(samples):
    found = capacity.percentiles(samples)
    assert [found.p50, found.p95] == pytest.approx(np.percentile(samples, (50, 95)))
