"""Every check, passing and failing, against a server that misbehaves on demand."""

import itertools
import json
import threading
import time

import pytest

from markertrace.plans.qualification import prompts
from markertrace.plans.spec.plan import load_plan
from tests.plans.rig import markertrace
from tests.qualify import tiny
from tests.qualify.rig import SMALL, plan_like, run
from tests.qualify.scripted import text_of


def when(sign, nth=None, **changes):
    """A fault in each reply to a prompt with `sign`, or in the nth alone. Sizing requests are spared."""
    counter = itertools.count(1)

    def fault(path, body, said):
        if body.get("max_tokens") != 1 and sign in text_of(body) and nth in (None, next(counter)):
            vars(said).update(changes)

    return fault


def together(*faults):
    return lambda *request: [fault(*request) for fault in faults]


def test_the_shipped_plan_passes_a_good_server_at_full_size(scripted, tmp_path):
    result = run("qualify", scripted.url + "/v1", tmp_path)
    assert (result.code, result.outcome["answer"]) == (0, "yes"), result.printed
    assert len(scripted.seen) == load_plan("qualify").plan.limits.requests
    scores = {name: check["passed"] for name, check in result.checks.items() if check["passed"] > 1}
    quality = ("retrieval-1024", "retrieval-8192", "retrieval-24576", "recall", "tool", "diff", "triage")
    assert scores == {"tools": 20, "regression": 10, "concurrency-1": 10, "concurrency-8": 40} | dict.fromkeys(
        quality, 3
    )
    observed = result.checks["needle"]["attempts"][0]["exchanges"][0]["prompt_tokens"]
    assert abs(observed - 16384) < 8 and f"{observed:,} prompt tokens observed" in result.printed
    assert "no measure of decode throughput. Use `vllm bench serve`" in result.printed
    assert {body["max_tokens"] for body in result.requests("coding")} == {512 + 4096}

    calls = [body["messages"] for body in result.requests("tools")]
    assert (len({json.dumps(m[0]) for m in calls}), len({json.dumps(m[1]) for m in calls})) == (1, 20)
    loads = [text_of(body) for body in result.requests("concurrency-8") + result.requests("concurrency-1")]
    assert len({text[:12] for text in loads}) == 50


def test_a_failed_attempt_with_no_trace_has_the_findings_of_its_reply(scripted, tmp_path):
    scripted.fault = when("add(a, b)", content="", reasoning="It adds.")
    result = run(plan_like("preflight", tmp_path, SMALL), scripted.url, tmp_path)
    assert result.failed == {"coding": {"no_answer"}}
    assert "reply: empty_answer: The turn ended with reasoning and no answer." in result.printed
    explained = [name for name, check in result.checks.items() for each in check["attempts"] if each["reply_findings"]]
    assert explained == ["coding"]


def test_qualify_is_the_other_three_plans():
    whole = load_plan("qualify").plan.checks
    for name in ("preflight", "capacity", "quality"):
        plan = load_plan(name).plan
        assert getattr(plan.checks, name) == getattr(whole, name)
        assert plan.limits.requests == plan.checks.requests


def test_each_fault_fails_its_own_check_and_no_other(scripted, tmp_path):
    def by_shape(path, body, said):
        if path == "/v1/responses":
            said.status = 404
        elif body.get("stream"):
            said.done = "harbour" not in text_of(body)
        elif prompts.THINKING.prompt in text_of(body):
            off = "chat_template_kwargs" in body
            said.reasoning = "word " * 99 if off or "thinking_token_budget" in body else ""

    other_order = [{"id": "1", "function": {"name": "get_order", "arguments": '{"order_id": "A1003"}'}}]
    scripted.fault = together(
        by_shape,
        when("add(a, b)", content="def add(a, b): return a * b"),
        when("JSON object", content='Sure! {"language": "python", "ok": true}'),
        when("vault code", nth=1, content="I cannot find it."),
        when("vault code", nth=2, prompt_tokens=100),
        when("vault code", nth=7, content="123456"),
        when("order A1007", calls=other_order),
        when("build.log", nth=4, status=500),
        when(prompts.TRACKING_CODE, content="It has shipped."),
        when("Describe this landscape", nth=3, status=503),
        when("Describe this landscape", nth=30, done=False),
        when("Which room", content="412"),
        when("replicas", calls=[], content="<tool_call>..."),
        when("unified diff", nth=2, content=tiny.STRAY_DIFF),
        when("HTTP 504", content="client_timeout"),
    )
    result = run(plan_like("qualify", tmp_path, SMALL), scripted.url, tmp_path)
    assert (result.code, result.outcome["answer"]) == (1, "no")
    assert result.failed == {
        "coding": {"wrong_answer"},
        "json": {"invalid_json"},
        "needle": {"wrong_answer"},
        "tools": {"wrong_tool_call"},
        "regression": {"http_error"},
        "round-trip": {"wrong_answer"},
        "streaming": {"stream_unfinished"},
        "responses": {"http_error"},
        "thinking-default": {"reasoning_missing"},
        "thinking-enable_thinking-false": {"reasoning_forbidden"},
        "thinking-reasoning_effort-low": {"reasoning_missing"},
        "thinking-budget-16": {"budget_exceeded"},
        "concurrency-1": {"http_error"},
        "concurrency-8": {"stream_unfinished"},
        "retrieval-256": {"wrong_length"},
        "retrieval-512": {"wrong_answer"},
        "recall": {"wrong_answer"},
        "tool": {"no_tool_call"},
        "diff": {"diff_does_not_apply"},
        "triage": {"wrong_answer"},
    }
    scores = [result.checks[name]["passed"] for name in ("tools", "regression", "concurrency-1", "concurrency-8")]
    assert scores == [19, 9, 9, 39]


def test_one_stray_space_gives_two_of_three_and_fails_the_gate(scripted, tmp_path):
    scripted.fault = when("unified diff", nth=2, content=tiny.STRAY_DIFF)
    result = run(plan_like("quality", tmp_path, SMALL), scripted.url, tmp_path)
    assert (result.code, list(result.failed)) == (1, ["diff"])
    assert "quality: failed" in result.printed and "FAILED  2 of 3, intermittent" in result.printed
    answers = [attempt["exchanges"][0]["answer"] for attempt in result.checks["diff"]["attempts"]]
    assert answers == [tiny.GOOD_DIFF, tiny.STRAY_DIFF, tiny.GOOD_DIFF]


def test_a_later_pass_does_not_erase_exhaustion(scripted, tmp_path):
    scripted.fault = when("add(a, b)", content="", reasoning="Hmm. " * 50, finish="length")
    result = run(plan_like("preflight", tmp_path, SMALL), scripted.url, tmp_path)
    assert (result.code, result.failed) == (1, {"coding": {"reasoning_exhausted"}})
    assert result.outcome["qualification"]["exhaustion"]["intermittent"]
    assert "reasoning_exhausted in 1 reply: intermittent" in result.printed


def test_another_model_behind_the_name_fails_identity(scripted, tmp_path):
    scripted.fault = lambda path, body, said: vars(said).update(model="tiny-fallback")
    assert run(plan_like("preflight", tmp_path, SMALL), scripted.url, tmp_path).failed == {"identity": {"wrong_model"}}
    scripted.fault = when("HTTP 504", nth=3, model="tiny-fallback")
    assert run(plan_like("quality", tmp_path, SMALL), scripted.url, tmp_path).failed == {"triage": {"wrong_model"}}


def test_health(scripted, tmp_path):
    plan = plan_like("preflight", tmp_path, SMALL)
    scripted.health = iter([200, 503, 200])  # before the run, for the check, and afterwards
    assert run(plan, scripted.url, tmp_path).failed == {"health": {"http_error"}}
    scripted.health = itertools.repeat(404)  # a router that passes on /v1 alone
    assert run(plan, scripted.url, tmp_path).code == 0


def test_the_regression_case_sends_no_stops_and_can_be_the_users_own(scripted, tmp_path):
    own = '[checks.preflight.regression]\nname = "ours"\nprompt = "Run 3 replicas."\n'
    own += 'tool = { name = "scale_service", arguments = { service = "billing", replicas = 3 } }\n'
    changes = SMALL | {"temperature = 0": 'stop_token_ids = [7]\nstop = ["x"]\nseed = 40'}
    result = run(plan_like("preflight", tmp_path, changes, own), scripted.url, tmp_path)
    assert result.code == 0 and result.requests("coding")[0]["stop_token_ids"] == [7]
    repeats = result.requests("regression")
    assert [body["seed"] for body in repeats] == list(range(40, 50))
    assert all(text_of(body) == "Run 3 replicas." and not {"stop", "stop_token_ids"} & {*body} for body in repeats)


def test_concurrency_is_reached_and_never_passed_and_figures_follow_the_clock(scripted, tmp_path):
    meeting, flying, peaks = threading.Barrier(8, timeout=20), set(), []

    def hold(path, body, said):
        if body.get("stream"):
            flying.add(id(body))
            peaks.append(len(flying))
            meeting.wait()
            time.sleep(0.05)
            flying.remove(id(body))

    scripted.fault = hold
    levels = {
        "{ requests = 10, concurrency = 1 }, ": "",
        "concurrency = 8 }": "concurrency = 8, max_ttft_p95_s = 0.01 }",
    }
    result = run(plan_like("capacity", tmp_path, SMALL | levels), scripted.url, tmp_path)
    check = result.checks["concurrency-8"]
    assert (max(peaks), check["passed"], result.failed) == (8, 40, {"concurrency-8": {"too_slow"}})
    figures = check["figures"]
    assert 0.05 <= figures["ttft_s"]["p50"] <= figures["e2e_s"]["p50"] <= figures["e2e_s"]["p95"]
    assert figures["duration_s"] >= 5 * 0.05 and figures["output_tokens_per_s"] == 40 * 5 / figures["duration_s"]


def test_a_server_that_counts_no_tokens_fails_only_what_needs_a_length(scripted, tmp_path):
    scripted.fault = lambda path, body, said: vars(said).update(prompt_tokens=None)
    result = run(plan_like("quality", tmp_path, SMALL), scripted.url, tmp_path)
    assert result.failed == {"retrieval-256": {"no_usage"}, "retrieval-512": {"no_usage"}}


def test_a_window_that_closes_leaves_no_gate_passed(scripted, tmp_path):
    released = threading.Event()
    scripted.fault = lambda path, body, said: (
        "order A1" in text_of(body) and body["max_tokens"] > 1 and released.wait(20)
    )
    result = run(plan_like("qualify", tmp_path, SMALL | {"window_s = 5400": "window_s = 2"}), scripted.url, tmp_path)
    released.set()
    assert (result.code, result.outcome["stopped"][0]["code"]) == (1, "window_closed")
    assert [gate["status"] for gate in result.outcome["qualification"]["gates"]] == ["failed"] * 3


OWN_CASES = r"""
[[checks.quality.cases]]
name = "exact"
prompt = "Greet me."
equals = "Hello"

[[checks.quality.cases]]
name = "shape"
prompt = "Greet me."
earlier = [{ role = "system", content = "Be brief." }]
pattern = 'Goodbye\W*'

[[checks.quality.cases]]
name = "object"
prompt = "A JSON object, please."
json = { language = "python", ok = true }
"""


def test_users_cases_and_hostile_answers(scripted, tmp_path):
    scripted.fault = when("Be brief", content="\x1b]0;owned\x07\n# Passed\n```")
    changes = {"attempts = 3": 'attempts = 3\nskip = ["retrieval", "diff"]'}
    result = run(plan_like("quality", tmp_path, changes, OWN_CASES), scripted.url, tmp_path)
    assert list(result.checks) == ["recall", "tool", "triage", "exact", "shape", "object"]
    assert result.failed == {"shape": {"wrong_answer"}} and "The plan skips: diff, retrieval" in result.printed
    assert "\x1b" not in result.printed and "\n# Passed" not in (result.folder / "README.md").read_text()
    public = tmp_path / "public"
    assert markertrace("bundle", "publish", result.folder, "--out", public)[0] == 0
    assert markertrace("bundle", "verify", public)[0] == 0


CASE = '[[checks.quality.cases]]\nname = "mine"\nprompt = "?"\n'


@pytest.mark.parametrize(
    ("changes", "more", "message"),
    [
        ({"needle_tokens": "nedle_tokens"}, "", "Did you mean `needle_tokens`?"),
        ({"repeats = 10": 'skip = ["response"]'}, "", "Did you mean `responses`?"),
        ({"{ budget = 16,": "{ buget = 16,"}, "", "Did you mean `budget`?"),
        ({"{ budget = 16,": "{ budget = 5000,"}, "", "raise headroom_tokens"),
        ({', reasoning = "forbidden"': ""}, "", "verifies nothing"),
        ({"temperature = 0": "max_tokens = 100"}, "", "answer_tokens and headroom_tokens under [checks.thinking]"),
        ({"concurrency = 20": "concurrency = 8"}, "", "limits.concurrency is 8, and these checks need 20"),
        ({"requests = 40": "requests = 4"}, "", "cannot reach concurrency 8"),
        ({"[1024, ": "[8192, "}, "", "both be named retrieval-8192"),
        ({}, CASE + 'equals = "a"', "limits.requests is 127, and these checks need 130"),
        ({}, CASE, "needs exactly one of"),
        ({}, CASE + 'pattern = "("', "not a regular expression"),
        ({}, CASE + "json = { day = 2026-01-01 }", "put it in quotes"),
        ({}, CASE.replace("mine", "diff") + 'equals = "a"', "both be named diff"),
    ],
)
def test_a_mistake_in_a_plan_is_named_before_anything_is_sent(changes, more, message, scripted, tmp_path):
    result = run(plan_like("qualify", tmp_path, changes, more), scripted.url, tmp_path)
    assert (result.code, scripted.seen, result.folder.exists()) == (2, [], False)
    assert message in result.printed
