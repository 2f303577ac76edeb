"""The index for responses with no id must not change what looking at every request finds."""

import random

import pytest

from markertrace.analyzers.verdicts.contents import begin_alike
from markertrace.analyzers.verdicts.token_index import TokenIndex
from tests.traces import Evidence, traced


def crowd(chance):
    opening = "r " * chance.choice([3, 31, 32, 40])
    evidence = Evidence([], [])
    for serial in range(1, 13):
        output = opening + " ".join(chance.choices("ra", k=chance.randrange(4))) + chance.choice([" X $", " $", " a"])
        preempted = {"before_preemption": opening + "p p"} if chance.random() < 0.15 else {}
        one = traced(output, budget=None, id=f"chatcmpl-{serial}", serial=serial, **preempted)
        if chance.random() < 0.1:
            one = one.without(kind="end", rank=1)
        evidence += one.with_response(lambda response: response.pop("id"))
    return evidence


def by_opening_alone(index, digest, tokens):
    """The released search, which looks at every request."""

    def may_fit(key):
        trace = index._trace_of(index._fetch(key))
        return trace.reasons or not trace.longest.ended or begin_alike(trace.longest.tokens[:32], tokens)

    return list(filter(may_fit, index._keys))


@pytest.mark.parametrize("seed", range(40))
def test_the_receipt_is_that_of_a_search_through_every_request(seed, monkeypatch):
    evidence = crowd(random.Random(seed))
    indexed = evidence.receipt()
    monkeypatch.setattr(TokenIndex, "candidates", by_opening_alone)
    assert evidence.receipt() == indexed
