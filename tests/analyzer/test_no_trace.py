"""A response with no logs: findings and hints, and never a verdict."""

import subprocess
import sys

import pytest

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.analyze import main
from markertrace.analyzers.logs import InMemory
from markertrace.analyzers.receipts.table import render
from markertrace.errors import MarkertraceError
from tests.conftest import ROOT
from tests.families import write_tokenizer
from tests.traces import compact

QWEN3 = {"O": 151667, "X": 151668, "S": 151644, "$": 151645, "T": 151657, "t": 151658, "r": 81, "a": 64}
BUDGET = {"thinking_token_budget": 2}
OFF = {"chat_template_kwargs": {"enable_thinking": False}}
JSON = {"response_format": {"type": "json_object"}}
ECHO = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nYes."


def prefilled(content):
    return {"continue_final_message": True, "messages": [{"role": "assistant", "content": content}]}


def with_ids(output, prompt="S O", **message):
    choice = {"index": 0, "message": message, "finish_reason": "stop" if output.endswith("$") else "length"}
    choice["token_ids"] = [QWEN3[word] for word in output.split()]
    return {"id": "a", "choices": [choice], "prompt_token_ids": prompt and [QWEN3[word] for word in prompt.split()]}


def with_text(finish_reason="stop", usage=None, stop_reason=None, **message):
    """`usage` is the count of all output tokens, and of those that are reasoning."""
    choice = {"index": 0, "message": message, "finish_reason": finish_reason, "stop_reason": stop_reason}
    counts = usage and {"completion_tokens": usage[0], "completion_tokens_details": {"reasoning_tokens": usage[1]}}
    return {"id": "a", "choices": [choice], "usage": counts}


def receipt_of(response, fields=None, **options):
    requests = () if fields is None else InMemory("request.json", compact({"messages": [], **fields}))
    return analyze(responses=InMemory("response.json", compact(response)), requests=requests, **options).document()


def entry_of(response, fields=None, **options):
    (entry,) = receipt_of(response, fields, **options)["requests"]
    return entry


@pytest.mark.parametrize(
    ("output", "prompt", "fields", "hints"),
    [
        ("r r X a $", "S O", BUDGET, ["forced"]),
        ("r X a $", "S O", BUDGET, ["sampled"]),
        ("X a $", "S O r r r", BUDGET, ["forced"]),
        ("O r r X a X O r X $", "S", BUDGET, ["forced", "sampled", "sampled"]),
        ("r r X a $", "S", BUDGET, ["sampled"]),
        ("r r X a $", "S O", {}, ["sampled"]),
        ("r r r r X a $", "S O", BUDGET, [None]),
        ("r r X a $", "S O", None, [None]),
        ("r r X a $", "S O", {"extra_body": BUDGET}, [None]),
        ("r r X a $", None, BUDGET, [None]),
    ],
)
def test_a_close_has_a_hint_and_no_verdict(output, prompt, fields, hints):
    receipt = receipt_of(with_ids(output, prompt), fields, family="qwen3")
    (entry,) = receipt["requests"]
    assert [(close["verdict"], close["consistent_with"]) for close in entry["closes"]] == [
        ("unknown", h) for h in hints
    ]
    assert (receipt["status"], entry["status"], entry["forced_indices"]) == ("unknown", "unknown", None)
    assert receipt["summary"]["closes"] == {"forced": 0, "sampled": 0, "unknown": len(hints)}
    assert [reason["code"] for reason in entry["reasons"]] == ["no_trace"]


@pytest.mark.parametrize(
    ("output", "prompt", "fields", "expected"),
    [
        ("r r X a $", "S O", BUDGET, []),
        ("r r X a $", None, BUDGET, []),
        ("a $", "S O X", BUDGET, []),
        ("r T a t $", "S O", BUDGET, []),
        ("r T " + "a " * 50 + "t $", "S O", BUDGET, []),
        ("X a $", "S", BUDGET, []),
        ("a X a $", "S", BUDGET, []),
        ("X a X a $", "S", BUDGET, [("repeated_close", 2)]),
        ("r " * 30 + "X a $", "S O", BUDGET, []),
        ("r " * 40 + "X a $", "S O", BUDGET, [("budget_not_applied", 2)]),
        ("r r r X a $", "S O", {"extra_body": BUDGET}, [("budget_not_received", None)]),
        ("r r X a $", "S O", {"extra_body": BUDGET}, []),
        ("r r r X a $", "S", BUDGET, [("span_never_opened", 0)]),
        ("X a $", "S O r S", BUDGET, [("budget_spent_by_prompt", 0)]),
        ("r $", "S O", None, [("stopped_in_reasoning", 1)]),
        ("r X $", None, None, [("empty_answer", 2)]),
        ("r X a $ S a $", "S O", None, [("missing_stop_token", 3)]),
        ("r X a $ S a", "S O", {"ignore_eos": True}, []),
        ("r X a S r X a $", "S O", None, [("unexpected_turn", 3), ("repeated_close", 5)]),
    ],
)
def test_findings_from_token_ids(output, prompt, fields, expected):
    found = entry_of(with_ids(output, prompt), fields, family="qwen3")["findings"]
    assert [(each["code"], each["index"]) for each in found] == expected


@pytest.mark.parametrize(
    ("response", "fields", "expected"),
    [
        (with_text(reasoning="Hm.", content="Yes."), BUDGET, []),
        (with_text(content="Yes."), BUDGET | OFF, []),
        (with_text("length", content="Once upon"), None, []),
        (with_text("length", reasoning="Hm.", content="Once upon a time"), None, []),
        (with_text("tool_calls", reasoning="Hm.", tool_calls=[{}]), None, []),
        (with_text(content="<chat><assistant>Hi</assistant></chat>"), None, []),
        (with_text(content="<think>a</think>b"), {"echo": True}, []),
        (with_text(content="Close it with `</think>`."), OFF, []),
        (with_text(content="<|channel>thought\n<channel|>Yes."), OFF, ["text_split_mismatch"]),
        (with_text(reasoning="Hm.", content="Between <think> and </think>, after '<|im_start|>'."), None, []),
        (with_text(reasoning="Hm.", content="So:\n```\n<|im_start|>\n</think>\n```"), None, []),
        (with_text(content='{"tag": "a </think>", "n": 1e999, "m": ' + "9" * 5000 + "}"), JSON, []),
        (with_text(content='{"n": NaN}'), JSON, ["format_not_enforced"]),
        (with_text(content="So:\n```py\nx =</think>Here:\n```py\nx = 1\n```"), None, ["text_split_mismatch"]),
        (with_text(content="<think>Hm.</think>Yes."), None, ["text_split_mismatch"]),
        (with_text("length", reasoning="go on"), prefilled("<think>Let me"), ["reasoning_exhausted"]),
        (with_text("length", reasoning="go on"), prefilled("<think>Hm.</think>Let me"), ["text_split_mismatch"]),
        (with_text("length", usage=(50, 300), reasoning="Hm.", content="Once upon a time"), None, []),
        (with_text("eos", reasoning="Hm."), None, ["empty_answer"]),
        (with_text("model_length", content=[{"thinking": [{"text": "Hm."}]}]), None, ["reasoning_exhausted"]),
        (with_text(reasoning="Hm.", usage=(4, 3)), BUDGET, ["empty_answer"]),
        ({"choices": [{"index": 0, "text": ECHO, "finish_reason": "stop"}]}, None, []),
        (with_text("length", reasoning_content="Hm."), None, ["reasoning_exhausted"]),
        (with_text("length", usage=(50, 50)), None, ["reasoning_exhausted"]),
        (with_text("length", usage=(50, 40), content="Once upon a time"), None, ["answer_cut"]),
        (with_text(reasoning="Hm.", usage=(3, 2)), None, ["stopped_in_reasoning"]),
        (with_text(reasoning="Hm", stop_reason="."), None, ["stopped_in_reasoning"]),
        (with_text(reasoning="Hm.", usage=(5, 2), content="\n"), None, ["empty_answer"]),
        (with_text(reasoning="Hm."), None, ["empty_answer"]),
        (with_text(), None, ["empty_answer"]),
        (with_text(reasoning="word " * 40, content="Yes."), BUDGET, ["budget_not_applied"]),
        (with_text(reasoning="a b c", content="Yes."), {"thinking_budget": 2}, ["budget_not_received"]),
        (with_text(content="Hm.</think>Yes."), None, ["text_split_mismatch"]),
        (with_text("length", content="<|channel>thought\nHm."), None, ["reasoning_exhausted", "text_split_mismatch"]),
        (with_text(reasoning="Hm.", content="Yes.</think>Yes."), None, ["repeated_close"]),
        (with_text(content="Yes.<|im_end|>\n<|im_start|>user"), None, ["missing_stop_token"]),
        (with_text(reasoning="Hm.", content="A<|assistant|>B</think>A"), None, ["repeated_close", "unexpected_turn"]),
        ({"choices": [{"index": 0, "text": "Hm.</think>Yes.", "finish_reason": "stop"}]}, None, []),
        ({"choices": [{"index": 0, "text": "Hm.</think>", "finish_reason": "stop"}]}, None, ["empty_answer"]),
    ],
)
def test_findings_from_text_alone(response, fields, expected):
    entry = entry_of(response, fields)
    assert [each["code"] for each in entry["findings"]] == expected
    assert (entry["closes"], [reason["code"] for reason in entry["reasons"]]) == ([], ["no_trace"])


@pytest.mark.parametrize(("output", "advice"), [("r r X a", "Lower "), ("r r r r r", "The reasoning went past")])
def test_a_lower_budget_is_advised_only_where_this_one_held(output, advice):
    (finding,) = entry_of(with_ids(output), BUDGET, family="qwen3")["findings"]
    assert finding["next_step"].startswith(advice)


@pytest.mark.parametrize(
    ("response", "fields"),
    [
        (with_ids("a a a O a a a $", "S O X", content="It begins with <think> and goes on."), OFF),
        (with_ids("a a a O a a a X a", "S O X", content="It has <think>, a thought and </think>, then"), OFF),
        (with_ids("r X a a a $", reasoning="Hm.", content="Use `</think>`."), {}),
        (with_ids("a a a", "S O a $ S", content="That tag is"), {}),
    ],
)
def test_a_quoted_marker_is_no_fault(response, fields):
    assert entry_of(response, fields, family="qwen3")["findings"] == []


@pytest.mark.parametrize(
    ("response", "fields", "code", "said"),
    [
        (with_ids("r r r"), None, "reasoning_exhausted", "pass --request"),
        (with_text("length", reasoning="Hm."), None, "reasoning_exhausted", "pass --request"),
        (with_text("length", reasoning="Hm."), {}, "reasoning_exhausted", "Set a thinking_token_budget"),
        (with_text(reasoning="Hm.", usage=(101, 100)), BUDGET, "stopped_in_reasoning", "see budget_not_applied"),
        (with_text(reasoning="Hm.", usage=(103, 100)), BUDGET, "empty_answer", "see budget_not_applied"),
        (with_ids("r r X a $", reasoning="Hm."), BUDGET, "empty_answer", "Raise the budget"),
        (with_ids("r r X a a a a $", reasoning="Hm. Yes."), BUDGET, "empty_answer", "Pass --tokenizer"),
    ],
)
def test_advice_goes_no_further_than_the_evidence(response, fields, code, said):
    (finding,) = (each for each in entry_of(response, fields, family="qwen3")["findings"] if each["code"] == code)
    assert said in f"{finding['message']} {finding['next_step']}"


@pytest.mark.parametrize(
    ("response", "is_said"), [(with_text(content="Yes."), True), (with_text(), False), ({"error": "no"}, False)]
)
def test_the_notes_say_when_no_fault_was_found(response, is_said):
    assert any("shows no fault" in note for note in receipt_of(response)["notes"]) == is_said


def spelled(folder, family, prompt, output, **message):
    """A response in a stand-in tokenizer's ids, and the options that read it."""
    tokenizer = write_tokenizer(folder, family)
    response = with_text(**message) | {"prompt_token_ids": tokenizer.encode(prompt).ids}
    response["choices"][0]["token_ids"] = tokenizer.encode(output).ids
    return response, {"tokenizer": str(folder)}


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("family", "prompt", "output", "message"),
    [
        ("gemma4", "<|turn>model\n", "<|channel>thought\nHm.<channel|>Yes.<turn|>", {}),
        ("harmony", "<|start|>assistant", f"{ANALYSIS}<|channel|>final<|message|>Yes.<|return|>", {}),
        ("harmony", "<|end|><|start|>assistant", "<|channel|>final<|message|>Yes.<|return|>", {"reasoning": None}),
        (
            "harmony",
            "<|start|>assistant",
            f"{ANALYSIS}<|channel|>commentary to=f<|message|>{{}}<|call|>",
            {"content": ""},
        ),
    ],
)
def test_other_families_healthy_replies_have_no_fault(tmp_path, family, prompt, output, message):
    message = {"reasoning": "Hm.", "content": "Yes.", "tool_calls": [{}] * output.endswith("<|call|>")} | message
    response, options = spelled(tmp_path, family, prompt, output, **message)
    entry = entry_of(response, {"thinking_token_budget": 100}, **options)
    assert (entry["findings"], entry["ended"]["by"]) == ([], "stop_token")


@pytest.mark.parametrize(
    ("output", "said"),
    [("Hm.</think>Yes.", "one of the model's own tokens"), ("<mm:think>Hm.</mm:think>Yes.", "marker is '<mm:think>'")],
)
def test_a_span_that_never_opened_says_whether_the_marker_is_the_models(tmp_path, output, said):
    response, options = spelled(tmp_path, "qwen3", "<|im_start|>", f"{output}<|im_end|>", content=output)
    (finding,) = entry_of(response, BUDGET, **options)["findings"]
    assert (finding["code"], said in finding["message"]) == ("span_never_opened", True)


def test_a_tokenizer_that_lacks_the_responses_ids_is_not_used(tmp_path):
    write_tokenizer(tmp_path, "gemma4")
    response = with_ids("r r X a $", reasoning="Hm.", content="Yes.")
    receipt = receipt_of(response, BUDGET, tokenizer=str(tmp_path))
    assert receipt["summary"]["findings"] == {}
    assert "the served model's own --tokenizer" in " ".join(receipt["notes"])


def test_a_log_with_no_trace_gives_the_same_findings():
    receipt = receipt_of(with_ids("r r X $"), BUDGET, family="qwen3", logs=InMemory("server.log", b"INFO started\n"))
    assert "server.log" in receipt["reasons"][0]["message"]
    assert receipt["summary"]["findings"] == {"empty_answer": 1}


def test_a_response_that_cannot_be_read_says_so():
    entry = entry_of({"error": {"message": "too long", "code": 400}})
    assert ([reason["code"] for reason in entry["reasons"]], entry["findings"]) == (["no_trace", "request_refused"], [])


def test_the_table_calls_a_hint_a_hint_and_ends_with_the_way_to_proof():
    lines = render(receipt_of(with_ids("r r X a $"), BUDGET, family="qwen3")).splitlines()
    assert lines[0].startswith("It is unknown whether")
    assert any("unknown  hint only: consistent with forced" in line for line in lines)
    assert "  r*2 | X a $" in lines
    assert "markertrace serve" in lines[-1] and "--logs" in lines[-1]


@pytest.mark.parametrize(
    ("response", "options", "said"),
    [
        (with_ids("r X a $"), {}, "--tokenizer or --family"),
        (with_ids("r X a $"), {"family": "glm"}, "--tokenizer or --family"),
        (with_text(content="Yes."), {"family": "qwen3"}, "return_token_ids"),
        (with_ids("r X a $"), {"family": "qwen3"}, "--request"),
    ],
)
def test_the_notes_say_what_would_show_more(response, options, said):
    assert said in " ".join(receipt_of(response, **options)["notes"])


def test_it_runs_with_nothing_installed_and_exits_1(tmp_path):
    (tmp_path / "response.json").write_bytes(compact(with_ids("r r X $")))
    command = [sys.executable, "-S", "-I", ROOT / "analyzers" / "analyze.py", "--response", "response.json"]
    done = subprocess.run([*command, "--family", "qwen3"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert "empty_answer: " in done.stdout


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([], "Give --logs, --response or both"),
        (["--response", "r.json", "--since", "1h"], "Add --logs"),
        (["--response", "r.json", "--fail-on", "force_lost"], "could never fail without --logs"),
        (["--response", "r.json", "--fail-on", "format_not_enforced"], "could never fail without --request"),
    ],
)
def test_a_call_that_cannot_work_says_what_it_lacks(capsys, flags, said):
    assert main(flags) == 2
    assert said in capsys.readouterr().err


def test_python_callers_need_some_evidence_too():
    with pytest.raises(MarkertraceError, match="or both"):
        analyze()
