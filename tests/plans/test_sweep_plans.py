"""What a plan may say of sweeps and of saved requests, and the bodies that it then sends."""

import json
from pathlib import Path

import pytest

from markertrace.errors import MarkertraceError, Refused
from markertrace.plans.run.on_cpu import scaled
from markertrace.plans.spec import lock
from markertrace.plans.spec.plan import load_plan
from markertrace.plans.spec.trials import body_of, changes_to_saved_request, trials_of
from markertrace.rehearsal.practice import DOUBTFUL_PROMPT

TICKET = Path(__file__).with_name("ticket").joinpath("request.json").read_text()
JSON_MODE = '"response_format": {"type": "json_object"}'
PLAN = """
name = "ticket"
question = "Who wrote the second close?"

[sweep]
temperature = [0.5, 1]
seeds = 2

[limits]
requests = 4

[[cases]]
name = "ticket"
request = "ticket.json"
"""


@pytest.fixture
def load(tmp_path):
    def load(plan=PLAN, ticket=TICKET):
        (tmp_path / "plan.toml").write_text(plan)
        (tmp_path / "ticket.json").write_bytes(ticket if isinstance(ticket, bytes) else ticket.encode())
        return load_plan(tmp_path / "plan.toml")

    return load


def bodies(plan):
    return [body_of(plan, trial, "served") for trial in trials_of(plan)]


def test_a_saved_request_is_sent_as_it_is_but_for_what_the_plan_and_the_runner_set(load):
    plan = load().plan
    fixed = json.loads(TICKET) | {"model": "served", "return_token_ids": True, "include_reasoning": True}
    assert bodies(plan) == [fixed | {"seed": seed, "temperature": value} for seed in (0, 1) for value in (0.5, 1)]
    assert changes_to_saved_request(plan, next(trials_of(plan)), "served") == ["model", "temperature"]


def test_a_plans_cap_replaces_the_saved_cap_that_vllm_would_prefer(load):
    body = bodies(load(PLAN + "settings = { max_tokens = 9 }").plan)[0]
    assert (body["max_tokens"], "max_completion_tokens" in body) == (9, False)


def test_a_case_can_be_a_chat_history(load):
    history = 'messages = [{ role = "system", content = "Be brief." }, { role = "user", content = "Hi" }]'
    body = bodies(load(PLAN.replace('request = "ticket.json"', history)).plan)[0]
    assert body["messages"] == [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("requests = 4", "requests = 3", "limits.requests is 3, and the sweep has 4 requests"),
        ("seeds = 2", "seeds = 1_000_000_000_000", "at most 20,000"),
        ("seeds = 2", f"top_k = {list(range(300))}", "at most 500"),
        ("seeds = 2\n\n[limits]\nrequests = 4", "seeds = 6000\n[limits]\nrequests = 12000", "24,000 choices"),
        ("seeds = 2", "seeds = 0", "sweep.seeds"),
        ("seeds = 2", "seeds = [1, 2]", "To list them, write seed = ["),
        ("seeds = 2", "seed = 20", "sweep.seed takes a list. To count the seeds"),
        ("seeds = 2", "top_k = 20", "sweep.top_k takes a list. Put its values in square brackets"),
        ("seeds = 2", "budget = [1, 2]", "Its name is `thinking_token_budget`"),
        ("seeds = 2", 'until = "double_close"', "Choose from: answer_cut, "),
        ('json"', 'json"\nanswer = 1591', "Put it in quotes"),
        ("seeds = 2", "seeds = 2\nseed = [1]", "Keep one"),
        ("seeds = 2", 'until = "repeated-close"', "Did you mean `repeated_close`?"),
        ("seeds = 2", 'until = "post_stop_tail"', "takes the code of a fault"),
        ("[0.5, 1]", "[]", "empty list"),
        ("[0.5, 1]", "[1, 1.0]", "same value twice"),
        ("[0.5, 1]", "[-1]", "sweep.temperature[0]"),
        ("[sweep]", "[constants]\ntop_k = [1, 2]\n[sweep]", "constants.top_k takes one value. A list"),
        ("[sweep]", "[constants]\nn = 2\n[sweep]", "It goes in a saved body"),
        ('json"', 'json"\nsettings = { seed = 1 }', "`seed`, which the sweep varies"),
        ('json"', 'json"\nprompt = "Hi"', "both `prompt` and `request`"),
        ('request = "ticket.json"', "", "`prompt` is missing"),
        ('request = "ticket.json"', 'messages = [{ content = "Hi" }]', "messages[0] has no `role`"),
        ("ticket.json", "tikcet.json", "There is no file"),
        ("ticket.json", "../ticket.json", "outside its plan's folder"),
    ],
)
def test_a_mistake_in_the_plan_gets_its_cause(load, old, new, words):
    with pytest.raises(MarkertraceError) as error:
        load(PLAN.replace(old, new))
    assert words in str(error.value)


@pytest.mark.parametrize(
    ("ticket", "words"),
    [
        ("", "not a JSON object"),
        ("[]", "not a JSON object"),
        (TICKET[:-20], "cut short"),
        (TICKET * 2, "more JSON follows"),
        ('{"prompt": "Hi"}', "/v1/chat/completions"),
        (TICKET.replace('"n": 2', '"n": "2"'), "whole number"),
        (TICKET.replace('"n": 2', '"system": "Be brief."'), "ignores `system`"),
        (TICKET.replace('"n": 2', '"include_reasoning": false, "tool_choice": "required"'), "applies a grammar"),
        (TICKET.replace('"n": 2', f'"include_reasoning": false, {JSON_MODE}'), "applies a grammar"),
        (TICKET.replace("brief", "br\xe8ve").encode("latin-1"), "Save it as UTF-8"),
    ],
    ids=lambda value: value[:12],
)
def test_a_file_that_is_no_chat_request_is_named_with_the_cause(load, ticket, words):
    with pytest.raises(MarkertraceError) as error:
        load(ticket=ticket)
    assert "ticket.json" in str(error.value) and words in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_request_saved_on_windows_is_the_same_request(load, encoding):
    assert load(ticket=TICKET.replace("\n", "\r\n").encode(encoding)).saved_requests == load().saved_requests


def test_a_lock_freezes_the_saved_request(load):
    frozen = lock.current_lock(load())
    changed = lock.current_lock(load(ticket=TICKET.replace("brief", "long")))
    with pytest.raises(Refused, match="the saved request of the case ticket"):
        lock.require_unchanged(Path("plan.lock"), frozen, changed)


def test_the_hunt_has_the_probes_question_cases_and_controls():
    hunt, probe = load_plan("double-close-hunt").plan, load_plan("marker-probe").plan
    for key in ("question", "close", "rules", "candidate", "gates"):
        assert getattr(hunt, key) == getattr(probe, key)
    assert all(body | {"seed": 0} in bodies(hunt) for body in bodies(probe))
    assert (hunt.request_count, hunt.limits.requests, hunt.limits.concurrency) == (300, 300, 1)


def test_a_rehearsal_of_the_hunt_caps_its_sweep_and_asks_the_doubtful_prompt():
    rehearsed = bodies(scaled(load_plan("double-close-hunt").plan))
    assert len(rehearsed) == 100
    assert {(body["thinking_token_budget"], body["max_tokens"]) for body in rehearsed} == {(32, 64)}
    assert all(body["messages"][0]["content"].endswith(DOUBTFUL_PROMPT) for body in rehearsed)


def test_a_rehearsal_caps_a_saved_request_and_keeps_its_messages(load):
    ticket = json.loads(TICKET) | {"thinking_token_budget": 4096, "max_completion_tokens": 8192}
    plan = load(PLAN.replace("seeds = 2", 'until = "repeated_close"'), json.dumps(ticket)).plan
    body = bodies(scaled(plan))[0]
    assert (body["thinking_token_budget"], body["max_tokens"], body["messages"]) == (32, 64, ticket["messages"])
