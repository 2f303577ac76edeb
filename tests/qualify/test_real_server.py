"""The two faults that the gates were made for, on real vLLM."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import get_args

import httpx
import pytest

from markertrace.plans.qualification.settings import PreflightCheck
from tests.patches.trees import whole_copy
from tests.plans.rig import markertrace
from tests.promotion.rig import write_switch
from tests.qualify import tiny
from tests.qualify.rig import NO_THINKING, REVISION, SAYS_WHAT_SERVES, SMALL, Result, plan_like, run
from tests.releases.environments import site_packages

pytestmark = pytest.mark.server

TINY = {"answer_tokens = 512": "answer_tokens = 4", "headroom_tokens = 4096": "headroom_tokens = 5"}
ONE_THOUGHT = {"{ budget = 16,": "{ budget = 1,"}
ALL_BUT_REGRESSION = [name for name in get_args(PreflightCheck) if name != "regression"]
ONLY_REGRESSION = {"repeats = 10": f"repeats = 2\nskip = {json.dumps(ALL_BUT_REGRESSION)}"}


def traced(server, plan, folder, *flags):
    return run(plan, server.url, folder, "--logs", server.log, "--model", server.name, *flags)


@pytest.fixture(scope="class")
def server(tmp_path_factory):
    with tiny.server(tmp_path_factory.mktemp("stock"), env={"MARKERTRACE_DETAIL": "steps"}) as started:
        yield started


class TestStock:
    def test_the_missing_stop_token_fails_the_regression_alone_and_is_named(self, server, tmp_path):
        result = traced(server, plan_like("preflight", tmp_path, SMALL | TINY | ONE_THOUGHT | NO_THINKING), tmp_path)
        assert (result.code, result.failed) == (1, {"regression": {"ran_on"}}), result.printed
        assert "trace: missing_stop_token (10 times)" in result.printed
        assert f"Add {tiny.token_id(server.model, tiny.CALL)} to eos_token_id" in result.printed
        assert not any("Not every rank" in note for note in result.outcome["notes"])
        assert markertrace("bundle", "publish", result.folder, "--out", tmp_path / "public")[0] == 0
        assert markertrace("bundle", "replay", tmp_path / "public")[0] == 0

    def test_it_is_named_from_the_trace_alone_when_the_client_gets_http_500(self, server, tmp_path):
        """GPT-OSS's parser raises on the second turn. This model's does not, so a relay stands in for it."""

        class Relay(BaseHTTPRequestHandler):
            def relay(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                request = {"content": body, "headers": dict(self.headers), "timeout": 120, "trust_env": False}
                reply = httpx.request(self.command, server.url + self.path, **request)
                self.send_response(500 if body else reply.status_code)
                self.end_headers()
                self.wfile.write(b"unexpected token" if body else reply.content)

            do_GET = do_POST = relay

        with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay:
            threading.Thread(target=relay.serve_forever, daemon=True).start()
            plan = plan_like("preflight", tmp_path, TINY | NO_THINKING | ONLY_REGRESSION)
            result = run(plan, f"http://127.0.0.1:{relay.server_port}", tmp_path, "--logs", server.log)
            relay.shutdown()
        assert result.failed == {"regression": {"http_error"}}
        assert "trace: missing_stop_token (2 times)" in result.printed

    def test_a_reply_that_hides_the_second_turn_still_fails_on_the_trace(self, server, tmp_path):
        own = f'[checks.preflight.regression]\nname = "own"\nprompt = "{tiny.QUIET_RUN_ON}"\n'
        own += 'tool = { name = "list_files", arguments = { path = "/" } }\n'
        plan = plan_like(
            "preflight", tmp_path, TINY | NO_THINKING | ONLY_REGRESSION | {"tokens = 4\n": "tokens = 9\n"}, own
        )
        assert run(plan, server.url, tmp_path).code == 0
        assert traced(server, plan, tmp_path).failed == {"regression": {"missing_stop_token"}}

    @pytest.mark.parametrize("control", ["", "enable_thinking = false", "budget = 2"])
    def test_exhaustion_is_named_and_passes_with_thinking_off_or_a_budget(self, control, server, tmp_path):
        changes = TINY | {
            "temperature = 0": "temperature = 1\nseed = 1",
            'reasoning = "any"': control,
            "attempts = 3": 'attempts = 6\nskip = ["retrieval", "recall", "tool", "diff", "triage"]',
        }
        case = f'[[checks.quality.cases]]\nname = "hard"\nprompt = "{tiny.HARD_QUESTION}"\ncontains = "20"\n'
        result = traced(server, plan_like("quality", tmp_path, changes, case), tmp_path)
        if control:
            assert (result.code, result.checks["hard"]["passed"]) == (0, 6), result.printed
            return
        assert result.failed == {"hard": {"reasoning_exhausted"}} and result.checks["hard"]["intermittent"]
        for attempt in result.checks["hard"]["attempts"]:
            assert [finding["code"] for finding in attempt["findings"]] == ["reasoning_exhausted"] * bool(
                attempt["failure"]
            )

    def test_step_detail_makes_no_performance_claim(self, server, tmp_path):
        levels = {"requests = 10,": "requests = 1,", "40, concurrency = 8": "2, concurrency = 2, max_e2e_p95_s = 900"}
        result = traced(server, plan_like("capacity", tmp_path, SMALL | levels), tmp_path)
        assert [(check["passed"], check["figures"]) for check in result.checks.values()] == [(1, None), (2, None)]
        assert result.failed == {"concurrency-2": {"no_performance_claim"}}
        assert "no performance claim" in result.printed and "TTFT" not in result.printed


def test_after_eos_override_every_gate_passes_and_the_overlay_is_not_promoted(tmp_path):
    site = whole_copy(site_packages(sys.executable), tmp_path / "site")
    assert markertrace("patch", "apply", "eos-override", "--site-packages", site)[0] == 0
    with tiny.server(tmp_path, env={"PYTHONPATH": str(site)}, flags=["--revision", REVISION]) as server:
        plan = plan_like("qualify", tmp_path, SMALL | TINY | ONE_THOUGHT | NO_THINKING)
        result = traced(server, plan, tmp_path, *SAYS_WHAT_SERVES)
    assert (result.code, result.checks["regression"]["passed"]) == (0, 10), result.printed
    assert result.outcome["receipts"][0]["status"] == "reconciled" and result.checks["concurrency-8"]["figures"]
    switch = write_switch(tmp_path, server.url)
    code, printed = markertrace("promote", result.folder, "--switch", switch, "--confirm")
    assert code == 1 and "overlay: The candidate's files were patched in place" in printed
    assert printed.count("\n  ") == 1


@pytest.mark.slow
def test_a_rehearsal_waives_the_answers_and_is_not_promoted(scripted, tmp_path):
    result = Result(*markertrace("run", "qualify", "--rehearse", "--out", tmp_path / "out"), tmp_path / "out")
    assert (result.code, result.outcome["answer"]) == (0, "unknown"), result.printed
    assert result.outcome["qualification"]["status"] == "waived"
    code, printed = markertrace("promote", result.folder, "--switch", write_switch(tmp_path, scripted.url))
    assert code == 1 and "rehearsal: This is a rehearsal" in printed
