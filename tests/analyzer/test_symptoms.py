"""The faults that people report. symptoms/ has one of each kind, most of them recorded on real vLLM."""

from pathlib import Path

import pytest

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.receipts.table import render_receipt

CASES = Path(__file__).parent / "symptoms"
#: Each case's faults, with all its files and the tokenizer.
FAULTS = {
    "advice-ignored-budget": [("budget_not_applied", 6), ("reasoning_exhausted", 8)],
    "advice-min-tokens": [("repeated_close", 14), ("text_split_mismatch", 14)],
    "advice-reopened-blocks": [("reasoning_exhausted", 15)],
    "answer-cut-by-cap": [("answer_cut", 8)],
    "answer-in-reasoning-prefill": [("text_split_mismatch", 0)],
    "close-dropped-from-answer": [("repeated_close", 3), ("text_split_mismatch", 3)],
    "echo-false-mismatch": [],
    "empty-answer-after-force": [("empty_answer", 5)],
    "enable-thinking-misplaced": [("thinking_switch_ignored", None)],
    "eos-in-reasoning": [("stopped_in_reasoning", 2)],
    "error-after-commit": [],
    "force-lost-no-cause": [("force_lost", 2), ("budget_not_applied", 4), ("reasoning_exhausted", 5)],
    "forced-end-lacks-close": [("forced_end_lacks_close", 2), ("reasoning_exhausted", 7)],
    "grammar-rejects-forced-close": [],  # an error has no id to find its trace by
    "json-escapes-into-reasoning": [("format_not_enforced", None), ("text_split_mismatch", 0)],
    "json-not-enforced": [("format_not_enforced", None)],
    "no-token-ids": [],
    "responses-api": [],
    "span-never-opened-length": [("span_never_opened", 0)],
    "stalled-ranks": [],
    "stream-stop-leak": [("text_split_mismatch", 0)],
    "tool-call-counted-as-reasoning": [],
}


def receipt_of(case, without=()):
    folder = CASES / case
    is_a_story = b"a made-up GPU" in (folder / "worker.log").read_bytes()
    inputs = {
        "logs": folder / "worker.log",
        "responses": list(folder.glob("response.*")) or None,
        "requests": list(folder.glob("request.json")),
        "tokenizer": str(CASES / ("story-tokenizer.json" if is_a_story else "tiny-tokenizer.json")),
    }
    return analyze(**{name: value for name, value in inputs.items() if name not in without})


def entry_of(case, without=()):
    (entry,) = receipt_of(case, without).entries()
    return entry


def faults(entry):
    return [(each["code"], each["index"]) for each in entry["findings"] if each["code"] != "post_stop_tail"]


def test_every_case_has_its_faults_listed():
    assert sorted(folder.name for folder in CASES.iterdir() if folder.is_dir()) == list(FAULTS)


@pytest.mark.parametrize("case", FAULTS)
def test_with_all_the_evidence(case):
    receipt = receipt_of(case).document()
    assert receipt["reasons"] == []
    assert faults(receipt["requests"][0]) == FAULTS[case]


@pytest.mark.parametrize(
    ("case", "code", "said", "not_said"),
    [
        ("eos-in-reasoning", "stopped_in_reasoning", ["Stop token 257", "The budget is not the cause"], "Raise"),
        ("empty-answer-after-force", "empty_answer", ["which the budget forced", "without logit_bias"], "Raise"),
        ("answer-cut-by-cap", "answer_cut", ["6 of the 9", "left 1"], "cannot help"),
        ("span-never-opened-length", "span_never_opened", ["one of the model's own tokens"], "Lower"),
        ("json-escapes-into-reasoning", "format_not_enforced", ["is empty", "waits for the close"], "too early"),
        ("json-not-enforced", "format_not_enforced", ["never took over"], "too early"),
        ("enable-thinking-misplaced", "thinking_switch_ignored", ['"chat_template_kwargs": {"enable_'], "budget"),
        ("answer-in-reasoning-prefill", "text_split_mismatch", ["no span was open"], "drops"),
        ("close-dropped-from-answer", "text_split_mismatch", ["drops a close"], "stop strings"),
        ("stream-stop-leak", "text_split_mismatch", ["Streaming with stop strings"], "--reasoning-parser"),
        ("advice-ignored-budget", "reasoning_exhausted", ["see budget_not_applied", "cannot help"], "Lower"),
        ("advice-min-tokens", "repeated_close", ["min_tokens held back the stop"], "budget"),
        ("advice-reopened-blocks", "reasoning_exhausted", ["3 times", "starts afresh for each"], "Lower"),
        ("force-lost-no-cause", "force_lost", ["nan, which is not finite", "No filter was in use"], "selftest"),
    ],
)
def test_the_message_and_the_next_step_follow_from_the_evidence(case, code, said, not_said):
    (text,) = [f"{each['message']} {each['next_step']}" for each in entry_of(case)["findings"] if each["code"] == code]
    assert [words for words in said if words not in text] == []
    assert not_said not in text


@pytest.mark.parametrize(
    ("case", "without", "expected"),
    [
        ("stream-stop-leak", "tokenizer", [("text_split_mismatch", 3)]),
        ("answer-in-reasoning-prefill", "tokenizer requests", [("text_split_mismatch", 0)]),
        ("span-never-opened-length", "tokenizer requests", [("span_never_opened", 0)]),
        ("echo-false-mismatch", "requests", []),
        ("grammar-rejects-forced-close", "responses requests tokenizer", [("force_against_grammar", 3)]),
        ("eos-in-reasoning", "responses requests tokenizer", [("stopped_in_reasoning", 2)]),
        ("tool-call-counted-as-reasoning", "responses requests tokenizer", []),
    ],
)
def test_with_less_evidence(case, without, expected):
    assert faults(entry_of(case, without.split())) == expected


#: Where the faults differ once the log is gone. These have no request either, so their budget is not known.
WITH_NO_LOG = {
    "advice-ignored-budget": [("reasoning_exhausted", 8)],
    "force-lost-no-cause": [("reasoning_exhausted", 5)],
    "forced-end-lacks-close": [("reasoning_exhausted", 7)],
}


@pytest.mark.parametrize("case", [case for case in FAULTS if case != "stalled-ranks"])
def test_with_no_log(case):
    entry = entry_of(case, ["logs"])
    assert entry["status"] == "unknown"
    assert faults(entry) == (FAULTS | WITH_NO_LOG)[case]


@pytest.mark.parametrize(
    ("case", "codes"),
    [
        ("answer-cut-by-cap", ["answer_cut"]),
        ("answer-in-reasoning-prefill", ["text_split_mismatch"]),
        ("echo-false-mismatch", []),
        ("empty-answer-after-force", ["empty_answer"]),
        ("enable-thinking-misplaced", ["thinking_switch_ignored"]),
        ("eos-in-reasoning", ["stopped_in_reasoning"]),
        ("json-not-enforced", ["format_not_enforced"]),
        ("stream-stop-leak", ["text_split_mismatch"]),
        ("tool-call-counted-as-reasoning", []),
    ],
)
def test_with_text_alone(case, codes):
    assert faults(entry_of(case, ["logs", "tokenizer"])) == [(code, None) for code in codes]


@pytest.mark.parametrize("without", [[], ["logs"], ["responses", "requests"]])
@pytest.mark.parametrize("case", ["eos-in-reasoning", "tool-call-counted-as-reasoning"])
def test_reasoning_tokens_leave_out_the_stop_token_and_a_tool_call(case, without):
    assert entry_of(case, without)["reasoning_tokens"] == 2


@pytest.mark.parametrize(
    ("case", "strip"),
    [
        ("empty-answer-after-force", "r*4 | X! $ (a*4)"),
        ("eos-in-reasoning", "r*2 $ (a*6)"),
        ("answer-cut-by-cap", "r*7 | X! a [max_tokens] (a*3)"),
        ("stalled-ranks", "r*4 (unfinished)"),
    ],
)
def test_the_strip_draws_an_end_only_where_one_was_seen(case, strip):
    assert f"  {strip}" in render_receipt(receipt_of(case)).splitlines()
