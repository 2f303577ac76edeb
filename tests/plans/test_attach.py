import json
import sys

import pytest

from markertrace.format import records
from tests.plans.rig import everything_in, markertrace, run_readme_commands
from tests.plans.standin import demo_exchange, demo_startup

DIGEST = "sha256:" + "ab" * 32
KEY = "correct-horse-battery"


def verdicts(rig):
    return [
        [close["verdict"] for entry in each["judged"] for close in entry["closes"]] for each in rig.outcome["requests"]
    ]


def test_the_second_case_follows_a_sampled_right_answer(rig):
    assert rig.attach()[0] == 0
    assert verdicts(rig) == [["sampled"], ["forced"]]
    assert rig.outcome["answer"] == "1 forced, 1 sampled"
    assert (rig.check("tp"), rig.check("idle"), rig.check("model"), rig.check("image")) == (
        *["passed"] * 2,
        *["unverified"] * 2,
    )
    assert "no-promotion" in rig.outcome["labels"]
    assert list(run_readme_commands(rig.out)) == [(0, 0)]


def test_the_servers_own_records_are_neither_kept_nor_counted_as_damage(rig):
    line = records.lines("0123abcd.0.aaaaaa", 0, "output", "someone-else", 1, 0, b"{}", records.SERVER_PREFIX)[0]
    rig.candidate.append(line)
    assert rig.attach()[0] == 0
    kept = everything_in(rig.out)
    assert b"someone-else" not in kept and b"damaged lines" not in kept


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [("budget = 40", "budget = 26", "closed by the budget"), ('"ABCDEFGH"', '"ABC"', "wrong answer")],
)
def test_the_second_case_is_held_back(rig, old, new, why):
    rig.edit("plan.toml", old, new)
    assert rig.attach()[0] == 0
    assert len(rig.candidate.probes) == 1 and why in rig.outcome["skipped"][0]["why"]


def test_a_reply_without_a_trace_is_unknown_and_buys_no_second_case(rig):
    rig.edit("plan.toml", "trace_s = 10", "trace_s = 0.2")
    rig.candidate.behave = lambda handler, body: handler.reply(demo_exchange(40, "chatcmpl-1")[0])
    assert rig.attach()[0] == 1
    assert len(rig.candidate.probes) == 1 and rig.outcome["answer"] == "unknown"
    assert list(run_readme_commands(rig.out)) == [(1, 1)]
    assert markertrace("bundle", "replay", "out")[0] == 0


def test_a_close_of_the_wrong_kind_fails_a_case_that_expects_one(rig):
    rig.edit("plan.toml", 'answer = "ABCDEFGH"', 'expect = "forced"')
    assert rig.attach()[0] == 1 and rig.check("case first") == "failed"


@pytest.mark.parametrize(
    ("old", "new", "check"),
    [
        ('"any"', '"cuda"', "selftest"),
        ("tp = 2", "tp = 4", "tp"),
        ("tp = 2", "dcp = 1", "dcp"),
        ("tp = 2", "drafts = 0", "drafts"),
        ("tp = 2", f'image = "sha256:{"cd" * 32}"', "image"),
        ("tp = 2", 'patches = ["eos-override"]', "patch eos-override"),
    ],
)
def test_a_candidate_that_is_not_the_plans_gets_no_request(rig, old, new, check):
    rig.edit("plan.toml", old, new)
    assert rig.attach("--image-command", f"echo {DIGEST}")[0] == 1
    assert rig.check(check) == "failed" and not rig.candidate.probes


def test_another_model_revision_gets_no_request(rig):
    rig.edit("plan.toml", "tp = 2", 'revision = "bb"')
    lines = map(records.parse, demo_startup().splitlines())
    rig.candidate.log.write_bytes(
        b"".join(r._replace(body=r.body.replace(b'"revision":null', b'"revision":"aa"')).line() for r in lines)
    )
    assert rig.attach()[0] == 1
    assert rig.check("revision") == "failed" and not rig.candidate.probes


@pytest.mark.parametrize(("setting", "value", "check"), [("running", 3, "idle"), ("models", ["a", "b"], "model")])
def test_a_busy_or_ambiguous_server_gets_no_request(rig, setting, value, check):
    setattr(rig.candidate, setting, value)
    assert rig.attach()[0] == 1
    assert rig.check(check) == "failed" and not rig.candidate.probes


def test_a_server_without_a_receipt_gets_no_request(rig):
    rig.candidate.log.write_text("INFO started\n")
    code, printed = rig.attach()
    assert code == 1 and "no selftest receipt" in printed and not rig.candidate.probes


def attest(rig, digest, status="passed"):
    image = {"name": "vllm", "digest": digest}
    attestation = {"schema": "markertrace-attestation/1", "status": status, "image": image, "base": image}
    attestation |= {"patches": [], "platforms": [], "build_receipt_sha256": None, "reasons": []}
    (rig.folder / "attested.json").write_text(json.dumps(attestation))
    return attestation


@pytest.mark.parametrize(("digest", "status"), [(DIGEST, "passed"), ("sha256:" + "ef" * 32, "failed")])
def test_an_attestation_must_be_for_the_image_that_serves(rig, digest, status):
    attestation = attest(rig, digest)
    rig.attach("--image-command", f"echo {DIGEST}", "--attestation", "attested.json")
    assert rig.check("attestation") == status
    assert json.loads((rig.out / "attestation.json").read_bytes()) == attestation


@pytest.mark.parametrize(
    ("status", "fixed", "words"),
    [
        ("failed", "", "did not pass"),
        ("passed", f'image = "sha256:{"cd" * 32}"', "another image"),
        ("passed", 'patches = ["eos-override"]', "eos-override"),
    ],
)
def test_an_attestation_that_cannot_fit_is_refused_with_nothing_touched(rig, status, fixed, words):
    attest(rig, DIGEST, status)
    rig.edit("plan.toml", "tp = 2", fixed)
    code, printed = markertrace(
        "run", "plan.toml", "--swap", "swap.toml", "--attestation", "attested.json", "--out", "out"
    )
    assert code == 1 and words in printed and not rig.out.exists() and not rig.incumbent.keys


def test_a_restart_during_the_run_fails_it(rig):
    def restart(handler, body):
        rig.candidate.replay(handler, body)
        lines = map(records.parse, demo_startup().splitlines())
        rig.candidate.append(b"".join(each._replace(process=f"f{each.process[1:]}").line() for each in lines))

    rig.candidate.behave = restart
    assert rig.attach()[0] == 1 and rig.check("same afterwards") == "failed"


def test_a_bystanders_request_is_absent(rig):
    def crowded(handler, body):
        trace = demo_exchange(26, "chatcmpl-stranger")[1]
        rig.candidate.append(b"INFO prompt: my diary\n" + trace + trace[:150] + b"\n")
        rig.candidate.replay(handler, body)

    rig.candidate.behave = crowded
    assert rig.attach()[0] == 0
    assert b"stranger" not in everything_in(rig.out) and b"diary" not in everything_in(rig.out)


def test_a_log_that_rotates_during_the_run_loses_nothing(rig):
    def rotate(handler, body):
        rig.candidate.log.write_bytes(b"")
        rig.candidate.replay(handler, body)

    rig.candidate.behave = rotate
    assert rig.attach()[0] == 0 and verdicts(rig) == [["sampled"], ["forced"]]


def test_a_logs_command_stands_for_the_file(rig):
    to_stderr = f"{sys.executable} -c 'import sys; sys.stderr.write(open(\"candidate.log\").read())'"
    assert (
        markertrace("run", "plan.toml", "--endpoint", rig.candidate.url, "--logs-command", to_stderr, "--out", "out")[0]
        == 0
    )


def test_a_logs_command_that_is_slower_than_the_wait_loses_nothing(rig):
    """Its first read after the request is taken before the trace is there, and outlasts trace_s."""
    rig.edit("plan.toml", "trace_s = 10", "trace_s = 0.1")
    rig.edit("plan.toml", "budget = 40", "budget = 26")
    rig.candidate.log, rig.candidate.behave = rig.folder / "held.log", rig.candidate.replay
    slow = "sh -c 'cat candidate.log; sleep 0.3; cat held.log >> candidate.log; : > held.log'"
    code, _ = markertrace("run", "plan.toml", "--endpoint", rig.candidate.url, "--logs-command", slow, "--out", "out")
    assert code == 0 and verdicts(rig) == [["forced"]] and "reconciled" not in rig.outcome["skipped"][0]["why"]


def test_the_key_is_sent_and_never_stored(rig, monkeypatch):
    monkeypatch.setenv("MARKERTRACE_API_KEY", KEY)
    rig.candidate.key, rig.candidate.behave = KEY, rig.candidate.fail
    _, printed = rig.attach()
    assert rig.candidate.keys == {f"Bearer {KEY}"} and rig.stops == ["request_failed"]
    assert KEY.encode() not in everything_in(rig.out) and KEY not in printed


def test_a_wrong_key_is_named(rig):
    rig.candidate.key = KEY
    assert "MARKERTRACE_API_KEY" in rig.attach()[1] and rig.stops == ["unauthorized"]


def test_the_window_closes_on_a_later_case(rig):
    rig.edit("plan.toml", "trace_s = 10", "trace_s = 2.5\nwindow_s = 1")

    def never_ends(handler, body):
        response, trace = demo_exchange(40, f"chatcmpl-{handler.headers['X-Request-Id']}")
        rig.candidate.append(b"".join(line for line in trace.splitlines(True) if b" end " not in line))
        handler.reply(response)

    rig.candidate.behave = never_ends
    assert rig.attach()[0] == 1
    assert rig.stops == ["window_closed"] and len(rig.candidate.probes) == 1


def test_a_request_is_on_disk_before_the_server_has_it(rig):
    def look(handler, body):
        journals.append((rig.out / "journal.jsonl").read_text().count('"event":"sending"'))
        rig.candidate.replay(handler, body)

    journals, rig.candidate.behave = [], look
    rig.attach()
    assert journals == [1, 2]


def test_a_bundle_is_never_reused(rig):
    rig.attach()
    code, printed = rig.attach()
    assert code == 2 and "already exists" in printed and len(rig.candidate.probes) == 2


def test_what_a_server_says_stays_text(rig):
    rig.candidate.behave = lambda handler, body: handler.reply(b"\x1b]0;title\x07\n# <script>", 500)
    _, printed = rig.attach()
    readme = (rig.out / "README.md").read_text()
    assert "\x1b" not in printed + readme
    assert {line[:4] for line in readme.splitlines() if "<script>" in line} == {"    "}


def test_a_repeated_header_that_breaks_elsewhere_is_the_same_header(rig):
    pieces = [each for each in map(records.parse, demo_startup().splitlines()) if each.kind.startswith("header")]
    pieces = [each for each in pieces if each.rank == 0]
    body = b"".join(each.body for each in pieces)
    rig.candidate.append(b"".join(records.lines(pieces[0].process, 123456, "header", "-", 0, 0, body)))
    assert rig.attach()[0] == 0
