"""What clients get through the router, before and after a switch."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field

import msgspec

from markertrace.plans.api import endpoint
from markertrace.plans.api.client import Client, Reply
from markertrace.plans.api.keys import KEY_VARIABLES, Redactor
from markertrace.plans.promotion.switch import SwitchFile
from markertrace.plans.qualification import preflight, prompts
from markertrace.plans.qualification.examiner import Body, Examiner
from markertrace.plans.qualification.results import Gate
from markertrace.plans.qualification.thinking import Thinking
from markertrace.plans.recording.commands import run_command
from markertrace.plans.recording.events import Check, Ran
from markertrace.plans.spec.plan import Plan

IDENTITY_S = 60.0


class Sighting(msgspec.Struct):
    """Whatever was behind the router at one moment."""

    identity: Ran
    models: dict[str, str] = {}
    #: Why the tool call failed, or None if it passed.
    tool_call_problem: str | None = "it was not sent"
    tool_call_reply: str = ""
    system_fingerprint: str = ""
    #: The model that the tool call's reply names.
    answered_by: str = ""

    def shows(self, text: str) -> bool:
        whole_word = rf"(?<![\w.-]){re.escape(text)}(?![\w.-])"
        return not self.identity.problem and bool(re.search(whole_word, self.identity.command_output))


@dataclass
class Router:
    file: SwitchFile
    client: Client
    redactor: Redactor
    _last_reply: bytes = field(default=b"", init=False)

    async def get(self, path: str) -> Reply:
        return await self.client.get(path, min(endpoint.ASK_S, self.file.switch.request_s))

    async def post(self, name: str, path: str, body: Body) -> Reply:
        reply = await self.client.post(path, json.dumps(body).encode(), self.file.switch.request_s)
        self._last_reply = reply.body
        return reply

    async def shut_out(self) -> str | None:
        """Why nothing could be checked through it. A router whose server is down still answers, with 502."""
        reply = await self.get("/v1/models")
        if reply.status in (401, 403):
            return f"The router refused the API key (HTTP {reply.status}). Put the right one in {KEY_VARIABLES[0]}."
        return (
            f"The router does not answer: {reply.problem}. Check its address."
            if reply.failure == "connection"
            else None
        )

    async def ready(self) -> Check:
        """A router may answer /health by itself, so the server behind it must list its models too."""
        refused = None

        async def unready() -> str | None:
            nonlocal refused
            reply = await self.get("/v1/models")
            if reply.status in (401, 403):  # waiting would not help, and clients are shut out too
                refused = f"the router refused the API key (HTTP {reply.status})"
                return None
            return await endpoint.unready(self.client) if reply.ok else reply.problem

        problem = await endpoint.until(unready, self.file.switch.ready_s) or refused
        return verdict("readiness", problem and f"Not ready through the router: {problem}")

    async def identity(self) -> Ran:
        switch = self.file.switch
        ran = await run_command("identity", switch.identity, min(IDENTITY_S, switch.command_s), self.file.path.parent)
        return ran.redacted(self.redactor)

    async def sight(self, plan: Plan | None, model: str | None) -> Sighting:
        """The call is the plan's regression case. The old server may lack the model, and is asked for its first."""
        seen = Sighting(await self.identity(), await endpoint.models(self.client) or {})
        if model := model if model in seen.models else next(iter(seen.models), model):
            checks = plan.checks if plan else None
            case = checks.preflight.regression if checks and checks.preflight else prompts.REGRESSION
            thinking, constants = checks.thinking if checks else Thinking(), plan.constants.members() if plan else {}
            examiner, self._last_reply = Examiner(self, model, thinking, constants), b""
            call = case if case.tool else prompts.REGRESSION
            check = await examiner.check(Gate("router"), "tool", lambda trial: preflight.regression(trial, call))
            seen.tool_call_problem = next((f"{each.code}: {each.message}" for each in check.failures()), None)
            seen.tool_call_reply = self._last_reply.decode(errors="replace")
            if examiner.first:
                seen.system_fingerprint, seen.answered_by = examiner.first.fingerprint, examiner.first.model
        return seen


def verdict(name: str, problem: str | None) -> Check:
    return Check(name, "failed", problem) if problem else Check(name, "passed", "")
