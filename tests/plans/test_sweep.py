"""Sweeps against the stand-in, which replays real replies and traces. test_real_sweeps.py has the real server."""

import itertools
import signal
import subprocess
import sys
import threading

import pytest

from markertrace.format import records
from markertrace.plans.recording import progress
from markertrace.plans.run.judged import RecordedChoice, RequestOutcome
from markertrace.plans.run.sweep_result import draws_of, sweep_result
from tests.plans.rig import markertrace, run_readme_commands
from tests.plans.standin import demo_exchange

PLAN = """
name = "swept"
question = "Forced or sampled?"

[constants]
max_tokens = 64

[sweep]
thinking_token_budget = [5, 40]
seeds = 3
until = "repeated_close"

[gates]
selftest = "any"

[limits]
requests = 6
request_s = 30
trace_s = 0.2

[[cases]]
name = "think"
prompt = "Think."
answer = "ABCDEFGH"
"""


@pytest.fixture
def rig(rig, monkeypatch):
    """`untraced` has the seeds whose trace never reaches the log."""
    monkeypatch.setattr("markertrace.plans.run.sweep.BATCH_S", 0.02)
    (rig.folder / "plan.toml").write_text(PLAN)
    rig.untraced = set()
    serials = itertools.count(1)

    def replay(handler, body):
        response, trace = demo_exchange(body["thinking_token_budget"], f"chatcmpl-{handler.headers['X-Request-Id']}")
        serial = next(serials)
        if body.get("seed") not in rig.untraced:
            rig.candidate.append(b"".join(records.parse(x)._replace(serial=serial).line() for x in trace.splitlines()))
        handler.reply(response)

    rig.candidate.behave = rig.replay = replay
    return rig


def sent(rig):
    return [(body["thinking_token_budget"], body["seed"]) for body in rig.candidate.probes]


def counts(share):
    return share["count"], share["total"]


def test_each_setting_gets_each_seed_and_a_row_with_intervals(rig, monkeypatch, capfd):
    monkeypatch.setattr(progress, "REMINDER_S", 0)
    code, printed = rig.attach()

    assert code == 0, printed
    assert sent(rig) == [(5, 0), (40, 0), (5, 1), (40, 1), (5, 2), (40, 2)]
    tight, roomy = rig.outcome["sweep"]["rows"]
    assert (tight["settings"], counts(tight["forced"])) == ({"thinking_token_budget": 5}, (3, 3))
    assert (counts(roomy["forced"]), counts(roomy["right_answers"])) == ((0, 3), (3, 3))
    assert "3 of 3, 100% (29% to 100%)" in printed
    assert "Not reproduced: 0 of 6 requests had repeated_close." in printed
    assert "Independent tries among them: 3." in printed
    assert rig.outcome["sweep"]["hunt"]["rate_ruled_out"] == pytest.approx(1 - 0.05 ** (1 / 3))
    assert "5 of 6 requests done" in capfd.readouterr().err
    assert not (rig.out / "reproduce.toml").exists()


def test_seeds_at_temperature_0_are_one_try(rig):
    rig.edit("plan.toml", "max_tokens = 64", "max_tokens = 64\ntemperature = 0")
    code, printed = rig.attach()

    assert code == 0 and "3 of 3, 100% (2.5% to 100%)" in printed
    assert "rules out a rate above 95%" in printed


@pytest.mark.parametrize(
    ("members", "tries"), [({}, 6), ({"n": 2}, 3), ({"n": 6}, 1), ({"top_k": 1}, 1), ({"seed": -1, "n": 2}, 6)]
)
def test_requests_whose_choices_share_a_seed_are_not_independent(members, tries):
    known = [RecordedChoice(status="reconciled", closes=[], reasons=[])]
    requests = [RequestOutcome(f"seed-{seed}", None, None, known) for seed in range(6)]
    bodies = {f"seed-{seed}": {"messages": ["Think."], "seed": seed} | members for seed in range(6)}
    draws = {name: draws_of(name, body) for name, body in bodies.items()}

    assert sweep_result(6, "repeated_close", requests, draws).hunt.independent_tries == tries


def test_an_unknown_request_is_not_one_that_did_not_reproduce(rig):
    rig.untraced = {1}
    code, printed = rig.attach()

    assert code == 1 and "Not reproduced: 0 of 4 requests" in printed and "may have had it: 2" in printed
    assert "think.1.seed-1: " in printed and "The log has no record with its id" in printed
    assert rig.outcome["sweep"]["hunt"]["rate_ruled_out"] == pytest.approx(1 - 0.05 ** (1 / 2))
    rows = rig.outcome["sweep"]["rows"]
    assert [(row["unknown"], row["forced"]["total"]) for row in rows] == [(1, 2), (1, 2)]


def test_with_no_trace_nothing_is_ruled_out(rig):
    rig.untraced = {0, 1, 2}
    code, printed = rig.attach()
    assert code == 1 and "Not reproduced" not in printed
    assert (rig.outcome["sweep"]["hunt"]["result"], rig.outcome["sweep"]["hunt"]["rate_ruled_out"]) == ("unknown", None)


def test_a_failed_request_ends_the_sweep_and_is_unknown(rig):
    rig.candidate.behave = lambda handler, body: (rig.candidate.fail if body["seed"] else rig.replay)(handler, body)
    code, printed = rig.attach()
    assert (code, len(sent(rig)), rig.stops) == (1, 3, ["request_failed"])
    assert "0 of 2 requests" in printed and "stopped before 3 of the sweep's 6" in printed


def test_a_hunt_for_another_finding_waits_for_each_trace(rig):
    rig.edit("plan.toml", "repeated_close", "force_lost")
    rig.edit("plan.toml", "seeds = 3", "seeds = 1")
    rig.edit("plan.toml", "trace_s = 0.2", "trace_s = 30")
    order, append = [], rig.candidate.append

    def append_late(trace):
        order.append("request")
        threading.Timer(0.2, lambda: (order.append("trace"), append(trace))).start()

    rig.candidate.append = append_late
    assert rig.attach()[0] == 0
    assert order == ["request", "trace", "request", "trace"]


@pytest.mark.parametrize(("line", "most"), [("", 1), ("concurrency = 3\n", 3)])
def test_no_more_are_in_flight_than_the_plan_says(rig, line, most):
    rig.edit("plan.toml", "request_s", f"{line}request_s")
    together, in_flight, seen = threading.Barrier(most, timeout=20), set(), []

    def gather(handler, body):
        in_flight.add(handler)
        together.wait()
        seen.append(len(in_flight))
        together.wait()
        in_flight.remove(handler)
        rig.replay(handler, body)

    rig.candidate.behave = gather
    assert rig.attach()[0] == 0
    assert seen == [most] * 6


def test_after_a_kill_neither_a_second_run_nor_a_restore_sends_more(rig):
    arguments = ["run", "plan.toml", "--endpoint", rig.candidate.url, "--logs", "candidate.log", "--out", "out"]
    with subprocess.Popen([sys.executable, "-m", "markertrace", *arguments]) as run:
        rig.candidate.behave = lambda handler, body: run.kill() if body["seed"] else rig.replay(handler, body)
    assert run.returncode == -signal.SIGKILL

    assert rig.attach()[0] == 2
    code, printed = markertrace("restore", "out")
    assert code == 0 and "Requests: 3 of at most 6" in printed and "0 of 2 requests" in printed
    assert len(sent(rig)) == 3 and rig.stops == ["killed"]


@pytest.mark.parametrize("fails", [False, True])
def test_the_readme_of_a_long_sweep_does_not_name_each_file(rig, monkeypatch, fails):
    monkeypatch.setattr("markertrace.plans.run.readme.MAX_NAMED_FILES", 2)
    if fails:
        rig.candidate.behave = lambda h, body: (rig.candidate.fail if body["seed"] == 2 else rig.replay)(h, body)
    rig.attach()
    readme = (rig.out / "README.md").read_text()
    assert '.json"' not in readme and ("markertrace bundle replay" in readme) == fails
    assert list(run_readme_commands("out")) == ([] if fails else [(0, 0)])
