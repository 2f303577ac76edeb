"""Picking requests by id and by time, and the columns that tell them apart."""

import json
import time
from datetime import UTC, datetime

import pytest

from markertrace.analyzers.analyze import main
from markertrace.errors import MarkertraceError
from tests.traces import Evidence, traced

FORCED = "r r X! a $"
NOON = int(datetime(2026, 3, 1, 12, tzinfo=UTC).timestamp())
ODD_ID = "chatcmpl-ticket #7"


def served(*names_and_times, **details):
    evidence = Evidence([], [])
    for serial, (name, when) in enumerate(names_and_times, start=1):
        evidence += traced(FORCED, id=name, serial=serial, suffix=f"{serial:08x}", time=when, **details)
    return evidence


HOURLY = served(*((f"chatcmpl-{hour}", NOON + 3600 * hour) for hour in range(4)))


def ids_in(evidence, **options):
    return [entry["id"] for entry in evidence.receipt(**{"responses": None} | options)["requests"]]


@pytest.mark.parametrize(
    ("wanted", "names"),
    [
        ("chatcmpl-a", ["chatcmpl-a", "1_chatcmpl-a"]),
        ("a", ["chatcmpl-a", "1_chatcmpl-a", "0_cmpl-a-1", "resp_a_0"]),
        ("1_chatcmpl-a", ["1_chatcmpl-a"]),
        (["cmpl-a", "resp_a"], ["0_cmpl-a-1", "resp_a_0"]),
        ("2", ["0_2"]),
        ("0", []),
    ],
)
def test_an_id_selects_all_of_its_choices_and_no_longer_id(wanted, names):
    logged = ["chatcmpl-a", "1_chatcmpl-a", "chatcmpl-ab", "chatcmpl-a-1", "0_cmpl-a-1", "resp_a_0", "0_2"]
    assert ids_in(served(*((name, NOON) for name in logged)), ids=wanted) == names


def test_an_id_that_records_cannot_spell_is_found():
    (name,) = ids_in(served((f"3_{ODD_ID}", NOON), ("chatcmpl-other one", NOON)), ids=ODD_ID)
    assert name.startswith("#")


@pytest.mark.parametrize("with_responses", [False, True])
@pytest.mark.parametrize(
    ("period", "hours"),
    [
        ({"since": "2026-03-01T13:00Z"}, [1, 2, 3]),
        ({"until": "2026-03-01T14:00+01:00"}, [0, 1]),
        ({"since": datetime(2026, 3, 1, 12, 30, tzinfo=UTC), "until": "2026-03-01 14:00:00Z"}, [1, 2]),
        ({"since": "2026-03-01T13:00Z", "ids": ["0", "3"]}, [3]),
    ],
)
def test_a_period_includes_both_its_ends(period, hours, with_responses):
    receipt = HOURLY.receipt(**period, **{} if with_responses else {"responses": None})
    assert [entry["id"] for entry in receipt["requests"]] == [f"chatcmpl-{hour}" for hour in hours]
    assert (receipt["status"], receipt["summary"]["closes"]["forced"]) == ("reconciled", len(hours))
    assert receipt["notes"][0].startswith("These are only the requests")


@pytest.mark.parametrize("options", [{}, {"responses": None}], ids=["responses", "logs alone"])
def test_an_id_that_is_not_there_is_named_when_others_are(options):
    evidence = served(("chatcmpl-a", NOON), (ODD_ID, NOON))
    assert "Nothing was found" not in evidence.receipt(ids=["a", ODD_ID], **options)["notes"][0]
    note = evidence.receipt(ids=["a", "b", ODD_ID], **options)["notes"][0]
    assert note.endswith(" Nothing was found with the id b.")


def test_an_age_counts_back_from_now():
    now = int(time.time())
    evidence = served(("old", now - 7200), ("recent", now - 2700), ("new", now - 60))
    assert ids_in(evidence, since="1h", until="30m") == ["recent"]


def test_an_empty_selection_fails_and_says_what_the_logs_cover(tmp_path, capsys):
    log, _ = (HOURLY + traced(FORCED, id="older", serial=9)).write(tmp_path)
    assert main(["--logs", str(log), "--since", "2026-03-02T00:00Z"]) == 1
    printed = capsys.readouterr().out
    assert "no request since 2026-03-02T00:00:00Z" in printed
    assert "from 2026-03-01T12:00:00Z to 2026-03-01T15:00:00Z" in printed
    assert "no trace gives their time: 1." in printed


def test_a_response_that_is_not_selected_still_makes_its_twin_ambiguous():
    twice = HOURLY.with_response(lambda response: response.pop("id")) + Evidence([], HOURLY.responses[:1])
    only_first = Evidence([line for line in twice.lines if b" - " in line or b"chatcmpl-0" in line], twice.responses)
    assert only_first.entry(ids="chatcmpl-0")["reasons"][0]["code"] == "ambiguous_request"


@pytest.mark.parametrize("moment", ["yesterday", "1.5h", "", "2026-13-01", "999999999d"])
def test_a_time_that_cannot_be_read_is_refused(moment):
    with pytest.raises(MarkertraceError, match=r"--since is .*such as 30m"):
        HOURLY.receipt(since=moment)


def test_a_period_that_ends_before_it_begins_is_refused():
    with pytest.raises(MarkertraceError, match="Swap them"):
        HOURLY.receipt(since="30m", until="1h")


def on_another_build():
    other = served(("chatcmpl-new", NOON), engine="feedbeef")
    return other.edited(lambda header: header.update(vllm="0.33.0", model="tiny"), kind="header")


def test_rows_say_when_and_where_each_request_was_served(tmp_path, capsys):
    log, _ = on_another_build().write(tmp_path)
    assert main(["--logs", str(log), "--format", "jsonl"]) == 0
    row = json.loads(capsys.readouterr().out)
    assert [row[key] for key in ("time", "engine", "model", "probability", "response_from")] == [
        *("2026-03-01T12:00:00Z", "feedbeef", "tiny", 0.25, "server")
    ]


def test_a_summary_says_when_it_pools_builds():
    both = HOURLY + on_another_build()
    (note,) = [note for note in both.receipt()["notes"] if "pools 2 different builds" in note]
    assert "vLLM 0.35.0" in note
    assert "tiny on vLLM 0.33.0" in note
    restarted = HOURLY + served(("chatcmpl-new", NOON), engine="feedbeef")
    assert not any("pools" in note for note in restarted.receipt()["notes"] + both.receipt(ids="new")["notes"])
