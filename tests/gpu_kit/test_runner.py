"""The kit's runner and judges, with parts that fail, hang or are interrupted."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpu_kit.parts import MACHINE, PARTS, Finished
from tests.gpu_kit.running import run_kit, statuses

JUDGES = {part.name: part.judge for part in PARTS}


@pytest.fixture
def run_with(kit, tmp_path):
    """Runs a copy of the kit whose table holds the made-up parts that are named."""

    def run(behaviours, *words, **environment):
        copy = shutil.copytree(kit, tmp_path / "kit")
        shutil.copy(Path(__file__).with_name("made_up_part.py"), copy)
        with (copy / "gpu_kit/parts.py").open("a") as table:
            print("MACHINE = Part('machine', 3, ('made_up_part', 'machine'))", file=table)
            print(f"PARTS = [Part(name, 2, ('made_up_part', name)) for name in {behaviours}]", file=table)
            print("PARTS += [Part('tool', 2, (), under=('no-such-tool',))]", file=table)
        return run_kit([sys.executable], copy, tmp_path, *words, **environment)

    return run


def test_the_limits_add_up_to_under_eight_minutes():
    assert sum(part.limit_s for part in (MACHINE, *PARTS)) <= 8 * 60 - 10


def test_a_failure_and_a_hang_stop_neither_later_parts_nor_the_archive(run_with):
    result, files = run_with(["fails", "hangs", "passes"])
    assert (result.returncode, json.loads(files["summary.json"])["status"]) == (1, "failed")
    assert list(statuses(files).values()) == ["passed", "failed", "timed_out", "passed", "skipped"]
    assert files["hangs.log"] == b"hangs on GPUs 0\n"


def test_parts_run_alone_in_the_tables_order_on_the_first_gpu(run_with):
    result, files = run_with(["first", "fails", "last"], "last", "first", CUDA_VISIBLE_DEVICES="3,1")
    assert (result.returncode, list(statuses(files))) == (0, ["machine", "first", "last"])
    assert "PASSED: 2 of the kit's 4 parts passed on a made-up GPU." in result.stdout
    assert files["last.log"] == b"last on GPUs 3\n"


def test_a_run_in_which_all_was_skipped_has_not_passed(run_with):
    result, files = run_with([], "tool")
    assert (result.returncode, json.loads(files["summary.json"])["status"]) == (2, "not_run")


@pytest.mark.parametrize(("signal", "exit_code"), [("SIGTERM", 130), ("SIGKILL", -9)])
def test_a_run_that_is_ended_leaves_what_it_had(run_with, tmp_path, signal, exit_code):
    result, files = run_with(["passes", signal], TMPDIR=str(tmp_path))
    assert (result.returncode, json.loads(files["summary.json"])["status"]) == (exit_code, "incomplete")
    assert (statuses(files)["passes"], statuses(files)[signal]) == ("passed", "not_run")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--output", "mine"], "never overwritten"),
        (["--output", "absent/receipts"], "Cannot write"),
        (["gate"], "there is no part 'gate'"),
        (["--time-factor", "nan"], "above 0"),
    ],
)
def test_bad_input_is_refused_before_any_work(kit, tmp_path, words, said):
    (tmp_path / "mine").write_text("mine")
    result = subprocess.run([sys.executable, kit / "run.py", *words], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, said in result.stderr, result.stdout) == (2, True, "")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def selftest(marker, sampling, failure):
    gates = {"marker": marker, "sampling": sampling}
    return {
        "devices": [
            {
                "gates": gates,
                "failure": failure,
                "summary": "gates",
                "launches": {"path": "plain", "reason": "a word differed"},
                "cupy": {"present": False},
            }
        ]
    }


@pytest.mark.parametrize(
    "finished",
    [
        Finished(0, "", selftest("passed", "passed", None)),
        Finished(1, "", selftest("passed", "failed", "it did not finish in 180 s")),
        Finished(1, "", selftest("failed", "not_run", "the stores are wrong")),
        Finished(2, "out of memory", {"devices": []}),
        Finished(-11, "", None),
    ],
)
def test_the_faulty_release_must_fail_for_its_own_fault(finished):
    assert JUDGES["faulty-release"](finished).status == "failed"


@pytest.mark.parametrize(
    ("exit_code", "log", "status"),
    [
        (0, "========= ERROR SUMMARY: 0 errors", "passed"),
        (1, "========= ERROR SUMMARY: 0 errors", "failed"),
        (1, "========= ERROR SUMMARY: 10 errors", "failed"),
        (0, "it never attached", "failed"),
        (1, "========= Error: Device not supported.", "skipped"),
    ],
)
def test_the_sanitizer_must_say_that_it_found_nothing(exit_code, log, status):
    assert JUDGES["sanitizer"](Finished(exit_code, log, selftest("passed", "waived", None))).status == status


def test_a_pass_says_what_it_did_not_settle():
    judgement = JUDGES["gates"](Finished(0, "", selftest("passed", "passed", None)))
    assert judgement.detail.endswith("plain launches, as a word differed; no CuPy witness")
