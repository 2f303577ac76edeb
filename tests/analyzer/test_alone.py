"""Logs without responses or the server's records: the workers' word, which is never a mask."""

from dataclasses import replace

import pytest

from markertrace.analyzers.analyze import main
from tests.traces import reasons, traced

RUNNING = traced("r r X! a a", max_tokens=99).without(kind="end")


def alone(evidence):
    return evidence.entry(responses=None)


def test_a_finished_request_has_verdicts_and_no_mask():
    entry = alone(traced("r r X! a $"))
    assert (entry["status"], entry["forced_indices"]) == ("not_reconciled", None)
    assert [reason["code"] for reason in entry["reasons"]] == ["no_server_record"]
    assert entry["closes"][0]["verdict"] == "forced"


@pytest.mark.parametrize(
    "evidence",
    [
        traced("r r X! a $").without(kind="end"),
        traced("r r X! a a", max_tokens=4).without(kind="end"),
        traced("r r X! a a", max_tokens=99),
        traced("r r X! a a", max_tokens=99).without(kind="end", rank=0),
    ],
    ids=["a stop token", "a cap", "an end record", "an end record on one rank"],
)
def test_any_of_these_shows_that_a_request_finished(evidence):
    assert reasons(evidence, responses=None) == ["no_server_record"]


def test_an_unfinished_request_says_so_and_has_no_ending():
    entry = alone(RUNNING)
    (reason,) = entry["reasons"]
    assert (reason["code"], entry["ended"], entry["tail"]) == ("incomplete_trace", None, None)
    assert "its records stop at 5 tokens" in reason["message"]
    assert (entry["status"], entry["closes"][0]["verdict"]) == ("not_reconciled", "forced")


def test_a_rank_that_is_ahead_is_no_tail(tmp_path, capsys):
    stalled = RUNNING.without(rank=0, piece=4)
    assert "rank 0 stops at 4 tokens, rank 1 stops at 5 tokens" in alone(stalled)["reasons"][0]["message"]
    assert alone(stalled)["findings"] == []
    log, _ = stalled.write(tmp_path)
    assert main(["--logs", str(log)]) == 0
    assert "r*2 | X! a (unfinished)\n" in capsys.readouterr().out


def test_a_request_with_no_commit_yet_is_unfinished():
    only_begun = replace(RUNNING, lines=[line for line in RUNNING.lines if b" commit " not in line])
    assert "stop at 0 tokens" in alone(only_begun.without(kind="stores"))["reasons"][0]["message"]
