"""Inputs for an estimate, written by the real analyzer."""

import json

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.logs import InMemory
from tests.conftest import ROOT

DEMO = ROOT / "examples/demo"
RELEASED = ROOT / "tests/released/4df48d5"
#: The columns that the first release's rows lack.
NEWER_COLUMNS = ("response_from", "time", "engine", "model", "probability", "spans")


def analyzed(evidence, with_responses=True):
    responses = InMemory("responses.jsonl", evidence.jsonl) if with_responses else None
    return analyze(logs=InMemory("worker.log", evidence.log), responses=responses)


def rows_of(evidence, **options):
    return [json.loads(row) for row in analyzed(evidence, **options).rows()]


def as_released(rows):
    return [{key: value for key, value in row.items() if key not in NEWER_COLUMNS} for row in rows]


def save_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def save_receipt(path, evidence, **options):
    path.write_bytes(b"".join(analyzed(evidence, **options).chunks()))
    return path
