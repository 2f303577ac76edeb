"""Inspects the candidate before anything is sent, and again afterwards."""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from markertrace.analyzers.logs import ServerStart
from markertrace.plans.api import endpoint
from markertrace.plans.api.client import Client
from markertrace.plans.api.keys import KEY_ADVICE
from markertrace.plans.capture.follower import LogFollower
from markertrace.plans.capture.logfiles import READ_S
from markertrace.plans.recording.commands import run_query
from markertrace.plans.recording.events import CandidateFacts, Check
from markertrace.plans.recording.halt import Halt
from markertrace.plans.recording.journal import Journal
from markertrace.plans.servers.requirements import Requirements
from markertrace.plans.spec.plan import DIGEST

#: How long the request gauges get to reach zero. They trail the engine by a step or two.
SETTLE_S = 2.0
#: For each query after a failed request, so that a dead candidate does not hold up the restoration.
AFTER_FAILURE_QUERY_S = 2.0
IMAGE_COMMAND_S = 60
#: As in a Hugging Face cache path, a command line, or `docker inspect`'s list of arguments.
_REVISION = re.compile(r"""(?:/snapshots/|(?<![\w-])--revision[="',\s]+)(\w[\w.-]*)""")


@dataclass(frozen=True)
class Inspection:
    """What the first inspection found, and the second must find again."""

    facts: CandidateFacts
    start_identity: Hashable


@dataclass(frozen=True)
class Inspector:
    requirements: Requirements
    client: Client
    follower: LogFollower
    journal: Journal

    async def inspect(self) -> Inspection:
        """Record the candidate's facts and checks. Raises Halt if a check fails."""
        await self._require_an_answer()
        start = await self.follower.newest_start()
        model, model_check = _choose_model(await endpoint.served_models(self.client), self.follower.site.model)
        image_output = await self._run_image_command()
        facts = self._facts(start, model, _digests(image_output))
        facts.revision = facts.revision or await self._revision_without_a_trace(image_output)
        self.journal.record_after(facts)

        checks = [model_check, *self.requirements.check(facts, start)]
        if self.requirements.plan.gates.idle:
            checks.append(await self._check_idle(endpoint.QUERY_S))
        for check in checks:
            self.journal.record_after(check)
        if failures := [check.detail for check in checks if check.failed]:
            raise Halt("gate_failed", f"Nothing was sent. {' '.join(failures)}")
        return Inspection(facts, self.follower.identity_of(start))

    async def inspect_again(self, first: Inspection, after_failure: bool) -> None:
        """Record whether the candidate is still the one that was inspected."""
        query_s = AFTER_FAILURE_QUERY_S if after_failure else endpoint.QUERY_S
        read_s = AFTER_FAILURE_QUERY_S if after_failure else READ_S
        if problem := await endpoint.readiness_problem(self.client, query_s):
            detail = f"The candidate is no longer ready: {problem}"
            self.journal.record_after(Check("alive afterwards", "failed", detail))
            return
        if change := await self._change_since(first, query_s, read_s):
            detail = f"The candidate is not the one inspected: {change}."
            self.journal.record_after(Check("same afterwards", "failed", detail))
        else:
            self.journal.record_after(Check("same afterwards", "passed", "The candidate is unchanged."))
        if self.requirements.plan.gates.idle and (idle := await self._check_idle(query_s)).failed:
            detail = f"The run may not have been alone. {idle.detail}"
            self.journal.record_after(Check("idle afterwards", "unverified", detail))

    async def _change_since(self, first: Inspection, query_s: float, read_s: float) -> str | None:
        start = await self.follower.newest_start(read_s)
        served = await endpoint.served_models(self.client, query_s)
        images = _digests(await self._run_image_command())
        if self.follower.identity_of(start) != first.start_identity:
            return "it restarted"
        if images != first.facts.images:
            return "its image changed"
        if served and first.facts.model and first.facts.model not in served:
            return "it no longer serves the model"
        return None

    async def _require_an_answer(self) -> None:
        if await endpoint.refuses_key(self.client):
            raise Halt("unauthorized", f"The server refused the API key. {KEY_ADVICE}")
        if problem := await endpoint.readiness_problem(self.client):
            raise Halt("not_ready", f"{self.client.url} is not ready ({problem}). Check the address and the server.")

    async def _run_image_command(self) -> str:
        """What it printed, which has a digest. It is empty if the site has no such command."""
        site = self.follower.site
        if not site.image_command:
            return ""
        result = await run_query("image", site.image_command, IMAGE_COMMAND_S, Path(site.folder))
        if result.problem or not _digests(result.command_output):
            self.journal.record_after(result)
            problem = result.problem or "printed no sha256: digest"
            raise Halt("image_unknown", f"The image command {problem}. Check it.")
        return result.command_output

    def _facts(self, start: ServerStart | None, model: str | None, images: list[str]) -> CandidateFacts:
        if start is None:
            return CandidateFacts(model, images)
        facts = CandidateFacts(model, images, start.format, len(start.ranks), start.selftest_device)
        header = start.header
        if header is None:  # as in marker-trace/v1, where only the plan can say how many ranks there are
            facts.ranks = self.requirements.plan.candidate.tp or facts.ranks
            return facts
        stated = {
            "revision": header.revision,
            "topology": header.topology,
            "patches": header.build.patches,
            "overlay": header.build.overlay,
            "detail": header.detail,
        }
        # The analyzer does not check the types of all these, and the journal must stay readable.
        return msgspec.convert(msgspec.to_builtins(facts) | stated, CandidateFacts)

    async def _revision_without_a_trace(self, image_output: str) -> str | None:
        """The revision in the served weights' path and the image command's output, if they name just one."""
        models = await endpoint.served_models(self.client) or {}
        named = set(_REVISION.findall("\n".join([*models.values(), image_output])))
        return named.pop() if len(named) == 1 else None

    async def _check_idle(self, query_s: float) -> Check:
        load = None

        async def requests_in_engine() -> str | None:
            nonlocal load
            load = await endpoint.engine_load(self.client, query_s)
            if load is None:
                return None
            return ", ".join(f"{count} {state}" for state, count in load.items() if count)

        if requests := await endpoint.poll(requests_in_engine, SETTLE_S):
            return Check("idle", "failed", f"The engine has requests ({requests}). Drain it first.")
        if load is None:
            return Check("idle", "unverified", "The server has no vLLM request gauges at /metrics.")
        return Check("idle", "passed", "No request was running or waiting.")


def _choose_model(served: dict[str, str] | None, wanted: str | None) -> tuple[str | None, Check]:
    if served is None:
        return wanted, Check("model", "unverified", "The server does not list its models.")
    names = ", ".join(served) or "no model"
    if wanted and wanted in served:
        return wanted, Check("model", "passed", f"It serves {wanted}.")
    if wanted:
        return wanted, Check("model", "failed", f"The server has {names}, not {wanted}. Check --model.")
    if len(served) == 1:
        return names, Check("model", "unverified", f"No --model was given, so the only one served, {names}, was used.")
    return None, Check("model", "failed", f"The server has {names}. Choose one with --model.")


def _digests(text: str) -> list[str]:
    return sorted(set(DIGEST.findall(text)))
