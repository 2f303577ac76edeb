"""The stored cases: a folder each, with its evidence and what every rule set makes of it."""

import json
from pathlib import Path

from markertrace.analyzers.analysis import analyze

CASES = Path(__file__).with_name("cases")
EXPECTED = "expected.json"


def names():
    return sorted(folder.name for folder in CASES.iterdir())


def expected(name):
    return json.loads((CASES / name / EXPECTED).read_text())


def outcomes(name):
    """By rule set. A set that is newer than the case has a file of its own, as no stored file is ever changed."""
    stored = expected(name)["outcomes"]
    for path in sorted((CASES / name).glob("outcome-*.json")):
        stored |= json.loads(path.read_text())
    return stored


def judged(name, rules):
    """The frozen part of a receipt. Messages and findings may change."""
    folder, stored = CASES / name, expected(name)
    receipt = analyze(
        logs=sorted(folder.glob("worker.log*")),
        responses=sorted(folder.glob("response*")) if stored["with_responses"] else None,
        requests=sorted(folder.glob("request*")),
        ranks=stored["ranks"],
        rules=rules,
    ).document()
    return {"status": receipt["status"], "reasons": codes(receipt), "requests": list(map(outline, receipt["requests"]))}


def outline(entry):
    return {
        "status": entry["status"],
        "reasons": codes(entry),
        "closes": [[close["index"], close["verdict"]] for close in entry["closes"]],
        "forced_indices": entry["forced_indices"],
    }


def codes(part):
    return [reason["code"] for reason in part["reasons"]]
