"""Records the server that a swap displaces, and judges whether it came back."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec

from markertrace.bundles.manifest import sha256_of
from markertrace.plans.api import endpoint
from markertrace.plans.api.client import Client, Reply
from markertrace.plans.recording.commands import run_command
from markertrace.plans.recording.events import Check, Incumbent, Noted, Phase, Ran, Smoke, Vacated
from markertrace.plans.recording.journal import Journal
from markertrace.plans.recording.sender import CHAT
from markertrace.plans.spec.site import SwapFile

SMOKE_OBJECT = {"language": "python", "ok": True}
SMOKE_PROMPT = f"Reply with this JSON object and nothing else: {json.dumps(SMOKE_OBJECT)}"
SMOKE_S, COMMAND_S = 120.0, 60.0
CANDIDATE_STOPPED = "candidate stopped"


class Restoration(msgspec.Struct, tag_field="schema", tag="markertrace-restoration/1"):
    """Whether the same server is back, and apart from that, whether it answers well."""

    operational: Literal["restored", "failed", "not_needed"]
    functional: Literal["passed", "regressed", "failed_before_and_after", "failed", "not_run"]
    checks: list[Check]
    before: Incumbent | None
    after: Incumbent | None
    #: Of this attempt. What is seen afterwards decides the result, and these say why.
    failed_commands: list[Ran] = []

    @property
    def acceptable(self) -> bool:
        return self.operational != "failed" and self.functional not in ("regressed", "failed")


async def observe(
    when: Literal["before", "after"], file: SwapFile, client: Client, journal: Journal, seconds: float
) -> Incumbent:
    side, deadline = file.swap.incumbent, time.monotonic() + seconds

    def within(most: float) -> float:
        return min(most, max(deadline - time.monotonic(), 1))

    async def ask(what: str, argv: list[str] | None) -> Ran | None:
        return await run_command(f"incumbent.{what}", argv, within(COMMAND_S), file.folder) if argv else None

    ready = await endpoint.unready(client, within(endpoint.ASK_S)) is None
    models = (await endpoint.models(client, within(endpoint.ASK_S)) if ready else None) or {}
    version = (await client.get("/version", within(endpoint.ASK_S))).json().get("version") if ready else None
    served = [f"{name} ({root})" if root else name for name, root in sorted(models.items())]
    observation = Incumbent(
        when,
        ready,
        served + ([f"version {version!a}"] if version else []),
        await endpoint.engine_load(client, within(endpoint.ASK_S)) if ready else None,
        await ask("identity", side.identity),
        await ask("admission", side.admission),
        await ask("resources", side.resources),
        [{"path": str(file.folder / name), "sha256": _hash(file.folder / name)} for name in side.config_files],
        await _smoke(when, side.model or next(iter(models), None), client, journal, within(SMOKE_S)) if ready else None,
    )
    journal.note(observation)
    return observation


def _hash(path: Path) -> str | None:
    try:
        return sha256_of(path)
    except OSError:
        return None


async def _smoke(when: str, model: str | None, client: Client, journal: Journal, seconds: float) -> Smoke:
    body = {
        **({"model": model} if model else {}),
        "messages": [{"role": "user", "content": SMOKE_PROMPT}],
        "temperature": 0,
        "max_tokens": 256,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    earlier = len(list(journal.folder.glob(f"smokes/{when}*.request.json")))
    stem, content = f"smokes/{when}{f'.{earlier + 1}' if earlier else ''}", json.dumps(body, indent=2).encode()
    journal.keep(f"{stem}.request.json", content)
    journal.note(Noted(f"One smoke request goes to the incumbent {when} the swap."))
    reply = await client.post(CHAT, content, seconds)
    journal.keep(f"{stem}.reply.txt", reply.body)
    problem = reply.problem if not reply.ok else strict_json_problem(content_of(reply))
    return Smoke(
        problem is None, problem or "the reply is exactly the object asked for", f"{stem}.reply.txt", reply.status
    )


def content_of(reply: Reply) -> str:
    try:
        content = reply.json()["choices"][0]["message"]["content"]
    except (KeyError, IndexError, TypeError):
        return ""
    return content if isinstance(content, str) else ""


def strict_json_problem(content: str, expected: Any = SMOKE_OBJECT) -> str | None:
    """The whole reply must be the value: no fence, no prose, no repeated key, and 1 is not true."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):
            raise ValueError("a key is repeated")
        return dict(pairs)

    try:
        value = json.loads(content, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        return f"the reply is not strict JSON: {error}"
    same = json.dumps(value, sort_keys=True) == json.dumps(expected, sort_keys=True)
    return None if same else "the reply is JSON, but not what was asked for"


def restoration_of(journal: Journal) -> Restoration:
    seen = {each.when: each for each in journal.all(Incumbent)}  # the latest of each
    before, after = seen.get("before"), seen.get("after")
    if before is None or not journal.reached("stop-incumbent"):
        return Restoration("not_needed", "not_run", [], before, None)
    attempt = itertools.takewhile(lambda each: not isinstance(each, Phase) or each.name == "seal", journal.events[::-1])
    failures = [each for each in attempt if isinstance(each, Ran) and each.problem][::-1]
    vacated = next(reversed(journal.all(Vacated)), None)
    stopped = [_candidate_stopped(vacated, failures)] if vacated else []
    if vacated and vacated.in_the_way:
        ready = Check("ready", "failed", "What answers at the incumbent's address may be the candidate.")
        return Restoration("failed", "not_run", [ready, *stopped], before, None, failures)
    if after is None:
        ready = Check("ready", "failed", "It was not seen again.")
        return Restoration("failed", "not_run", [ready, *stopped], before, None, failures)
    checks = [*_compare(before, after), *stopped]
    restored = all(check.status != "failed" for check in checks)
    functional = _functional(before, after)
    return Restoration("restored" if restored else "failed", functional, checks, before, after, failures)


def _candidate_stopped(vacated: Vacated, failures: list[Ran]) -> Check:
    if not vacated.problem and any(ran.what == "candidate.stop" for ran in failures):
        return Check(CANDIDATE_STOPPED, "unverified", "It does not answer, but candidate.stop failed.")
    return _check(CANDIDATE_STOPPED, not vacated.problem, str(vacated.problem))


def _functional(
    before: Incumbent, after: Incumbent
) -> Literal["passed", "regressed", "failed_before_and_after", "failed", "not_run"]:
    if after.smoke is None:
        return "not_run"
    if after.smoke.passed:
        return "passed"
    return "failed" if before.smoke is None else "regressed" if before.smoke.passed else "failed_before_and_after"


def _compare(before: Incumbent, after: Incumbent) -> Iterator[Check]:
    yield _check("ready", after.ready, "The incumbent does not answer.")
    yield _check("models", before.served == after.served, f"It served {before.served}, and now {after.served}.")
    if before.identity and after.identity:
        same = not after.identity.problem and before.identity.command_output == after.identity.command_output
        yield _check("identity", same, "incumbent.identity printed something else than before.")
    else:
        yield Check("identity", "unverified", "The swap file has no incumbent.identity.")
    if before.admission and after.admission:
        as_before = not after.admission.problem or bool(before.admission.problem)
        yield _check(
            "admission", as_before, f"The router admitted it before; now the command {after.admission.problem}."
        )
    else:
        yield Check("admission", "unverified", "The swap file has no incumbent.admission.")
    if before.config_files:
        changed = [str(each["path"]) for each in before.config_files if each not in after.config_files]
        yield _check("configuration", not changed, f"Changed: {', '.join(changed)}")
    else:
        yield Check("configuration", "unverified", "The swap file names no incumbent.config_files.")


def _check(name: str, passed: bool, otherwise: str) -> Check:
    return Check(name, "passed", "As it should be.") if passed else Check(name, "failed", otherwise)
