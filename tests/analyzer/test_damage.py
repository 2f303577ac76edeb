"""However a real trace is damaged, a verdict is the true one or unknown, and an unknown says why."""

import json
import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.logs import InMemory, trace_lines
from markertrace.format import records
from markertrace.format.anvil import ANVIL_SENTINEL
from tests.conftest import ROOT
from tests.traces import parsed, prefix_of

GOLDEN = ROOT / "tests" / "golden"
OTHER_TYPES = [None, True, False, "1", 1.5, [], {}, [[]]]
KINDS = [
    "request",
    "commit",
    "marks",
    "output",
    "stores",
    "steps",
    "resume",
    "lost",
    "end",
    "header",
    "request_start",
    "step",
    "request_end",
]


def leaves(value):
    members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, member in members:
        yield value, key
        yield from leaves(member)


def retyped(line, chance):
    """A value of another type, or another kind of record, under a checksum that is still right."""
    record = parsed(line)
    try:
        value = json.loads(record.body if record else line.removeprefix(ANVIL_SENTINEL))
    except ValueError:
        return line
    if chance.random() < 0.3:
        kind = chance.choice(KINDS)
        record, value = (record._replace(kind=kind), value) if record else (None, value | {"kind": kind})
    elif places := list(leaves(value)):
        holder, key = chance.choice(places)
        holder[key] = chance.choice([other for other in OTHER_TYPES if type(other) is not type(holder[key])])
    text = json.dumps(value, separators=(",", ":")).encode()
    if record is None:
        return ANVIL_SENTINEL + text
    return b"".join(records.lines(*record._replace(body=text), prefix_of(line))).rstrip()


def damage(lines, how, chance):
    at, other = chance.randrange(len(lines)), chance.randrange(len(lines))
    column = chance.randrange(len(lines[at]) + 1)
    match how:
        case "lost":
            del lines[at : at + chance.choice([1, 1, 2, 9])]
        case "repeated":
            lines[other:other] = lines[at : at + 3]
        case "cut":
            lines[at] = lines[at][:column]
        case "cut to the end":
            lines[at:] = [lines[at][:column]]
        case "swapped":
            lines[at], lines[other] = lines[other], lines[at]
        case "a changed digit":
            lines[at] = lines[at][:column] + chance.choice([b"0", b"1", b"F"]) + lines[at][column + 1 :]
        case "retyped":
            lines[at] = retyped(lines[at], chance)
        case "a lost rank":
            rank = chance.randrange(2)
            lines[:] = [
                line for line in lines if f".{rank}.".encode() not in line[:30] and b'"rank":%d' % rank not in line
            ]
    lines.append(b"")


HOWS = ["lost", "repeated", "cut", "cut to the end", "swapped", "a changed digit", "retyped", "retyped", "a lost rank"]


def judged(lines, responses):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "log").write_bytes(b"\n".join(lines))
        return analyze(logs=[Path(folder, "log")], responses=responses, rules="stop-aware").document()["requests"]


def check(clean, responses):
    truth = judged(clean, responses)
    assert any(close["verdict"] == "forced" for entry in truth for close in entry["closes"])
    outcomes = set()

    @given(st.lists(st.sampled_from(HOWS), min_size=1, max_size=4), st.randoms(use_true_random=True))
    def never_wrong(hows, chance):
        lines = list(clean)
        for how in hows:
            damage(lines, how, chance)
        for entry, true in zip(judged(lines, responses), truth, strict=True):
            outcomes.add(entry["status"])
            verdicts = {(close["index"], close["verdict"]) for close in entry["closes"]}
            true_verdicts = {(close["index"], close["verdict"]) for close in true["closes"]}
            if entry["status"] == "reconciled":
                assert (verdicts, entry["forced_indices"]) == (true_verdicts, true["forced_indices"])
            else:
                assert entry["reasons"]
                assert {verdict for _, verdict in verdicts} <= {"unknown"}

    never_wrong()
    assert outcomes == {"reconciled", "unknown"}


@pytest.mark.parametrize("run", ["tp2", "sharded"])
def test_a_damaged_trace_of_ours(run):
    check(list(trace_lines(GOLDEN / run / "worker.log")), [GOLDEN / run / "responses"])


def check_with_the_servers_records(clean, responses):
    """Without token ids, a request can also fall back to the workers' word. Its closes are then never contradicted."""
    truth = {(entry["id"], entry["choice"]): entry for entry in judged(clean, responses)}
    assert {entry["status"] for entry in truth.values()} == {"reconciled"}
    outcomes = set()

    @given(st.lists(st.sampled_from(HOWS), min_size=1, max_size=4), st.randoms(use_true_random=True))
    @settings(max_examples=150)
    def never_wrong(hows, chance):
        lines = list(clean)
        for how in hows:
            damage(lines, how, chance)
        for entry in judged(lines, responses):
            true = truth[entry["id"], entry["choice"]]
            verdicts, true_verdicts = ({c["index"]: c["verdict"] for c in each["closes"]} for each in (entry, true))
            outcomes.add(entry["status"])
            if entry["status"] == "reconciled":
                assert (verdicts, entry["forced_indices"]) == (true_verdicts, true["forced_indices"])
                assert entry["tokens"] == true["tokens"]
                continue
            assert (bool(entry["reasons"]), entry["forced_indices"]) == (True, None)
            if entry["status"] == "unknown":
                assert set(verdicts.values()) <= {"unknown"}
            else:
                assert {at: verdict for at, verdict in verdicts.items() if at < true["tokens"]}.items() <= (
                    true_verdicts.items()
                )

    never_wrong()
    assert outcomes >= {"reconciled", "unknown"}
    return outcomes


def without_token_ids(folder):
    text = "\n".join(path.read_text() for path in sorted(folder.iterdir()))
    return InMemory("responses", re.sub(r'token_ids":\[[0-9,]*\]', 'token_ids":null', text).encode())


@pytest.mark.parametrize("run", ["served", "markers-only"])
@pytest.mark.parametrize("saved", ["nothing", "plain responses", "token ids"])
def test_a_damaged_trace_with_the_servers_records(run, saved):
    folder = GOLDEN / run / "responses"
    responses = {"nothing": None, "plain responses": without_token_ids(folder), "token ids": folder}[saved]
    outcomes = check_with_the_servers_records((GOLDEN / run / "worker.log").read_bytes().splitlines(), responses)
    assert ("not_reconciled" in outcomes) == (saved != "token ids")


def test_the_damaged_gpu_evidence(evidence):
    lines = [*trace_lines(evidence / "startup-receipts.log"), *trace_lines(evidence / "serving-worker-traces.log")]
    check(lines, [evidence / "response.json"])


def test_another_runs_responses_get_no_verdict():
    """Both runs sent the same requests, so many have the same prompt and tokens."""
    entries = judged(list(trace_lines(GOLDEN / "tp2" / "worker.log")), [GOLDEN / "sharded" / "responses"])
    assert {reason["code"] for entry in entries for reason in entry["reasons"]} == {"no_matching_trace"}
    assert {close["verdict"] for entry in entries for close in entry["closes"]} == {"unknown"}
