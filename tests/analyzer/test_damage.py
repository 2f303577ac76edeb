"""However a real trace is damaged, a verdict is the true one or unknown, and an unknown says why."""

import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.logs import trace_lines
from markertrace.format import records
from markertrace.format.anvil import ANVIL_SENTINEL
from tests.conftest import ROOT

GOLDEN = ROOT / "tests" / "golden"
OTHER_TYPES = [None, True, False, "1", 1.5, [], {}, [[]]]
KINDS = [
    "request",
    "commit",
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
    record = records.parse(line)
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
    return record._replace(body=text).line().rstrip() if record else ANVIL_SENTINEL + text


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


def test_the_damaged_gpu_evidence(evidence):
    lines = [*trace_lines(evidence / "startup-receipts.log"), *trace_lines(evidence / "serving-worker-traces.log")]
    check(lines, [evidence / "response.json"])


def test_another_runs_responses_get_no_verdict():
    """Both runs sent the same requests, so many have the same prompt and tokens."""
    entries = judged(list(trace_lines(GOLDEN / "tp2" / "worker.log")), [GOLDEN / "sharded" / "responses"])
    assert {reason["code"] for entry in entries for reason in entry["reasons"]} == {"no_matching_trace"}
    assert {close["verdict"] for entry in entries for close in entry["closes"]} == {"unknown"}
