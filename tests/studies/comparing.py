"""Runs `markertrace compare`, on receipts from the real analyzer."""

import json

from markertrace.analyzers.logs import InMemory
from tests.released.rig import markertrace
from tests.report.pages import requests
from tests.traces import plain

FORCED, SAMPLED = "r r X! a $", "r X a $"
RUNS_ON = "r r X! a E S a $"  # it has missing_stop_token
UNOBSERVED = SAMPLED, {"quiet": "B"}  # it is unknown


def compared(a, b):
    return json.loads(markertrace("compare", a, b, "--json"))


def row(comparison, name):
    (measure,) = (each for each in comparison["measures"] if each["name"] == name)
    return measure


def counts(comparison, name):
    return [(row(comparison, name)[side]["count"], row(comparison, name)[side]["total"]) for side in "ab"]


def builds(comparison, result):
    return {each["name"]: (each["a"], each["b"]) for each in comparison["builds"] if each["result"] == result}


def receipt(*outputs, **details):
    return requests(*outputs, **details).receipt()


def receipt_with_requests(outputs, seeds, with_ids=True, **details):
    """Each request and each response has a file of its own."""
    evidence = requests(*outputs, **details)
    responses = evidence.responses if with_ids else plain(evidence).responses
    bodies = [{"messages": [{"role": "user", "content": "Hi."}], "seed": seed} for seed in seeds]

    def files(documents):
        return [InMemory(f"{number}.json", json.dumps(each).encode()) for number, each in enumerate(documents)]

    return evidence.receipt(requests=files(bodies), responses=files(responses))


def saved(folder, a, b):
    paths = folder / "a.json", folder / "b.json"
    for path, document in zip(paths, (a, b), strict=True):
        path.write_text(json.dumps(document))
    return paths
