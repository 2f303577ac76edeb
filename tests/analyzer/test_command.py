import json
import os
import pty
import re
import subprocess
import sys

import duckdb
import pytest

from markertrace import strict_json
from markertrace.analyzers import analysis, loading
from markertrace.analyzers.analyze import main
from markertrace.analyzers.receipts import receipt
from markertrace.analyzers.traces import index
from tests.conftest import ROOT
from tests.traces import Evidence, traced

MIXED = traced("r r X! a $") + traced("r X a $", id="b", serial=2) + traced("r r X! r X a $", id="c", serial=3)


def flags(evidence, folder):
    log, responses = evidence.write(folder)
    return ["--logs", str(log), "--response", str(responses)]


def test_an_output_is_never_overwritten(tmp_path, capsys):
    (tmp_path / "receipt.json").write_text("mine")
    assert main([*flags(MIXED, tmp_path), "--output", str(tmp_path / "receipt.json")]) == 2
    assert "already exists" in capsys.readouterr().err
    assert (tmp_path / "receipt.json").read_text() == "mine"


@pytest.mark.parametrize(
    ("extra", "said"),
    [
        (["--logs", "nowhere.log"], "Cannot read nowhere.log"),
        (["--rules", "exact/9"], "stop-aware/1"),
        (["--ranks", "two"], "0,1"),
        (["--fail-on", "lost"], "force_lost"),
        (["--fail-on", "budget_not_received"], "--request"),
        (["--tokenizer", "./nowhere"], "tokenizer.json"),
        (["--output", "nowhere/receipt.json"], "no folder"),
    ],
)
def test_a_call_that_cannot_run_exits_2_with_the_fix(tmp_path, capsys, extra, said):
    assert main([*flags(MIXED, tmp_path), *extra]) == 2
    assert said in capsys.readouterr().err


def test_malformed_evidence_exits_1_and_still_gets_a_receipt(tmp_path):
    assert main([*flags(Evidence([b"\x00"], [[]]), tmp_path), "--output", str(tmp_path / "out")]) == 1
    assert json.loads((tmp_path / "out").read_text())["status"] == "unknown"


def test_fail_on_fails_for_that_finding_only(tmp_path):
    assert main([*flags(MIXED, tmp_path), "--fail-on", "force_lost"]) == 0
    assert main([*flags(MIXED, tmp_path), "--fail-on", "force_lost,repeated_close"]) == 1


def test_the_table_draws_a_faulty_output_and_keeps_escapes_as_text(tmp_path, capsys):
    assert main(flags(traced("r r X! a X $ r", id="\x1b]0;title\x07é"), tmp_path)) == 0
    shown = capsys.readouterr().out
    assert "r*2 | X! a X $ (a)" in shown
    assert "\\x1b]0;title\\x07é" in shown


def test_the_installed_command_and_the_bare_script_give_the_same_bytes(tmp_path):
    arguments = ["--logs", "-", *flags(MIXED, tmp_path)[2:], "--json"]
    commands = [sys.executable, "-m", "markertrace", "analyze"], [sys.executable, "-S", "analyzers/analyze.py"]
    with_orjson, without = (
        subprocess.run([*c, *arguments], input=MIXED.log, capture_output=True, cwd=ROOT) for c in commands
    )
    assert json.loads(without.stdout)["status"] == "reconciled"
    assert with_orjson.stdout == without.stdout


@pytest.mark.parametrize(
    "text", [b'{"a":1,"a":2}', b'{"a":{"b":1,"b":1}}', b'{"a":1,"\\u0061":"\\u003a"}', b"[NaN]", b"1 2"]
)
@pytest.mark.parametrize("quick", [False, True])
def test_orjson_refuses_what_the_standard_library_does(monkeypatch, text, quick):
    monkeypatch.setattr(strict_json, "orjson", __import__("orjson") if quick else None)
    with pytest.raises(strict_json.Malformed):
        strict_json.loads(text)


def test_the_path_for_large_inputs_gives_the_same_receipt(tmp_path, monkeypatch):
    many = sum((traced("r r X! a $", id=f"id-{n}", serial=n) for n in range(300)), Evidence([], []))
    many = many.without(serial=250, kind="stores", rank=1)
    _, responses = many.write(tmp_path)
    for rank in (0, 1):
        (tmp_path / f"rank-{rank}").write_bytes(many.without(rank=1 - rank).log)
    inputs = {"logs": [tmp_path / "rank-0", tmp_path / "rank-1"], "responses": [responses]}
    small = b"".join(analysis.analyze(**inputs).chunks())
    for module, name in ((loading, "LARGE_BYTES"), (index, "MAX_HELD_LINES"), (receipt, "MAX_HELD_BYTES")):
        monkeypatch.setattr(module, name, 10)
    monkeypatch.setattr("markertrace.analyzers.parallel.BATCH_BYTES", 2000)
    monkeypatch.setattr("markertrace.analyzers.parallel._workers", lambda: 2)
    assert b"".join(analysis.analyze(**inputs).chunks()) == small
    assert json.loads(small)["summary"]["requests"] == {"reconciled": 299, "unknown": 1}


def test_traces_alone_are_summarised_as_not_reconciled(tmp_path, capsys):
    evidence = MIXED + traced("r X a $ O r r X!", id="d", serial=4)
    assert main([*flags(evidence, tmp_path)[:2], "--output", str(tmp_path / "out")]) == 0
    summary = json.loads((tmp_path / "out").read_text())
    assert "not checked against a response" in capsys.readouterr().out
    assert {summary["status"], *(entry["status"] for entry in summary["requests"])} == {"not_reconciled"}
    assert summary["summary"]["closes"] == {"forced": 2, "sampled": 3, "unknown": 0}
    assert summary["summary"]["findings"] == {"post_stop_tail": 1, "repeated_close": 1}


def test_a_terminal_is_shown_progress(tmp_path):
    terminal, its_end = pty.openpty()
    command = [sys.executable, "-u", "analyzers/analyze.py", "--logs", "-", *flags(MIXED, tmp_path)[2:]]
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=its_end
    ) as process:
        os.set_blocking(terminal, False)
        shown = b""
        for _ in range(20_000):  # the line appears once the work has gone on for a moment
            process.stdin.write(b"other output\n" * 80_000)
            try:
                shown = os.read(terminal, 100)
                break
            except BlockingIOError:
                continue
    os.close(terminal), os.close(its_end)
    assert re.match(rb"\rRead \d+ of \d+ MiB", shown)


def test_the_documented_query_runs_on_the_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    evidence = MIXED + traced("r r X! a $", id="d", serial=4).without(kind="stores")
    assert main([*flags(evidence, tmp_path), "--format", "jsonl", "--output", "rows.jsonl"]) == 1
    query = re.search(r"```sql\n(.*?)```", (ROOT / "docs/reference" / "analyze.md").read_text(), re.DOTALL)[1]
    assert duckdb.sql(query).fetchall() == [(2, 3, 2)]
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert [row["forced_indices"] for row in rows] == [[2], [], [2], None]


def test_a_summary_fails_only_when_nothing_can_be_judged(tmp_path):
    assert main(flags(MIXED.without(serial=1, kind="request"), tmp_path)[:2]) == 0
    assert main(flags(MIXED.without(rank=1), tmp_path)[:2]) == 1


def test_a_file_that_a_live_cap_removes_is_no_error(tmp_path):
    _, responses = MIXED.write(tmp_path)
    (tmp_path / "trace").mkdir()
    for name in ("1", "2"):
        (tmp_path / "trace" / name).write_bytes(MIXED.log)

    def remove_the_next(*progress):
        (tmp_path / "trace" / "2").unlink(missing_ok=True)

    assert (
        analysis.analyze(logs=[tmp_path / "trace"], responses=[responses], progress=remove_the_next).status
        == "reconciled"
    )


def test_one_id_on_many_requests_is_told_apart_by_prompt():
    each = [traced("r X a $", prompt="a " * min(n, 38) + "O", serial=n + 1) for n in range(40)]
    entries = sum(each, Evidence([], [])).receipt()["requests"]
    assert [entry["status"] for entry in entries] == ["reconciled"] * 38 + ["unknown"] * 2
