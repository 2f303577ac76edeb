"""Site commands that lie or fail, and what must be known before the incumbent is stopped."""

import json
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from markertrace.plans.recording.commands import start_ticks
from tests.plans.rig import everything_in, markertrace, restoration
from tests.plans.standin import ROOT, demo_exchange

STOP = '["rm", "-f", "candidate.up"]'


def failed_checks(rig):
    return [each["name"] for each in rig.outcome["restoration"]["checks"] if each["status"] == "failed"]


def share_an_address(rig):
    """One stand-in plays both servers, so nothing in its replies tells them apart."""
    rig.edit("swap.toml", rig.incumbent.url, rig.candidate.url)
    rig.edit("swap.toml", "incumbent.up", "candidate.up")
    rig.candidate.log.rename("started.log")


def run_swap():
    return markertrace("run", "plan.toml", "--swap", "swap.toml", "--out", "out")


@pytest.mark.parametrize("stop", ['["true"]', f'{STOP}\nalive = ["true"]'], ids=["answers", "alive"])
def test_a_candidate_that_outlives_its_stop_command_is_no_restoration(rig, stop):
    rig.edit("swap.toml", STOP, stop)
    assert rig.swap()[0] == 1 and rig.incumbent.switch.exists()
    assert restoration(rig) == ("failed", "passed") and failed_checks(rig) == ["candidate stopped"]


def test_a_candidate_at_the_incumbents_address_is_not_taken_for_it(rig):
    rig.edit("swap.toml", STOP, '["true"]')
    share_an_address(rig)
    assert run_swap()[0] == 1 and restoration(rig) == ("failed", "not_run") and len(rig.candidate.smokes) == 1
    rig.edit("swap.toml", '["true"]', STOP)
    assert markertrace("restore", "out")[0] == 0 and restoration(rig, "restoration.2.json") == ("restored", "passed")


def test_on_a_later_try_the_incumbent_is_not_taken_for_the_candidate(rig):
    rig.edit("swap.toml", STOP, '["mv", "-n", "candidate.up", "stopped"]')  # only the first time
    rig.edit("swap.toml", '["touch", "candidate.up"]', '["touch", "candidate.up"], ["cp", "plan.toml", "router.conf"]')
    share_an_address(rig)
    assert run_swap()[0] == 1 and failed_checks(rig) == ["configuration"]
    (rig.folder / "router.conf").write_text("one")
    assert markertrace("restore", "out")[0] == 0


def test_restore_needs_no_file_or_program_that_has_gone_since(rig):
    rig.edit("swap.toml", '["touch", "incumbent.up"]', '[["mv", "aside", "router.conf"], ["touch", "incumbent.up"]]')
    assert rig.swap(["inspect", "SIGKILL"])[0] == -signal.SIGKILL
    (rig.folder / "router.conf").rename("aside")
    rig.edit("swap.toml", '"echo"', '"./uninstalled"')
    assert markertrace("restore", "out")[0] == 0 and rig.as_before


def test_a_failed_start_is_shown_at_once_and_not_waited_out(rig, monkeypatch, capfd):
    # restore_s stays at 20 minutes.
    monkeypatch.setattr("markertrace.plans.servers.swapping.AFTER_FAILED_START_S", 0.1)
    rig.edit("swap.toml", '["touch", "incumbent.up"]', '["sh", "-c", "echo no such unit; exit 2"]')
    code, printed = rig.swap()
    assert code == 1 and "incumbent.start exited with 2" in printed and "no such unit" in capfd.readouterr().err
    assert rig.outcome["restoration"]["failed_commands"][0]["command_output"] == "no such unit"


def test_a_start_that_fails_once_is_tried_again(rig, monkeypatch):
    monkeypatch.setattr("markertrace.plans.servers.swapping.AFTER_FAILED_START_S", 0.1)
    rig.edit("swap.toml", '["touch", "incumbent.up"]', '["sh", "-c", "mv once incumbent.up || ! touch once"]')
    assert rig.swap()[0] == 0 and rig.as_before


def test_a_forgotten_key_stops_nothing(rig):
    rig.incumbent.key = "correct-horse-battery"
    assert rig.swap()[0] == 1 and rig.stops == ["unauthorized"] and restoration(rig)[0] == "not_needed"


def test_why_the_candidate_failed_is_kept_and_not_published(rig):
    start = '["sh", "-c", "(cat started.log; echo CUDA out of memory) >> candidate.log"]\nalive = ["false"]'
    rig.edit("swap.toml", '[["cp", "started.log", "candidate.log"], ["touch", "candidate.up"]]', start)
    rig.edit("swap.toml", STOP, '["rm", "-f", "candidate.log"]')
    assert "logs/server.log" in rig.swap(earlier_log=b"an earlier server's prompt\n")[1]
    assert (rig.out / "logs/server.log").read_bytes() == b"INFO an ordinary line\nCUDA out of memory\n"
    assert markertrace("bundle", "publish", "out")[0] == 0 and b"out of memory" not in everything_in("out-public")


def test_a_short_key_is_kept_out_of_commands_and_their_output(rig, monkeypatch):
    monkeypatch.setenv("MARKERTRACE_API_KEY", "supersecret")
    rig.edit("swap.toml", "gpu-box-17 has 3 MiB free", "--api-key supersecret")
    command = json.dumps(["sh", "-c", "test $0 = $MARKERTRACE_API_KEY && cat candidate.log", "supersecret"])
    rig.edit("swap.toml", 'logs = "candidate.log"', f"logs_command = {command}")
    rig.swap(["Replied", "SIGKILL"])
    assert "sampled" in markertrace("restore", "out")[1] and rig.outcome["requests"][0]["judged"][0]["closes"]
    assert b"supersecret" not in everything_in(rig.out) and not (rig.out / "swaps").exists()


@pytest.mark.parametrize("sabotage", [None, ["Replied", "SIGTERM"]], ids=["a short trace_s", "a signal"])
def test_the_server_is_not_stopped_before_its_workers_have_flushed(rig, monkeypatch, sabotage):
    def flush_late(handler, body):
        response, trace = demo_exchange(40, f"chatcmpl-{handler.headers['X-Request-Id']}")
        threading.Timer(1, lambda: rig.candidate.switch.exists() and rig.candidate.append(trace)).start()
        handler.reply(response)

    monkeypatch.setattr("markertrace.plans.capture.follower.AFTER_FAILURE_S", 20)
    rig.edit("plan.toml", "trace_s = 10", "trace_s = 0.01")
    rig.candidate.behave = flush_late
    rig.swap(sabotage)
    assert rig.outcome["requests"][0]["judged"][0]["status"] == "reconciled" and rig.as_before


def test_the_example_ends_the_workers_of_a_server_that_died(tmp_path):
    def background(*arguments):
        return subprocess.run([sys.executable, ROOT / "examples/swap/background.py", *arguments], cwd=tmp_path)

    background("start", "server", "sh", "-c", "sleep 60 & echo $! > worker")
    while background("show", "server").returncode == 0:
        time.sleep(0.05)
    worker = int((tmp_path / "worker").read_text())
    assert start_ticks(worker)
    assert background("stop", "server").returncode == 0 and not start_ticks(worker)


@pytest.mark.parametrize("mended", [False, True])
def test_a_restoration_from_a_shell_without_the_key_does_not_seal_it(rig, monkeypatch, mended):
    monkeypatch.setenv("MARKERTRACE_API_KEY", "sk-abc12345")
    monkeypatch.setattr("markertrace.plans.servers.swapping.AFTER_FAILED_START_S", 0.1)
    start = '["sh", "-c", "test -e ok && touch incumbent.up", "serve", "--api-key", "sk-abc12345"]'
    rig.edit("swap.toml", '["touch", "incumbent.up"]', start)
    assert rig.swap()[0] == 1
    monkeypatch.delenv("MARKERTRACE_API_KEY")
    if mended:
        rig.edit("swap.toml", "test -e ok && ", "")
    else:
        Path("ok").touch()
    assert markertrace("restore", rig.out)[0] == 0
    assert (rig.out / "swap.2.toml").exists() == mended
    assert b"sk-abc12345" not in everything_in(rig.out)
