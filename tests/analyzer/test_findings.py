import json
import re

import pytest

from markertrace.analyzers.facts.request import Asked
from markertrace.analyzers.findings.finding import CODES
from markertrace.analyzers.logs import InMemory
from markertrace.analyzers.responses.request_body import read_request
from markertrace.errors import MarkertraceError
from markertrace.rehearsal.model import write_model
from tests.conftest import ROOT
from tests.families import use_ids
from tests.traces import IDS, ROLES, compact, findings, plain, traced, verdicts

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
    ("r r X! a a a $", {"forced_end": "X p p"}, [("forced_sequence_broken", 3)]),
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


@pytest.mark.parametrize("responses", [{}, {"responses": None}], ids=["with a response", "log alone"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("output", "details", "expected"), IN_BOTH_FORMATS + IN_OURS)
def test_findings_need_no_prompt_and_no_text(output, details, expected, masked, responses):
    evidence = plain(traced(output, masked=masked, suffix="0a1b2c3d", **details))
    if masked and output in ("r r X! a $", "r x1 x1! x2! a $"):  # a hidden token may belong to the forced end
        expected = [finding for finding in expected if finding[0] != "forced_sequence_broken"]
    assert findings(evidence, **responses) == expected


@pytest.mark.parametrize(
    ("output", "forced_end", "expected"),
    [("r p a!", "p a X", [("reasoning_exhausted", 2)]), ("r r X! p", "X p p", [("answer_cut", 3)])],
)
def test_a_hidden_token_breaks_no_forced_end_that_it_may_belong_to(output, forced_end, expected):
    evidence = traced(output, masked=True, suffix="0a1b2c3d", forced_end=forced_end)
    assert findings(evidence, responses=None) == expected


def test_a_call_that_starts_with_a_hidden_phrase_is_not_taken_for_a_stop_in_reasoning(monkeypatch):
    deepseek_v4 = {"turn_start": [128803], "turn_end": [1]}
    use_ids(monkeypatch, deepseek_v4, O=128821, X=128822, r=50, T=30, x1=128825, x2=10699)
    for masked in (False, True):
        assert findings(traced("r T x1 x2 a $", budget=20, masked=masked, suffix="0a1b2c3d"), responses=None) == []
    assert findings(traced("r a $", budget=20), responses=None) == [("stopped_in_reasoning", 2)]


def test_a_lost_force_does_not_name_a_hidden_token():
    (lost, _) = traced("r r 0! 0!", masked=True, suffix="0a1b2c3d").entry(responses=None)["findings"]
    assert "and another token came out" in lost["message"]
    assert lost["evidence"]["committed"] is None


def test_a_lost_force_names_the_filters_in_use():
    evidence = traced("r r 0! 0!").edited(lambda settings: settings.update(top_p=0.9, top_k=20), kind="request")
    assert "top_p 0.9, top_k 20" in evidence.entry()["findings"][0]["next_step"]


def test_the_one_token_of_a_prefill_engine_is_no_fault():
    evidence = traced("r")
    assert findings(evidence, responses=None) == [("reasoning_exhausted", 0)]
    prefill = evidence.edited(lambda settings: settings.update(prefill_only=True), kind="request")
    assert findings(prefill, responses=None) == []


@pytest.mark.parametrize(
    ("output", "details", "shaping", "cause"),
    [
        ("r r X! a S r X a $", {}, ["min_tokens"], "unexpected_turn"),
        ("r r X! a E S r X a $", {}, [], "missing_stop_token"),
        ("r r X! a X a $", {}, ["min_tokens"], "min_tokens"),
        ("r r X! a X a $", {}, ["bias"], "bias"),
        ("X! a X a $", {"prompt": "O r r r"}, [], "budget_spent_by_prompt"),
        ("r r X! r X a $", {}, [], "cut_off"),
        ("r X a X a $", {}, [], None),
    ],
)
def test_a_repeated_close_advises_a_larger_budget_only_where_nothing_else_explains_it(output, details, shaping, cause):
    evidence = traced(output, **details)
    if shaping:
        evidence = evidence.edited(lambda settings: settings.update(shaping=shaping), kind="request")
    (finding,) = [each for each in evidence.entry()["findings"] if each["code"] == "repeated_close"]
    assert finding["evidence"]["cause"] == cause
    assert finding["next_step"].startswith("Raise the budget") == (cause == "cut_off")


def with_message(evidence, **message):
    return evidence.with_response(lambda response: response["choices"][0].update(message=message))


def sent(**fields):
    return {"requests": InMemory("request.json", compact({"messages": [], **fields}))}


@pytest.mark.parametrize(
    ("output", "fields", "advice"),
    [
        ("r X a $", {"enable_thinking": False}, "chat_template_kwargs"),
        ("r X a $", {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}, "chat_template_kwargs"),
        ("r X a $", {"thinking": {"type": "disabled"}}, "chat_template_kwargs"),
        ("r X a $", {"chat_template_kwargs": {"enable_thinking": False}}, "the chat template has such a switch"),
        ("r X a $", {"reasoning_effort": "none"}, "the chat template has such a switch"),
        ("X a $", {"enable_thinking": True}, '{"enable_thinking": true}'),
        ("r X a $", {"enable_thinking": True}, None),
        ("r X a $", {"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": True}}, None),
        ("X a $", {"enable_thinking": False}, None),
        ("X a $", {"chat_template_kwargs": {"thinking": True}}, None),
        ("r X a $", {"response_format": {"json_schema": {"schema": {"thinking": False}}}}, None),
    ],
)
def test_a_thinking_switch_that_had_no_effect(output, fields, advice):
    evidence = with_message(traced(output), reasoning="Hm." * output.count("r"), content="Yes.")
    found = [(each["code"], advice in each["next_step"]) for each in evidence.entry(**sent(**fields))["findings"]]
    assert found == ([("thinking_switch_ignored", True)] if advice else [])


JSON = {"response_format": {"type": "json_object"}}


@pytest.mark.parametrize(
    ("output", "message", "fields", "said"),
    [
        ("r X a $", {"content": ' {"a": 1}\n'}, JSON, None),
        ("r X a a", {"content": '{"a": '}, JSON, None),
        ("r X a $", {"tool_calls": [{}]}, JSON, None),
        ("r X a $", {"content": "Sure"}, {"response_format": {"type": "text"}}, None),
        ("r X a $", {"content": "```json\n{}\n```"}, JSON, "never took over"),
        ("r X a a", {"content": "Sure"}, {"structured_outputs": {"json": {"type": "object"}}}, "never took over"),
        ("r $", {"reasoning": '{"a": 1}'}, JSON, "too early"),
        ("r $", {}, JSON, "is empty"),
        ("r X a $", {"content": "Sure"}, {"guided_json": {"type": "object"}}, "No grammar reached"),
    ],
)
def test_json_that_was_asked_for(output, message, fields, said):
    evidence = traced(output).edited(lambda settings: settings.update(shaping=["grammar"]), kind="request")
    found = with_message(evidence, **message).entry(**sent(**fields))["findings"]
    assert [said in each["message"] for each in found if each["code"] == "format_not_enforced"] == [True] * bool(said)


def test_a_stop_token_alone_is_no_answer_unless_the_request_began_one():
    evidence = traced("$", prompt="O X a")
    assert findings(evidence, **sent()) == [("empty_answer", 0)]
    assert findings(evidence, **sent(continue_final_message=True)) == []


def test_white_space_is_no_answer():
    assert findings(with_message(traced("r X a $"), reasoning="Hm.", content="\n\n")) == [("empty_answer", 3)]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"input": "hi", "text": {"format": {"type": "json_schema"}}}, {"json_fields": ["text.format"]}),
        ({"input": [], "reasoning": {"effort": "none"}}, {"thinking_switches": [Asked(False, "reasoning.effort")]}),
        (
            {"messages": [], "thinking": {"type": "enabled", "budget_tokens": 1024}, "stop_sequences": ["x"]},
            {"budgets": [Asked(1024, "thinking.budget_tokens")], "has_stop_strings": True},
        ),
        ({"token_ids": [1], "sampling_params": {"min_tokens": 3}}, {"shaping": ["min_tokens"]}),
        (
            {"prompt": "", "stop_token_ids": "x", "response_format": {"type": []}},
            {"stop_token_ids": (), "json_fields": []},
        ),
    ],
)
def test_every_routes_request_is_read(body, expected):
    request = read_request(body)
    assert {name: getattr(request, name) for name in expected} == expected


def test_the_docs_explain_every_finding_and_name_no_other():
    explained, symptoms = ((ROOT / "docs/reference" / name).read_text() for name in ("findings.md", "symptoms.md"))
    assert [code for code in CODES if f"`{code}`" not in explained] == []
    assert set(re.findall(r"(?m)^\| `(\w+)` \|", symptoms)) <= set(CODES)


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
