"""reproduce.toml: a plan that sends a sweep's hit once more, and needs no other file."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping

import msgspec

from markertrace.bundles.layout import REPRODUCTION
from markertrace.plans.recording.journal import Journal
from markertrace.plans.run.judged import RequestOutcome
from markertrace.plans.run.sweep_result import Hunt
from markertrace.plans.spec import tomlfiles
from markertrace.plans.spec.plan import Plan
from markertrace.runtime_patches.patches import catalog

CAUTION = "The same seed need not give the same tokens under other batching, or on other hardware or another build."
#: A larger body is named by its file, as the plan would be too large to read. Publishing can make a body longer.
MAX_INLINE_BYTES = tomlfiles.MAX_BYTES // 2


def reproduction(plan: Plan, hunt: Hunt, hit: RequestOutcome, journal: Journal) -> bytes:
    content = journal.read_file(str(hit.file))
    body = json.loads(content)
    case = next(case for case in plan.cases if case.name == hit.case)
    shipped = catalog.catalog()
    candidate = msgspec.structs.asdict(plan.candidate) | {
        "image": plan.candidate.digest,  # without its repository, which a public copy would hide
        "patches": [name for name in plan.candidate.patches if name in shipped],  # a manifest is not in the bundle
    }
    limits = msgspec.structs.asdict(plan.limits) | {"requests": 1, "concurrency": 1}
    question = f"Does the request {hit.name} have {hunt.finding} again?"
    lines = [
        f"# The request of {plan.name} that had {hunt.finding}, as it was sent.",
        f"# {CAUTION}" if body.get("seed") is not None else "# It has no seed, so its reply may well differ.",
        "# To try it on another build, change [candidate] in a copy of this file.",
        *_pairs({"schema": plan.schema, "name": REPRODUCTION.removesuffix(".toml"), "question": question}),
        *_pairs({"close": plan.close, "rules": plan.rules}),
        *_table("[candidate]", candidate),
        *_table("[gates]", msgspec.structs.asdict(plan.gates)),
        *_table("[limits]", limits),
        *_table("[sweep]", {"until": hunt.finding}),
        *_table("[[cases]]", {"name": case.name, "answer": case.answer}),
        f"request = {_inline(body) if len(content) <= MAX_INLINE_BYTES else _value(hit.file)}",
    ]
    return "\n".join([*lines, ""]).encode()


def _inline(body: object) -> str:
    """JSON, as TOML has no null. The escape keeps it from ending its own triple quotes."""
    text = json.dumps(body).replace("''", "'\\u0027")
    return f"'''\n{text}\n'''"


def _table(header: str, members: Mapping[str, object]) -> list[str]:
    return ["", header, *_pairs(members)]


def _pairs(members: Mapping[str, object]) -> Iterator[str]:
    return (f"{key} = {_value(value)}" for key, value in members.items() if value is not None)


def _value(value: object) -> str:
    """For text, numbers, booleans and lists of them, TOML takes JSON's spelling, except that DEL needs an escape."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
