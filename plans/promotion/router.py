"""Finds out what clients get through the router."""

from __future__ import annotations

import functools
import json
import re
from dataclasses import dataclass, field

import msgspec

from markertrace.plans.api import endpoint
from markertrace.plans.api.client import Client, JsonObject, Reply, is_key_refusal
from markertrace.plans.api.keys import KEY_ADVICE
from markertrace.plans.promotion.switch import Switch, SwitchFile
from markertrace.plans.qualification import preflight, prompts
from markertrace.plans.qualification.cases import GateCase
from markertrace.plans.qualification.check_runner import CheckRunner
from markertrace.plans.qualification.results import GateOutcome
from markertrace.plans.qualification.thinking import ThinkingSettings
from markertrace.plans.recording.commands import run_query
from markertrace.plans.recording.events import CommandResult
from markertrace.plans.spec.plan import Plan
from markertrace.privacy import CommandOutput, Fingerprint, Place, Prose

IDENTITY_S = 60.0


class RouterSnapshot(msgspec.Struct):
    """Whatever was behind the router at one moment."""

    identity: CommandResult
    models: dict[Place, Place] = {}
    #: Why the tool call failed, or None if it passed.
    tool_call_problem: Prose | None = "it was not sent"
    tool_call_reply: CommandOutput = ""
    system_fingerprint: Fingerprint = ""
    #: The model that the tool call's reply names.
    answered_by: Place = ""

    def identity_prints(self, word: str) -> bool:
        whole_word = rf"(?<![\w.-]){re.escape(word)}(?![\w.-])"
        return not self.identity.problem and bool(re.search(whole_word, self.identity.command_output))

    def identity_prints_candidate(self, switch: Switch) -> bool:
        return self.identity_prints(switch.digest) and self.identity_prints(switch.revision)


@dataclass
class Router:
    """The router of a switch file. Its `get` and `post` also make it a channel for the tool call's check."""

    file: SwitchFile
    client: Client
    _last_reply: bytes = field(default=b"", init=False)

    async def get(self, path: str) -> Reply:
        return await self.client.get(path, min(endpoint.QUERY_S, self.file.switch.request_s))

    async def post(self, name: str, path: str, body: JsonObject) -> Reply:
        reply = await self.client.post(path, json.dumps(body).encode(), self.file.switch.request_s)
        self._last_reply = reply.body
        return reply

    async def access_problem(self) -> str | None:
        """Why nothing could be checked through it. A router whose server is down still answers, with 502."""
        reply = await self.get(endpoint.MODELS)
        if is_key_refusal(reply.status):
            return f"The router refused the API key (HTTP {reply.status}). {KEY_ADVICE}"
        if reply.failure == "connection":
            return f"The router does not answer: {reply.problem}. Check its address."
        return None

    async def wait_until_ready(self) -> str | None:
        """Returns why it did not get ready. It may answer /health by itself, so its server must list its models too."""
        refusal = None

        async def problem_that_may_pass() -> str | None:
            nonlocal refusal
            reply = await self.get(endpoint.MODELS)
            if is_key_refusal(reply.status):  # waiting would not help, and clients are shut out too
                refusal = f"the router refused the API key (HTTP {reply.status})"
                return None
            return await endpoint.readiness_problem(self.client) if reply.ok else reply.problem

        problem = await endpoint.poll(problem_that_may_pass, self.file.switch.ready_s) or refusal
        return f"Not ready through the router: {problem}" if problem else None

    async def identity(self) -> CommandResult:
        switch = self.file.switch
        return await run_query("identity", switch.identity, min(IDENTITY_S, switch.command_s), self.file.folder)

    async def snapshot(self, plan: Plan | None, model: str | None) -> RouterSnapshot:
        snapshot = RouterSnapshot(await self.identity(), await endpoint.served_models(self.client) or {})
        if snapshot.models and model not in snapshot.models:  # the old server may have another model
            model = next(iter(snapshot.models))
        if model:
            await self._add_tool_call(snapshot, plan, model)
        return snapshot

    async def _add_tool_call(self, snapshot: RouterSnapshot, plan: Plan | None, model: str) -> None:
        """Send the plan's regression case as its gate did."""
        thinking = plan.checks.thinking if plan and plan.checks else ThinkingSettings()
        constants = plan.constants.members() if plan else {}
        runner = CheckRunner(self, model, thinking, constants)
        self._last_reply = b""
        make_call = functools.partial(preflight.regression, case=_tool_call_case(plan))
        check = await runner.run_check(GateOutcome("router"), "tool", make_call)
        failures = check.failures()
        snapshot.tool_call_problem = f"{failures[0].code}: {failures[0].message}" if failures else None
        snapshot.tool_call_reply = self._last_reply.decode(errors="replace")
        if runner.first_turn:
            snapshot.system_fingerprint = runner.first_turn.fingerprint
            snapshot.answered_by = runner.first_turn.model


def _tool_call_case(plan: Plan | None) -> GateCase:
    settings = plan.checks.preflight if plan and plan.checks else None
    if settings and settings.regression.tool:
        return settings.regression
    return prompts.REGRESSION
