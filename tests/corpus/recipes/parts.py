"""What the recipes are made of."""

from dataclasses import dataclass, replace

from markertrace.format import records
from markertrace.format.anvil import ANVIL, ANVIL_SENTINEL
from tests.traces import Evidence, compact, traced

FORCED, SAMPLED = "r X! $", "r X $"


@dataclass(frozen=True)
class Case:
    evidence: Evidence
    ranks: int = 1
    with_responses: bool = True
    requests: bytes | None = None
    zipped_padding: int = 0  # bytes of a second log, which is gzipped


def one(output=FORCED, anvil=False, **details):
    """On one rank and with a budget of 1, to keep the files small."""
    return traced(output, anvil, **{"ranks": 1, "budget": 1} | details)


def two(output=FORCED, anvil=False, **details):
    return one(output, anvil, ranks=2, **details)


def with_choice(evidence, **fields):
    return evidence.with_response(lambda response: response["choices"][0].update(fields))


def with_lines(evidence, *lines):
    return replace(evidence, lines=[*evidence.lines, *lines])


def answering(evidence, other):
    return replace(evidence, responses=other.responses)


def anonymous(evidence):
    return replace(evidence, responses=evidence.responses[:1]).with_response(lambda response: response.pop("id"))


def mixed_ranks(first, second):
    return with_lines(first.without(rank=1), *second.without(rank=0).lines)


def native_record(kind, piece, body):
    return records.Record("0123abcd.0.aaaaaa", 0, kind, "chatcmpl-1", 1, piece, compact(body)).line()


def anvil_line(**fields):
    return ANVIL_SENTINEL + compact({"schema": ANVIL} | fields) + b"\n"


def unhonoured(anvil, **details):
    """A sampled close, and then one on a row where the budget stored another token."""
    evidence = one("X O r X! $", anvil, **details)
    if not anvil:
        return evidence.edited(lambda stores: stores[0].__setitem__(4, 3), kind="stores")

    def store_another(step):
        step["force_rows"][0][2] = step["committed"][0]["stored_token"] = 3
        step["committed"][0]["marker_matches_store"] = False
        step["marker_logits_after"] = step["marker_logits_before"]

    return evidence.edited(store_another, step=4)
