"""Checks the candidate before anything is sent, and again afterwards. What cannot be verified is recorded as that."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from markertrace.analyzers.logs import ServerStart
from markertrace.format.anvil import ANVIL
from markertrace.plans.api import endpoint
from markertrace.plans.api.client import Client
from markertrace.plans.api.keys import KEY_VARIABLES
from markertrace.plans.capture.follower import Trail
from markertrace.plans.capture.logfiles import READ_S
from markertrace.plans.recording.commands import run_command
from markertrace.plans.recording.events import Check, Seen, Status
from markertrace.plans.recording.journal import Journal
from markertrace.plans.recording.sender import Halt
from markertrace.plans.spec.plan import Plan
from markertrace.plans.spec.site import Site
from markertrace.runtime_patches.image.build_record import Attestation
from markertrace.runtime_patches.patches.catalog import Patch
from markertrace.runtime_patches.patches.manifests import SourcePatch

#: The gauges trail the engine by a step or two.
SETTLE_S = 2.0
#: For each question to a candidate that has failed a request, so that a dead one does not hold up the restoration.
AFTER_FAILURE_ASK_S = 2.0
#: As in a Hugging Face cache path, a command line, or `docker inspect`'s list of arguments.
_REVISION = re.compile(r"""(?:/snapshots/|(?<![\w-])--revision[="',\s]+)(\w[\w.-]*)""")


@dataclass
class Inspector:
    plan: Plan
    site: Site
    client: Client
    trail: Trail
    journal: Journal
    patches: Sequence[Patch] = ()
    attestation: Attestation | None = None
    #: On the CPU server, which has no CUDA, no image and no model revision.
    rehearsal: bool = False
    _printed: str = field(default="", init=False)
    _first: tuple[Seen, tuple[str | None, int]] | None = field(default=None, init=False)

    async def before(self) -> Seen:
        """Raises Halt if a gate fails."""
        await self._require_an_answer()
        start = await self.trail.newest_start() if self.trail.exists else None
        model, model_check = await self._model()
        seen = _seen(start, model, await self._images())
        seen.revision = seen.revision or await self._stated_revision()
        if seen.format == ANVIL:
            seen.ranks = self.plan.candidate.tp or seen.ranks
        self._first = seen, self._which(start)
        self.journal.note(seen)
        checks = [model_check, *self._receipts(start), *self._fixed(seen, start), *self._attested(seen)]
        if self.plan.gates.idle:
            checks.append(await self._idle())
        for check in checks:
            self.journal.note(check)
        if failed := [check for check in checks if check.status == "failed"]:
            raise Halt("gate_failed", f"Nothing was sent. {' '.join(check.detail for check in failed)}")
        return seen

    async def again(self, after_failure: bool) -> None:
        assert self._first is not None
        seconds, log_s = (AFTER_FAILURE_ASK_S,) * 2 if after_failure else (endpoint.ASK_S, READ_S)
        first, engine = self._first
        if problem := await endpoint.unready(self.client, seconds):
            self.journal.note(Check("alive afterwards", "failed", f"The candidate is no longer ready: {problem}"))
            return
        start = await self.trail.newest_start(log_s) if self.trail.exists else None
        served = await endpoint.models(self.client, seconds)
        changes = {
            "it restarted": self._which(start) != engine,
            "its image changed": await self._images() != first.images,
            "it no longer serves the model": bool(served and first.model and first.model not in served),
        }
        change = next((text for text, happened in changes.items() if happened), None)
        detail = f"The candidate is not the one inspected: {change}." if change else "The candidate is unchanged."
        self.journal.note(Check("same afterwards", "failed" if change else "passed", detail))
        if self.plan.gates.idle and (idle := await self._idle(seconds)).status == "failed":
            self.journal.note(Check("idle afterwards", "unverified", f"The run may not have been alone. {idle.detail}"))

    def _which(self, start: ServerStart | None) -> tuple[str | None, int]:
        """marker-trace/v1 does not name its starts, but each writes one more receipt."""
        return start.engine if start else None, self.trail.excerpt.v1.receipts

    async def _require_an_answer(self) -> None:
        if (await self.client.get("/v1/models", endpoint.ASK_S)).status in endpoint.KEY_REFUSED:
            raise Halt("unauthorized", f"The server refused the API key. Put the right one in {KEY_VARIABLES[0]}.")
        if problem := await endpoint.unready(self.client):
            raise Halt("not_ready", f"{self.client.url} is not ready ({problem}). Check the address and the server.")

    async def _model(self) -> tuple[str | None, Check]:
        served, wanted = await endpoint.models(self.client), self.site.model
        if served is None:
            return wanted, Check("model", "unverified", "The server does not list its models.")
        names = ", ".join(served) or "no model"
        if wanted:
            if wanted in served:
                return wanted, Check("model", "passed", f"It serves {wanted}.")
            return wanted, Check("model", "failed", f"The server has {names}, not {wanted}. Check --model.")
        if len(served) == 1:
            return names, Check(
                "model", "unverified", f"No --model was given, so the only one served, {names}, was used."
            )
        return None, Check("model", "failed", f"The server has {names}. Choose one with --model.")

    async def _images(self) -> list[str]:
        if not self.site.image_command:
            return []
        ran = await run_command("image", self.site.image_command, 60, Path(self.site.folder))
        digests = [] if ran.problem else sorted(set(re.findall(r"sha256:[0-9a-f]{64}", ran.command_output)))
        if not digests:
            self.journal.note(ran)
            raise Halt("image_unknown", f"The image command {ran.problem or 'printed no sha256: digest'}. Check it.")
        self._printed = ran.command_output
        return digests

    async def _stated_revision(self) -> str | None:
        """Without a trace: the one revision that the served weights' path and the image command name."""
        roots = (await endpoint.models(self.client) or {}).values()
        stated = set(_REVISION.findall("\n".join([*roots, self._printed])))
        return stated.pop() if len(stated) == 1 else None

    async def _idle(self, seconds: float = endpoint.ASK_S) -> Check:
        load = None

        async def busy() -> str | None:
            nonlocal load
            load = await endpoint.engine_load(self.client, seconds)
            return ", ".join(f"{count} {state}" for state, count in (load or {}).items() if count) or None

        if problem := await endpoint.until(busy, SETTLE_S):
            return Check("idle", "failed", f"The engine has requests ({problem}). Drain it first.")
        if load is None:
            return Check("idle", "unverified", "The server has no vLLM request gauges at /metrics.")
        return Check("idle", "passed", "No request was running or waiting.")

    def _receipts(self, start: ServerStart | None) -> Iterator[Check]:
        gate = self.plan.gates.selftest
        if start is None:
            if gate != "none":
                advice = "Start the server with `markertrace serve`, or add its start-up log with --startup-logs."
                yield Check("selftest", "failed", f"The log has no selftest receipt. {advice}")
        elif start.reasons:
            yield Check("selftest", "failed", "; ".join(f"{each.code}: {each.message}" for each in start.reasons))
        elif gate != "cuda" or start.selftest_device == "cuda":
            yield Check("selftest", "passed", f"The selftest passed on {start.selftest_device}.")
        elif self.rehearsal:
            yield Check("selftest", "waived", "The plan requires CUDA. This selftest ran in Triton's interpreter.")
        else:
            advice = "Run it on a GPU server, or try the plan with --rehearse."
            yield Check("selftest", "failed", f"The plan requires a CUDA receipt, and this one is a CPU's. {advice}")

    def _fixed(self, seen: Seen, start: ServerStart | None) -> Iterator[Check]:
        fixed = self.plan.candidate
        image = fixed.digest if fixed.digest in seen.images else ", ".join(seen.images) or None
        yield self._compare("image", fixed.digest, image, "give --image-command")
        yield self._compare("revision", fixed.revision, seen.revision, "the log does not state it")
        for name in ("tp", "dcp", "drafts"):
            yield self._compare(name, getattr(fixed, name), seen.topology.get(name), "the log does not state it")
        yield from (self._patch(patch, start) for patch in self.patches)

    def _compare(self, name: str, fixed: object, found: object, why_unknown: str) -> Check:
        if found is None:
            status: Status = "waived" if self.rehearsal else "unverified"
            why = "the CPU server has none" if self.rehearsal else why_unknown
            return Check(name, status, f"{f'The plan fixes {fixed}. ' if fixed is not None else ''}Not seen: {why}.")
        if fixed in (None, found):
            return Check(name, "passed", f"It is {found}{', which the plan leaves open' if fixed is None else ''}.")
        status = "waived" if self.rehearsal else "failed"
        return Check(name, status, f"The plan fixes {name} at {fixed}, and the candidate has {found}.")

    def _patch(self, patch: Patch, start: ServerStart | None) -> Check:
        name, header = f"patch {patch.name}", start.header if start else None
        if not header:
            return Check(name, "unverified", "The log has no header that lists patches.")
        if patch.name in header.build.patches or not isinstance(patch, SourcePatch):  # the tracer wrote the header
            return Check(name, "passed", "The header shows it.")
        if {*header.build.releases} & {release for pin in patch.pins if not pin.needed for release in pin.releases}:
            return Check(name, "passed", "This vLLM does not need it.")
        return Check(name, "waived" if self.rehearsal else "failed", f"The candidate lacks the patch {patch.name}.")

    def _attested(self, seen: Seen) -> Iterator[Check]:
        if (attestation := self.attestation) is None:
            return
        digest = attestation.image.digest
        if seen.images and digest not in seen.images:
            yield Check("attestation", "failed", f"The attestation is for another image, {digest}.")
        elif not seen.images:
            yield Check("attestation", "unverified", "It passed, but nothing shows that its image is the one serving.")
        else:
            yield Check("attestation", "passed", f"It passed for {digest}.")


def _seen(start: ServerStart | None, model: str | None, images: list[str]) -> Seen:
    if start is None:
        return Seen(model, images)
    stated: dict[str, object] = {}
    if header := start.header:
        stated = {"revision": header.revision, "detail": header.detail, "topology": header.topology}
        stated |= {"patches": header.build.patches, "overlay": header.build.overlay}
    facts = {"model": model, "images": images, "format": start.format, "ranks": len(start.ranks)}
    return msgspec.convert(facts | stated | {"selftest": start.selftest_device}, Seen)
