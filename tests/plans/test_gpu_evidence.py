"""A local server answers with the real GPU run's response, and appends that run's trace to its log."""

import pytest

from tests.plans.rig import markertrace, run_readme_commands
from tests.plans.standin import EVIDENCE, needs_evidence

pytestmark = needs_evidence


def trace(number=1, prompt_length=48):
    text = (EVIDENCE / "serving-worker-traces.log").read_bytes()
    return text.replace(b'"request":1,', b'"request":%d,' % number).replace(
        b'"prompt_length":48', b'"prompt_length":%d' % prompt_length
    )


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
    assert code == 0 and "index 64 forced" in printed and "Answer:   not exercised" in printed
    (probe,) = gpu.candidate.probes
    constants = {"thinking_token_budget": 64, "max_tokens": 512, "reasoning_effort": "max", "temperature": 0.6}
    assert probe.items() >= (constants | {"top_p": 0.95, "return_token_ids": True}).items()
    assert "Beside it: unknown under exact/1" in printed
    assert gpu.outcome["requests"][0]["right_answer"] and gpu.check("idle") == gpu.check("tp") == "unverified"
    assert markertrace("bundle", "publish", "out")[0] == 0
    assert list(run_readme_commands("out-public")) == [(0, 0), (1, 1)]


def test_bystanders_before_and_during_are_left_out(gpu):
    gpu.candidate.append(trace(1))
    gpu.appended = trace(2, prompt_length=4711) + trace(3)
    code, printed = gpu.attach(plan="marker-probe")
    assert code == 0 and "index 64 forced" in printed
    assert (gpu.out / "logs/trace.log").read_bytes().split() == trace(1).split()


@pytest.mark.parametrize("during", [(), (2, 3)], ids=["only an earlier twin", "two that fit"])
def test_a_trace_that_may_be_someone_elses_is_not_used(gpu, during):
    gpu.edit("plan.toml", "trace_s = 10", "trace_s = 0.2")
    gpu.edit("plan.toml", "budget = 40", "budget = 64")
    gpu.candidate.append(trace(1))
    gpu.appended = b"".join(map(trace, during))
    assert gpu.attach()[0] == 1
    assert gpu.outcome["answer"] == "unknown" and not (gpu.out / "logs/trace.log").read_bytes()
