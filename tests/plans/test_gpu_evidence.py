"""A local server answers with the real GPU run's response, and appends that run's trace to its log."""

import re
import signal

import pytest

from tests.plans.rig import everything_in, markertrace, run_readme_commands
from tests.plans.standin import EVIDENCE, needs_evidence

pytestmark = needs_evidence


def trace(number=1, prompt_length=48):
    text = (EVIDENCE / "serving-worker-traces.log").read_bytes()
    return text.replace(b'"request":1,', b'"request":%d,' % number).replace(
        b'"prompt_length":48', b'"prompt_length":%d' % prompt_length
    )


def twin(number=1, old=b'"max_tokens":512', new=b'"max_tokens":4000'):
    return trace(number).replace(old, new)


def one_case(rig, more=""):
    """The rig's plan, with the evidence's settings and short waits."""
    rig.edit("plan.toml", "trace_s = 10", "trace_s = 0.2")
    rig.edit("plan.toml", "budget = 40", "budget = 64")
    rig.edit("plan.toml", "max_tokens = 64", "max_tokens = 512")
    rig.edit("plan.toml", "tp = 2", more)


@pytest.fixture
def gpu(rig):
    def answer(handler, body):
        rig.candidate.append(rig.appended)
        handler.reply((EVIDENCE / "response.json").read_bytes())

    rig.candidate.log.write_bytes((EVIDENCE / "startup-receipts.log").read_bytes())
    rig.candidate.behave, rig.candidate.running, rig.appended = answer, None, trace()
    return rig


def test_one_probe_goes_out_and_the_question_is_not_exercised(gpu):
    code, printed = gpu.attach(plan="marker-probe")
    assert code == 0 and "forced at token 64" in printed and "Answer:   Not reproduced: 0 of 1" in printed
    (probe,) = gpu.candidate.probes
    constants = {"thinking_token_budget": 64, "max_tokens": 512, "reasoning_effort": "max", "temperature": 0.6}
    assert probe.items() >= (constants | {"top_p": 0.95, "return_token_ids": True}).items()
    assert "Beside it: unknown under exact/1" in printed
    assert gpu.outcome["requests"][0]["right_answer"] and gpu.check("idle") == gpu.check("tp") == "unverified"
    # The recorded response has a hash that its authors added, and that is none of the bundle's.
    [their_hash] = re.findall(r'"native_source_sha256": "(\w+)"', next(gpu.out.glob("responses/*")).read_text())
    assert markertrace("bundle", "publish", "out")[0] == 1
    assert markertrace("bundle", "publish", "out", "--redact", their_hash)[0] == 0
    assert list(run_readme_commands("out-public")) == [(0, 0), (1, 1)]


def test_bystanders_before_and_during_are_left_out(gpu):
    gpu.candidate.append(trace(1))
    gpu.appended = trace(2, prompt_length=4711) + trace(3)
    code, printed = gpu.attach(plan="marker-probe")
    assert code == 0 and "forced at token 64" in printed
    assert (gpu.out / "logs/trace.log").read_bytes().split() == trace(1).split()


#: What the log gains during the request, and the reason that the summary must give.
NOT_OURS = {
    "only an earlier twin": (lambda: b"", "No new request appeared"),
    "two that fit": (lambda: trace(2) + trace(3), "2 new requests in the log fit it"),
    "another cap": (lambda: twin(2), "1 with another max_tokens"),
    "other tokens": (lambda: twin(2, b"1654", b"424242"), "1 with other tokens"),
    "no budget": (lambda: twin(2, b'"budget":64', b'"budget":-1'), "its prompt length but no budget"),
}


@pytest.mark.parametrize("case", NOT_OURS)
def test_a_trace_that_may_be_someone_elses_is_not_used_and_the_summary_says_why(gpu, case):
    one_case(gpu)
    gpu.candidate.append(trace(1))
    gpu.appended = NOT_OURS[case][0]()
    code, printed = gpu.attach()
    assert code == 1 and NOT_OURS[case][1] in printed and "markertrace serve" not in printed
    assert gpu.outcome["answer"] == "unknown" and not (gpu.out / "logs/trace.log").read_bytes()


def test_a_lookalike_and_a_bystanders_fault_are_left_out(gpu):
    fault = (
        b'\nANVIL_MARKER_TRACE {"schema":"marker-trace/v1","kind":"invalid","rank":0,"request":1,"reason":"424242"}\n'
    )
    gpu.appended = twin(1, b"1654", b"424242") + fault + trace(2)
    assert gpu.attach(plan="marker-probe")[0] == 0 and b"424242" not in everything_in(gpu.out)


def test_a_cap_that_the_server_lowered_is_still_ours(gpu):
    one_case(gpu)
    gpu.edit("plan.toml", "max_tokens = 512", "max_tokens = 9000")
    gpu.attach()
    assert (gpu.out / "logs/trace.log").read_bytes().split() == trace().split()


@pytest.mark.parametrize(("ranks", "fixed", "code"), [(1, "tp = 1", 0), (4, "", 0), (1, "", 1), (2, "tp = 4", 1)])
def test_the_ranks_are_the_plans(gpu, ranks, fixed, code):
    one_case(gpu, fixed)
    first = b"".join(line for line in trace().splitlines(True) if b'"rank":0' in line)
    gpu.appended = b"".join(first.replace(b'"rank":0', b'"rank":%d' % rank) for rank in range(ranks))
    result, printed = gpu.attach()
    assert result == code and ("candidate.tp" in printed) == bool(code)
    assert next(run_readme_commands("out")) == (code, code) and markertrace("bundle", "replay", "out")[0] == 0


def test_a_restart_shows_as_one_more_receipt(gpu):
    gpu.appended += gpu.candidate.log.read_bytes()
    assert gpu.attach(plan="marker-probe")[0] == 1 and gpu.check("same afterwards") == "failed"


@pytest.mark.parametrize(
    ("start", "stops"),
    [("echo started >>", ["stale_log"]), ("cat started.log >>", []), ("cat started.log >", [])],
    ids=["no receipt", "one more receipt", "the log begun again"],
)
def test_an_earlier_servers_receipt_does_not_pass_for_the_candidates(gpu, start, stops):
    one_case(gpu)
    gpu.edit("swap.toml", '["cp", "started.log", "candidate.log"]', f'["sh", "-c", "{start} candidate.log"]')
    gpu.swap(earlier_log=gpu.candidate.log.read_bytes())
    assert gpu.stops == stops and len(gpu.candidate.probes) == (not stops)


def test_restore_finds_the_trace_of_a_killed_run(gpu):
    one_case(gpu)
    gpu.candidate.append(trace(1))
    gpu.appended = trace(2)
    assert gpu.swap(["Replied", "SIGKILL"])[0] == -signal.SIGKILL
    code, printed = markertrace("restore", "out")
    assert code == 0 and "forced at token 64" in printed
