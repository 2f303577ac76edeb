import json

import pytest

from markertrace.analyzers.findings.finding import CODES
from markertrace.errors import MarkertraceError
from markertrace.rehearsal.model import write_model
from tests.traces import IDS, ROLES, compact, findings, traced, verdicts

TWO = {"forced_end": "x1 x2", "natural_end": "x1 x2"}
HARMONY = {"forced_end": "x1 S x2", "natural_end": "x1 S x2", "budget": 20}
IN_BOTH_FORMATS = [
    ("r r X! a $", {}, []),
    ("r X a $", {}, []),
    ("r r r r r X a $", {"budget": None}, []),
    ("X! a $", {"budget": 0, "prompt": "O r"}, []),
    ("r r X! a a", {}, []),
    ("r X a a O r", {"budget": None}, []),
    ("X! a $", {"budget": 1, "prompt": "O r"}, []),
    ("r r r r r X a $", {}, [("budget_not_applied", 2)]),
    ("r X O r r r r $", {}, [("budget_not_applied", 5), ("stopped_in_reasoning", 7)]),
    ("r r 0! 0! 0! $!", {}, [("force_lost", 2), ("stopped_in_reasoning", 5)]),
    ("r X a a X! $", {}, [("repeated_close", 4), ("force_not_due", 4)]),
    ("r X! a $", {}, [("force_not_due", 1)]),
    ("r r X! a $", {"budget": None}, [("force_not_due", 2)]),
    ("r r X! r r X a $", {}, [("repeated_close", 5)]),
    ("r r X! X! a $", {}, [("repeated_close", 3), ("force_not_due", 3)]),
    ("X! a $", {"prompt": "O r r r"}, [("budget_spent_by_prompt", 0)]),
    ("r r r r", {"budget": None}, [("reasoning_exhausted", 3)]),
    ("r r X! a $ r r", {}, [("post_stop_tail", 5)]),
    ("r $", {"budget": 20}, [("stopped_in_reasoning", 1)]),
    ("O r $", {"budget": None, "prompt": "a"}, [("stopped_in_reasoning", 2)]),
    ("r X a O r $", {}, []),
    ("r r X! $", {}, [("empty_answer", 3)]),
    ("r X $", {}, [("empty_answer", 2)]),
    ("$", {"prompt": "O X"}, [("empty_answer", 0)]),
    ("$", {"prompt": "O X a"}, []),
    ("r r X!", {}, [("reasoning_exhausted", 2)]),
    ("r r r r X a $", {"prompt": "a", "budget": None}, [("repeated_close", 4)]),
    ("r r r r X a $", {"prompt": "O X"}, [("repeated_close", 4)]),
    ("a a a a $", {"prompt": "O X"}, []),
    ("a a a a", {"prompt": "O X"}, []),
    ("a a a a $", {"prompt": "a"}, []),
    ("O X a $", {"prompt": "a"}, []),
]
IN_OURS = [
    ("r r X! a $", {"forced_end": "X p p"}, [("forced_sequence_broken", 3)]),
    ("r x1 x1! x2! a $", TWO, [("forced_sequence_broken", 2)]),
    ("r r X! p! p! a $", {"forced_end": "X p p"}, []),
    ("r x1 x2! a $", TWO, []),
    ("r r X! $", {"forced_end": "X p p"}, [("empty_answer", 3)]),
    ("x2! a $", TWO | {"prompt": "O r x1", "budget": 0}, []),
    ("r T X! a $", {}, [("forced_in_tool_call", 2)]),
    ("T t X! a $", {}, []),
    ("r T a a", {"budget": None}, []),
    ("r X a E S a $", {}, [("missing_stop_token", 3)]),
    ("r X T a t S a $", {}, [("missing_stop_token", 4)]),
    ("r X T a t E S a $", {}, [("missing_stop_token", 5)]),
    ("r X T a t $", {}, []),
    ("r r X! a $", {"prompt": "O r S r", "budget": 5}, [("budget_spent_by_prompt", 2)]),
    ("a $", {"prompt": "O r S r", "budget": None}, []),
    ("r r r r X a $", {"prompt": "O r X a E S a"}, [("span_never_opened", 0)]),
    ("r r X! a", {}, [("answer_cut", 3)]),
    ("r r r r X a $", {"prompt": "a"}, [("span_never_opened", 0)]),
    ("r T a t $", {"budget": 20}, []),
    ("r r r r T a", {"budget": None}, [("answer_cut", 5)]),
    ("r T t X $", {"budget": 20}, []),
    ("r r p! p! p! p!", {"forced_end": "p p"}, [("forced_end_lacks_close", 2), ("reasoning_exhausted", 5)]),
    ("r X a $", {"forced_end": "p p"}, []),
    ("r r p! X! $", {"forced_end": "p X"}, [("empty_answer", 4)]),
    ("r r X! a S r X a $", {}, [("unexpected_turn", 4), ("repeated_close", 6)]),
    ("r X a E S r X a $", {}, [("missing_stop_token", 3), ("repeated_close", 6)]),
    ("r X a S a E S a $", {}, [("unexpected_turn", 3), ("missing_stop_token", 5)]),
    ("S a O r X a $", {"prompt": "a E"}, []),
    # Harmony: the close starts a message, and so does a tool call.
    ("r x1 S x2 a $", HARMONY, []),
    ("r x1 S p a $", HARMONY, []),
    ("r x1 S p a x1 S O r x1 S x2 a $", HARMONY, []),
    ("x2 a $", HARMONY | {"prompt": "a x1 S"}, []),
    ("r $", HARMONY, [("stopped_in_reasoning", 1)]),
    ("r x1 S x2 a x1 S x2 a $", HARMONY, [("repeated_close", 5)]),
]


@pytest.mark.parametrize(
    ("anvil", "output", "details", "expected"),
    [(anvil, *case) for case in IN_BOTH_FORMATS for anvil in (False, True)] + [(False, *case) for case in IN_OURS],
)
def test_findings(anvil, output, details, expected):
    evidence = traced(output, anvil, **details)
    assert findings(evidence) == expected
    assert evidence.entry()["status"] == "reconciled"
    assert all(f["code"] in CODES and f["next_step"] and f["evidence"] for f in evidence.entry()["findings"])


@pytest.mark.parametrize(("quiet", "stage"), [("L", "ran"), ("S", "skipped"), ("B", "bypassed")])
def test_an_unapplied_budget_says_whether_the_stage_ran(quiet, stage):
    assert traced("r r r X a $", quiet=quiet).entry()["findings"][0]["evidence"]["stage"] == stage


def test_a_repeated_close_keeps_its_own_verdict():
    assert verdicts(traced("r r X! X! X a $")) == [(2, "forced"), (3, "forced"), (4, "sampled")]


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        ({"chat_template_kwargs": {"thinking_token_budget": 2}}, "top level of the request"),
        ({"metadata": {"thinkingTokenBudget": "2"}}, "top level of the request"),
        ({"reasoning": {"max_tokens": 2.0}}, "top level of the request"),
        ({"thinking_token_budget": 2}, "router"),
    ],
)
def test_a_budget_that_the_worker_never_had(tmp_path, body, advice):
    (tmp_path / "request.json").write_bytes(compact({"messages": [], **body}))
    options = {"requests": [tmp_path / "request.json"]}
    (finding,) = traced("r r r X a $", budget=None).entry(**options)["findings"]
    assert finding["code"] == "budget_not_received"
    assert advice in finding["next_step"]
    assert findings(traced("r r X! a $"), **options) == []


@pytest.mark.parametrize(
    ("family", "opening", "closing", "turn_end", "turn_start"),
    [
        ("qwen3", 151667, 151668, 151645, 151644),
        ("deepseek", 128798, 128799, 1, 128803),
        ("glm", 154841, 154842, 154829, 154828),
        ("harmony", 200005, 200008, 200012, 200006),
    ],
)
def test_presets_give_anvil_logs_their_turn_ids(monkeypatch, family, opening, closing, turn_end, turn_start):
    for word, token in {"O": opening, "X": closing, "E": turn_end, "S": turn_start, "r": 50}.items():
        monkeypatch.setitem(IDS, word, token)
    evidence = traced("r X a E S a $", anvil=True)
    assert findings(evidence) == findings(evidence, family=family) == [("missing_stop_token", 3)]


@pytest.mark.parametrize(
    ("message", "said"),
    [
        ({"reasoning": "\nxx", "content": "y "}, None),
        ({"reasoning_content": "xx", "content": "y"}, None),
        ({"content": "xx</think>y"}, "puts the reasoning in content"),
        ({"reasoning": "x", "content": "y"}, "some of the reasoning"),
        ({"reasoning": "xx", "content": "</think>y"}, "its marker in content"),
        ({"reasoning": "xxy", "content": "y"}, "puts the answer in reasoning"),
        ({"reasoning": "xxy", "content": None}, "puts the answer in reasoning"),
    ],
)
def test_text_that_the_parser_split_wrongly(tmp_path, monkeypatch, message, said):
    vocabulary = json.loads((write_model(tmp_path) / "tokenizer.json").read_text())["model"]["vocab"]
    for word, token in {"O": 258, "X": 259, "r": vocabulary["x"], "a": vocabulary["y"]}.items():
        monkeypatch.setitem(IDS, word, token)
    monkeypatch.setitem(ROLES, "turn_start", [256])
    evidence = traced("r r X! a $").with_response(lambda response: response["choices"][0].update(message=message))
    found = evidence.entry(tokenizer=str(tmp_path))["findings"]
    assert [(f["code"], said in f["message"]) for f in found] == ([("text_split_mismatch", True)] if said else [])


def test_another_models_tokenizer_is_refused(tmp_path):
    with pytest.raises(MarkertraceError, match="another model's"):
        traced("r r X! a $").entry(tokenizer=str(write_model(tmp_path)))


@pytest.mark.parametrize("text", ['{"messages":[', '{"name":"x"}', '{"messages":[]}\n{"messages":[]}'])
def test_requests_that_cannot_be_used_are_a_reason_and_leave_the_verdict(tmp_path, text):
    (tmp_path / "request").write_text(text)
    receipt = traced("r r X! a $").receipt(requests=[tmp_path / "request"])
    assert (receipt["status"], receipt["reasons"][0]["code"]) == ("unknown", "malformed_request")
    assert receipt["requests"][0]["closes"][0]["verdict"] == "forced"
