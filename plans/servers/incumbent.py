"""Records the state of the server that a swap displaces."""

from __future__ import annotations

import json
from pathlib import Path

from markertrace.bundles.layout import SMOKES
from markertrace.files import sha256_of
from markertrace.plans.api import endpoint
from markertrace.plans.api.client import Client, JsonObject
from markertrace.plans.qualification import judges
from markertrace.plans.qualification.failures import AttemptFailed
from markertrace.plans.recording.commands import run_query
from markertrace.plans.recording.deadline import Deadline
from markertrace.plans.recording.events import CommandResult, IncumbentState, Moment, RunNote, SmokeResult
from markertrace.plans.recording.journal import Journal
from markertrace.plans.spec.swap import SwapFile

SMOKE_OBJECT = {"language": "python", "ok": True}
SMOKE_PROMPT = f"Reply with this JSON object and nothing else: {json.dumps(SMOKE_OBJECT)}"
SMOKE_S = 120.0
COMMAND_S = 60.0


async def record_incumbent(
    when: Moment, file: SwapFile, client: Client, journal: Journal, deadline: Deadline
) -> IncumbentState:
    side = file.swap.incumbent

    def timeout(at_most: float = endpoint.QUERY_S) -> float:
        return deadline.seconds_left(at_least=1, at_most=at_most)

    async def query(key: str, argv: list[str] | None) -> CommandResult | None:
        return await run_query(f"incumbent.{key}", argv, timeout(COMMAND_S), file.folder) if argv else None

    ready = await endpoint.readiness_problem(client, timeout()) is None
    models: dict[str, str] = {}
    version = load = None
    if ready:
        models = await endpoint.served_models(client, timeout()) or {}
        version = (await client.get("/version", timeout())).json().get("version")
        load = await endpoint.engine_load(client, timeout())
    model = side.model or next(iter(models), None)
    state = IncumbentState(
        when=when,
        ready=ready,
        served=_describe_served(models, version),
        engine=load,
        identity=await query("identity", side.identity),
        admission=await query("admission", side.admission),
        resources=await query("resources", side.resources),
        config_files=[_describe_file(file.folder / name) for name in side.config_files],
        smoke=await _send_smoke(when, model, client, journal, timeout(SMOKE_S)) if ready else None,
    )
    journal.record_after(state)
    return state


def smoke_problem(answer: str) -> str | None:
    """Why this is not exactly the object that the smoke request asks for."""
    try:
        judges.strict_json(answer, SMOKE_OBJECT)
    except AttemptFailed as failure:
        if failure.code == "invalid_json":
            return f"the reply is not strict JSON: {failure.__cause__ or failure}"
        return "the reply is JSON, but not what was asked for"
    return None


def _describe_served(models: dict[str, str], version: object) -> list[str]:
    served = [f"{name} ({weights})" if weights else name for name, weights in sorted(models.items())]
    if version:
        served.append(f"version {version!a}")
    return served


def _describe_file(path: Path) -> dict[str, str | None]:
    try:
        sha256 = sha256_of(path)
    except OSError:
        sha256 = None
    return {"path": str(path), "sha256": sha256}


async def _send_smoke(
    when: Moment, model: str | None, client: Client, journal: Journal, timeout_s: float
) -> SmokeResult:
    earlier_smokes = len(list(journal.folder.glob(f"{SMOKES}/{when}*.request.json")))
    stem = f"{SMOKES}/{when}.{earlier_smokes + 1}" if earlier_smokes else f"{SMOKES}/{when}"
    reply_file = f"{stem}.reply.txt"
    request = json.dumps(_smoke_body(model), indent=2).encode()
    journal.write_or_defer(f"{stem}.request.json", request)
    journal.record_after(RunNote(f"One smoke request goes to the incumbent {when} the swap."))
    reply = await client.post(endpoint.CHAT, request, timeout_s)
    journal.write_or_defer(reply_file, reply.body)
    problem = smoke_problem(reply.answer_text()) if reply.ok else reply.problem
    detail = problem or "the reply is exactly the object asked for"
    return SmokeResult(passed=problem is None, detail=detail, file=reply_file, http_status=reply.status)


def _smoke_body(model: str | None) -> JsonObject:
    body: JsonObject = {"model": model} if model else {}
    return body | {
        "messages": [{"role": "user", "content": SMOKE_PROMPT}],
        "temperature": 0,
        "max_tokens": 256,
        "chat_template_kwargs": {"enable_thinking": False},
    }
