"""Runs against a server that writes marker-trace/v1, where nothing but its looks shows which request is ours."""

import signal

import pytest

from tests.plans.rig import everything_in, markertrace, run_readme_commands
from tests.traces import traced

FORCED = "r r X! a $"


def evidence(number, output=FORCED, **details):
    return traced(output, anvil=True, serial=number, **{"budget": 2, "max_tokens": 64} | details)


def trace(number, output=FORCED, **details):
    return b"".join(line for line in evidence(number, output, **details).lines if line != SELFTEST)


SELFTEST = evidence(1).lines[0]


@pytest.fixture
def anvil(rig):
    """The first case's reply has a forced close, so the second case is held back."""

    def answer(handler, body):
        rig.candidate.append(rig.appended)
        handler.reply(evidence(1).responses[0])

    rig.edit("plan.toml", "trace_s = 10", "trace_s = 0.2")
    rig.edit("plan.toml", "budget = 40", "budget = 2")
    rig.candidate.log.write_bytes(SELFTEST)
    rig.candidate.behave, rig.appended = answer, trace(1)
    return rig


def excerpt(rig):
    return (rig.out / "logs/trace.log").read_bytes()


def test_a_close_is_judged_under_both_rule_sets_and_replays(anvil):
    code, printed = anvil.attach()
    assert code == 0 and "forced at token 2" in printed and "was closed by the budget" in printed
    assert [receipt["rules"] for receipt in anvil.outcome["receipts"]] == ["stop-aware/1", "exact/1"]
    assert anvil.check("tp") == "unverified"
    assert markertrace("bundle", "publish", "out")[0] == 0
    assert list(run_readme_commands("out-public")) == [(0, 0), (0, 0)]


def test_bystanders_are_left_out_and_our_requests_are_numbered_from_one(anvil):
    sampled, second = "r X a $", "r r r r r X! a $"

    def answer(handler, body):
        is_first = len(anvil.candidate.probes) == 1
        number, output = (3, sampled) if is_first else (5, second)
        anvil.candidate.append(trace(number - 1, prompt="a a O"))
        anvil.candidate.append(trace(number, output, budget=body["thinking_token_budget"]))
        handler.reply(evidence(number, output).responses[0])

    anvil.edit("plan.toml", 'answer = "ABCDEFGH"', "")
    anvil.candidate.append(trace(1, sampled))  # an earlier twin of our first
    anvil.candidate.behave = answer
    assert anvil.attach()[0] == 0 and anvil.outcome["answer"] == "1 forced, 1 sampled"
    assert excerpt(anvil) == trace(1, sampled) + trace(2, second, budget=5)
    assert "The log's request 5 is numbered 2 here, as others were left out." in anvil.outcome["notes"]


#: What the log gains during the request, and the reason that the summary must give.
NOT_OURS = {
    "only an earlier twin": (b"", "No new request appeared"),
    "two that fit": (trace(2) + trace(3), "2 new requests in the log fit it"),
    "another prompt": (trace(2, prompt="a O"), "1 with another prompt length"),
    "another cap": (trace(2, max_tokens=4000), "1 with another max_tokens"),
    "other tokens": (trace(2, "p r X! a $"), "1 with other tokens"),
    "another budget": (trace(2, budget=3), "its prompt length but another budget"),
    "no budget": (trace(2, budget=-1), "its prompt length but no budget"),
    "no budget, as another negative": (trace(2, budget=-2), "its prompt length but no budget"),
}


@pytest.mark.parametrize("case", NOT_OURS)
def test_a_trace_that_may_be_someone_elses_is_not_used_and_the_summary_says_why(anvil, case):
    anvil.candidate.append(trace(1))
    anvil.appended, why = NOT_OURS[case]
    code, printed = anvil.attach()
    assert code == 1 and why in printed and "markertrace serve" not in printed
    assert anvil.outcome["answer"] == "unknown" and not excerpt(anvil)


@pytest.mark.parametrize("logged", [None, -1, -2])
def test_a_request_without_a_budget_is_found_however_the_log_spells_that(anvil, logged):
    anvil.edit("plan.toml", "settings = { thinking_token_budget = 2 }", "")
    anvil.appended = trace(1, budget=logged)
    anvil.attach()
    assert excerpt(anvil) == anvil.appended


def test_a_lookalike_and_a_bystanders_fault_are_left_out(anvil):
    fault = b'ANVIL_MARKER_TRACE {"schema":"marker-trace/v1","kind":"invalid","rank":0,"request":1,"reason":"diary"}\n'
    anvil.appended = trace(1, "p p X! a $") + fault + trace(2)
    assert anvil.attach()[0] == 0
    assert excerpt(anvil) == trace(1) and b"diary" not in everything_in(anvil.out)


@pytest.mark.parametrize(("logged", "is_ours"), [(FORCED, True), ("r r X! p $", False)])
def test_under_a_cap_that_the_server_lowered_every_token_must_agree(anvil, logged, is_ours):
    anvil.edit("plan.toml", "max_tokens = 64", "max_tokens = 9000")
    anvil.appended = trace(1, logged)
    anvil.attach()
    assert excerpt(anvil) == (anvil.appended if is_ours else b"")


@pytest.mark.parametrize(("ranks", "fixed", "code"), [(1, "tp = 1", 0), (4, "", 0), (1, "", 1), (2, "tp = 4", 1)])
def test_the_ranks_are_the_plans(anvil, ranks, fixed, code):
    anvil.edit("plan.toml", "tp = 2", fixed)
    anvil.appended = trace(1, ranks=ranks)
    result, printed = anvil.attach()
    assert result == code and ("candidate.tp" in printed) == bool(code)
    assert markertrace("bundle", "replay", "out")[0] == 0


def test_a_restart_shows_as_one_more_selftest(anvil):
    anvil.appended += SELFTEST
    assert anvil.attach()[0] == 1 and anvil.check("same afterwards") == "failed"


@pytest.mark.parametrize(
    ("start", "stops"),
    [("echo started >>", ["stale_log"]), ("cat started.log >>", []), ("cat started.log >", [])],
    ids=["no selftest", "one more selftest", "the log begun again"],
)
def test_an_earlier_servers_selftest_does_not_pass_for_the_candidates(anvil, start, stops):
    anvil.edit("swap.toml", '["cp", "started.log", "candidate.log"]', f'["sh", "-c", "{start} candidate.log"]')
    anvil.swap(earlier_log=SELFTEST)
    assert anvil.stops == stops and len(anvil.candidate.probes) == (not stops)


def test_restore_finds_the_trace_of_a_killed_run(anvil):
    anvil.candidate.append(trace(1))
    anvil.appended = trace(2)
    assert anvil.swap(["Replied", "SIGKILL"])[0] == -signal.SIGKILL
    code, printed = markertrace("restore", "out")
    assert code == 0 and "forced at token 2" in printed
