"""What each side's servers ran, and where that differs."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

import msgspec

from markertrace.analyzers.logs import server_starts
from markertrace.analyzers.receipts.servers import describe_server
from markertrace.bundles.manifest import member
from markertrace.report.schema import ServerSummary
from markertrace.studies.compare.sides import Side

SOURCE_HASHES = "source hashes"
#: It numbers the engines of one build.
_NOT_OF_THE_BUILD = "dp_rank"
_ALWAYS_LISTED = ("vLLM", "patches", "model", "tp")


class BuildFact(msgspec.Struct):
    """A side has several values if its servers differ, and none if its evidence does not say."""

    name: str
    a: list[str]
    b: list[str]
    result: Literal["same", "differs", "not_recorded"]


def compare_builds(a: Side, b: Side) -> list[BuildFact]:
    in_a, in_b = _facts_of(a), _facts_of(b)
    hashed_a, hashed_b = in_a.pop(SOURCE_HASHES, set()), in_b.pop(SOURCE_HASHES, set())
    names = dict.fromkeys([*_ALWAYS_LISTED, *in_a, *in_b])
    facts = [_fact(name, in_a.get(name, set()), in_b.get(name, set())) for name in names]
    if hashed_a and hashed_b:
        return facts
    # One line says that a side has no hashes, in place of a line for each file of the other.
    facts = [fact for fact in facts if not is_source(fact)]
    return [*facts, _fact(SOURCE_HASHES, hashed_a, hashed_b)]


def is_source(fact: BuildFact) -> bool:
    return fact.name.startswith("source of ")


def _fact(name: str, a: set[str], b: set[str]) -> BuildFact:
    if not a or not b:
        return BuildFact(name, sorted(a), sorted(b), "not_recorded")
    return BuildFact(name, sorted(a), sorted(b), "same" if a == b else "differs")


def _facts_of(side: Side) -> dict[str, set[str]]:
    """The facts that all its servers record. Starts that served no request count only if none is known to have."""
    servers = _servers_of(side)
    engines = {each.engine for each in side.observations}
    servers = [each for each in servers if each.engine in engines] or servers
    values = defaultdict(list)
    for server in servers:
        for name, value in _facts_in(server):
            if value is not None:
                values[name].append(value if isinstance(value, str) else json.dumps(value))
    return {name: set(found) for name, found in values.items() if len(found) >= len(servers)}


def _servers_of(side: Side) -> list[ServerSummary]:
    """Earlier receipts have no source hashes, but the logs in their bundles do."""
    servers, bundle = side.source.head.servers, side.source.bundle
    if bundle is None or any(server.sources for server in servers):
        return servers
    analysis = bundle.analyses[0]
    logs = [member(bundle.folder, name) for name in (*analysis.startup_logs, *analysis.logs)]
    described = [describe_server(start) for start in server_starts(logs) if start.header]
    return msgspec.convert(described, list[ServerSummary]) or servers


def _facts_in(server: ServerSummary) -> Iterator[tuple[str, object]]:
    yield "vLLM", server.vllm
    if server.patches is not None:
        yield "patches", ", ".join(map(str, server.patches)) or "none"
    yield "overlay", server.overlay
    yield "model", server.model
    yield "model revision", server.revision
    yield "runner", server.runner
    yield "torch", server.torch
    yield "triton", server.triton
    yield "device", server.device
    yield "trace format", server.format
    yield from ((name, value) for name, value in (server.topology or {}).items() if name != _NOT_OF_THE_BUILD)
    yield from ((f"{name} marker", ids) for name, ids in (server.markers or {}).items())
    if server.sources:
        yield SOURCE_HASHES, "recorded"
        yield from ((f"source of {name}", digest) for name, digest in server.sources.items())
