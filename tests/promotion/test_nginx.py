"""Promotion and rollback through a real nginx."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from markertrace.rehearsal.model import TURN_END
from tests.plans.rig import everything_in, markertrace
from tests.promotion.rig import KEY, RELOAD, TO_NEW, TO_OLD, fingerprint_at, nginx, write_switch
from tests.qualify import tiny
from tests.qualify.rig import NO_THINKING, REVISION, SAYS_WHAT_SERVES, SMALL, plan_like, run


def fails_tool_calls(path, body, said):
    said.status = 500 if "tools" in body else 200


def test_promote_then_roll_back_then_promote_again(site):
    site.switch()
    assert markertrace("rollback", "bundle")[0] == 1 and site.untouched
    code, printed = site.promote(switch=[TO_NEW, RELOAD, ["printenv", "MARKERTRACE_API_KEY"]])
    assert (code, site.serving) == (0, "new"), printed
    assert [check["name"] for check in site.records[-1]["checks"]] == ["readiness", "identity", "tool call"]
    assert "promoted already" in site.promote()[1]
    code, printed = markertrace("rollback", "bundle", "--json")
    assert (code, json.loads(printed)["state"], site.serving) == (0, "rolled_back", "old")
    assert "nothing to undo" in markertrace("rollback", "bundle")[1]
    assert (site.promote()[0], site.serving) == (0, "new")
    assert site.states == ["switching", "promoted", "rolled_back", "switching", "promoted"]
    assert KEY.encode() not in everything_in("bundle")
    assert markertrace("bundle", "publish", "bundle", "--out", "public")[0] == 0
    assert b"proxy_pass" not in everything_in("public")


@pytest.mark.parametrize("key", ["sk-abc12345", "hunter", "x7z", KEY])
def test_a_key_of_any_length_that_commands_print_is_not_sealed(key, site):
    show_key = ["printenv", "MARKERTRACE_API_KEY"]
    site.switch(
        switch=[TO_NEW, RELOAD, show_key],
        rollback=[TO_OLD, RELOAD, show_key],
        identity=["sh", "-c", "cat live.conf; printenv MARKERTRACE_API_KEY"],
    )
    for command in (["promote", "--confirm"], ["rollback"]):
        code, printed = markertrace(*command, "bundle", "--json")
        assert code == 0 and key not in printed, printed
        assert json.loads(printed)["commands"][-1]["command_output"] == "[api-key]"
    assert site.states == ["switching", "promoted", "rolled_back"]
    assert key.encode() not in everything_in("bundle")


@pytest.mark.parametrize("printed", ["sk-abc12345", "serve --api-key=sk-abc12345 --port 1"])
def test_a_rollback_from_a_shell_without_the_key_does_not_seal_it(printed, site, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "sk-abc12345")  # the server's own, beside the router's
    show_key = ["echo", printed]
    site.switch(rollback=[TO_OLD, RELOAD, show_key], identity=["sh", "-c", f"cat live.conf; echo {printed}"])
    assert markertrace("promote", "--confirm", "bundle")[0] == 0
    monkeypatch.delenv("VLLM_API_KEY")
    assert (markertrace("rollback", "bundle")[0], site.serving) == (0, "old")
    assert b"sk-abc12345" not in everything_in("bundle")


def test_a_key_that_occurs_in_the_revision_does_not_fail_a_promotion(site, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", REVISION)
    assert (site.promote()[0], site.serving, site.records[-1]["revision"]) == (0, "new", REVISION)
    assert (markertrace("rollback", "bundle")[0], site.serving) == (0, "old")


def test_the_gates_run_through_the_router_with_its_key(site, monkeypatch):
    plan = plan_like("preflight", site.folder, SMALL)
    result = run(plan, site.url, site.folder)
    assert result.code == 0 and KEY.encode() not in everything_in(result.folder)
    monkeypatch.setenv("MARKERTRACE_API_KEY", "wrong")
    assert run(plan, site.url, site.folder).outcome["stopped"][0]["code"] == "unauthorized"


def test_a_wrong_key_touches_nothing(site, monkeypatch):
    monkeypatch.setenv("MARKERTRACE_API_KEY", "wrong")
    code, printed = site.promote()
    assert code == 1 and "refused the API key" in printed and site.untouched


def test_a_wrong_key_does_not_bar_the_way_back(site, monkeypatch):
    site.promote()
    monkeypatch.setenv("MARKERTRACE_API_KEY", "wrong")
    code, printed = markertrace("rollback", "bundle")
    assert (code, site.serving) == (1, "old") and "ROLLBACK NOT VERIFIED" in printed
    monkeypatch.setenv("MARKERTRACE_API_KEY", KEY)
    assert markertrace("rollback", "bundle")[0] == 0


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"switch": [TO_NEW, RELOAD, ["false"], ["touch", "went on"]]}, "Switch command 3 of 4 failed"),
        ({"switch": [TO_NEW, RELOAD, ["sleep", "60"]], "command_s": 1}, "did not end in 1 s"),
        ({"switch": [TO_NEW]}, "the router still sends to the old server"),
        ({"switch": [["true"]]}, "The identity command does not print sha256:"),
        ({"switch": [["cp", "locked.conf", "live.conf"], RELOAD]}, "the router refused the API key"),
    ],
    ids=["halfway", "hang", "no reload", "no effect", "new server wants another key"],
)
def test_a_switch_that_goes_wrong_is_rolled_back(changes, cause, site):
    Path("locked.conf").write_text("return 401;")
    code, printed = site.promote(**changes)
    assert (code, site.serving, site.states) == (1, "old", ["switching", "rolled_back"]), printed
    assert cause in printed and not Path("went on").exists()


@pytest.mark.parametrize("check", ["readiness", "identity", "tool call"])
def test_a_candidate_that_fails_through_the_router_is_rolled_back(check, site):
    if check == "readiness":
        site.new.__exit__()
    elif check == "identity":
        site.new.model = "another"
    else:
        site.new.fault = fails_tool_calls
    code, printed = site.promote()
    assert (code, site.serving, site.states[-1]) == (1, "old", "rolled_back")
    assert f"Failed through the router: {check}." in printed


def test_a_rollback_that_fails_says_so_and_can_be_repeated(site):
    site.new.fault = fails_tool_calls
    code, printed = site.promote(rollback=[["false"], RELOAD])
    assert (code, site.serving, site.states[-1]) == (1, "new", "rollback_failed")
    assert "markertrace rollback bundle" in printed and "left half done" in site.promote()[1]
    assert (markertrace("rollback", "bundle")[0], site.serving) == (0, "old")


def test_a_rollback_that_the_router_did_not_follow_is_not_called_done(site):
    site.promote(rollback=[TO_OLD])
    code, printed = markertrace("rollback", "bundle")
    assert (code, site.serving) == (1, "new") and "still sends to the candidate" in printed


def test_an_identity_command_that_cannot_fail_is_refused(site):
    site.old.fingerprint = "new"  # a patched image has the version and the flags of its base
    code, printed = site.promote(switch=["true"], identity=["cat", "new.conf"])
    assert code == 1 and "prints the candidate before the switch" in printed and site.untouched


def test_a_fallback_model_behind_the_router_is_rolled_back(site):
    site.new.fault = lambda path, body, said: vars(said).update(model="fallback")
    code, printed = site.promote()
    assert (code, site.serving) == (1, "old") and "was answered by fallback" in printed


@pytest.mark.parametrize(("old", "reload", "state"), [("new", [], "rollback_failed"), ("old", [RELOAD], "rolled_back")])
def test_after_a_failed_rollback_command_only_the_replies_are_believed(old, reload, state, site):
    site.old.fingerprint = old
    assert site.promote(rollback=[TO_OLD, ["false"], *reload])[0] == 0
    code, printed = markertrace("rollback", "bundle")
    assert ("rests on the identity command alone" in printed) == (old == "new")
    assert (code, site.states[-1]) == (int(state == "rollback_failed"), state)


def test_an_earlier_promotion_is_not_rolled_back_over_a_later_one(site):
    site.promote()
    later = f"proxy_pass {site.new.url}; # sha256:{'d' * 64} 7654abc"
    Path("live.conf").write_text(later)
    code, printed = markertrace("rollback", "bundle")
    assert (code, Path("live.conf").read_text()) == (1, later) and "later promotion first" in printed


def test_the_old_servers_own_fault_does_not_fail_the_rollback(site):
    site.old.fault = fails_tool_calls
    assert site.promote()[0] == 0
    code, printed = markertrace("rollback", "bundle")
    assert code == 0 and "tool call after the rollback: waived" in printed


def test_a_damaged_bundle_does_not_bar_the_way_back(site):
    site.promote()
    Path("bundle/notes.txt").write_text("left here by someone")
    code, printed = markertrace("rollback", "bundle")
    assert (code, site.serving) == (0, "old") and "could not be recorded" in printed


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_halfway(number, site):
    site.switch(switch=[TO_NEW, RELOAD, ["touch", "halfway"], ["sleep", "1"]])
    command = [sys.executable, "-m", "markertrace", "promote", "bundle", "--confirm"]
    with subprocess.Popen(command) as process:
        while not Path("halfway").exists():
            assert process.poll() is None
            time.sleep(0.02)
        assert "Another promotion" in markertrace("rollback", "bundle")[1]
        process.send_signal(number)
    if number == signal.SIGKILL:
        assert site.states == ["switching"] and markertrace("rollback", "bundle")[0] == 0
    assert (site.serving, site.states) == ("old", ["switching", "rolled_back"])


@pytest.mark.slow
@pytest.mark.server
def test_between_two_real_servers(tmp_path, monkeypatch):
    """The new checkpoint's EOS list has the call token, and the old one's lacks it."""
    old, new = (
        tiny.server(tmp_path / "old", traced=False),
        tiny.server(tmp_path / "new", flags=["--revision", REVISION]),
    )
    stops = [tiny.token_id(new.model, token) for token in (TURN_END, tiny.CALL)]
    (new.model / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    allowance = {"answer_tokens = 512": "answer_tokens = 8", "headroom_tokens = 4096": "headroom_tokens = 16"}
    monkeypatch.setenv("MARKERTRACE_API_KEY", KEY)
    with old, new, nginx(tmp_path, old.url, new.url) as url:
        plan = plan_like("qualify", tmp_path, SMALL | NO_THINKING | allowance)
        bundle = run(plan, new.url, tmp_path, "--logs", new.log, *SAYS_WHAT_SERVES).folder
        switch = write_switch(tmp_path, url, vouch_no_overlay=None, switch=[TO_NEW, RELOAD, ["false"]], ready_s=30)
        assert markertrace("promote", bundle, "--switch", switch, "--confirm")[0] == 1
        assert fingerprint_at(url) == fingerprint_at(old.url) != fingerprint_at(new.url)
        write_switch(tmp_path, url, vouch_no_overlay=None, ready_s=30)
        code, printed = markertrace("promote", bundle, "--switch", switch, "--confirm")
        assert (code, fingerprint_at(url)) == (0, fingerprint_at(new.url)), printed
        code, printed = markertrace("rollback", bundle, "--switch", switch)
        assert (code, fingerprint_at(url)) == (0, fingerprint_at(old.url)), printed
        assert "ran_on" in printed
