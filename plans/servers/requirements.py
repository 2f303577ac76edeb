"""Compares what was learnt of a candidate with what its plan requires. It runs nothing and asks nobody."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from markertrace.analyzers.logs import ServerStart
from markertrace.format.header import MARKERS_ONLY, ROCM, Build
from markertrace.plans.recording.events import CandidateFacts, Check, CheckStatus
from markertrace.plans.spec.plan import Plan
from markertrace.runtime_patches.image.build_record import Attestation
from markertrace.runtime_patches.patches.catalog import Patch
from markertrace.runtime_patches.patches.manifests import SourcePatch

_NOT_IN_LOG = "the log does not state it"
_MARKERS_ONLY = (
    "The server has MARKERTRACE_TOKENS=markers, so its log lacks the token ids that a plan compares with each "
    "response. Run the plan on a server that was started without that setting."
)


@dataclass(frozen=True)
class Requirements:
    plan: Plan
    patches: Sequence[Patch]
    attestation: Attestation | None
    #: The CPU server has no CUDA, no image and no model revision, so what it cannot meet is waived.
    on_cpu_server: bool

    def check(self, facts: CandidateFacts, start: ServerStart | None) -> Iterator[Check]:
        """What cannot be verified is reported as that, and does not fail."""
        fixed = self.plan.candidate
        if start or self.plan.gates.selftest != "none":
            yield self._check_selftest(start)
        if start and start.header and start.header.tokens == MARKERS_ONLY:
            yield Check("token ids", "failed", _MARKERS_ONLY)
        # An image command may print several digests of one image.
        image = fixed.digest if fixed.digest in facts.images else ", ".join(facts.images)
        yield self._compare("image", fixed.digest, image or None, "give --image-command")
        yield self._compare("revision", fixed.revision, facts.revision, _NOT_IN_LOG)
        for name, size in (("tp", fixed.tp), ("dcp", fixed.dcp), ("drafts", fixed.drafts)):
            yield self._compare(name, size, facts.topology.get(name), _NOT_IN_LOG)
        for patch in self.patches:
            yield self._check_patch(patch, start)
        if self.attestation:
            yield _check_attestation(self.attestation, facts)

    @property
    def _when_unmet(self) -> CheckStatus:
        return "waived" if self.on_cpu_server else "failed"

    def _check_selftest(self, start: ServerStart | None) -> Check:
        if start is None:
            advice = "Start the server with `markertrace serve`, or add its start-up log with --startup-logs."
            return Check("selftest", "failed", f"The log has no selftest receipt. {advice}")
        if start.reasons:
            return Check("selftest", "failed", "; ".join(f"{each.code}: {each.message}" for each in start.reasons))
        if self.plan.gates.selftest != "cuda" or start.selftest_device == "cuda":
            return Check("selftest", "passed", f"The selftest passed on {start.selftest_device}.")
        if self.on_cpu_server:
            return Check("selftest", "waived", "The plan requires CUDA. This selftest ran in Triton's interpreter.")
        if start.selftest_device == ROCM:
            found = 'from ROCm. Run it on CUDA, or set gates.selftest = "any" in the plan.'
        else:
            found = "a CPU's. Run it on a GPU server, or try the plan with --rehearse."
        return Check("selftest", "failed", f"The plan requires a CUDA receipt, and this one is {found}")

    def _compare(self, name: str, fixed: object, found: object, why_unknown: str) -> Check:
        if found is None:
            required = "" if fixed is None else f"The plan fixes {fixed}. "
            if self.on_cpu_server:
                return Check(name, "waived", f"{required}Not seen: the CPU server has none.")
            return Check(name, "unverified", f"{required}Not seen: {why_unknown}.")
        if fixed is None:
            return Check(name, "passed", f"It is {found}, which the plan leaves open.")
        if fixed == found:
            return Check(name, "passed", f"It is {found}.")
        return Check(name, self._when_unmet, f"The plan fixes {name} at {fixed}, and the candidate has {found}.")

    def _check_patch(self, patch: Patch, start: ServerStart | None) -> Check:
        name = f"patch {patch.name}"
        header = start.header if start else None
        if header is None:
            return Check(name, "unverified", "The log has no header that lists patches.")
        # The one patch that is no SourcePatch is the tracer, which wrote the header.
        if patch.name in header.build.patches or not isinstance(patch, SourcePatch):
            return Check(name, "passed", "The header shows it.")
        if _does_without(header.build, patch):
            return Check(name, "passed", "This vLLM does not need it.")
        return Check(name, self._when_unmet, f"The candidate lacks the patch {patch.name}.")


def _does_without(build: Build, patch: SourcePatch) -> bool:
    """Releases with the same hooked functions can differ in a patch's files, so the files' hashes come first."""
    unaffected = [pin for pin in patch.pins if not pin.needed]
    if all(path in build.sources for path in patch.paths):
        for pin in patch.pins:
            if all(build.sources[path] == change.before for path, change in pin.files.items()):
                return not pin.needed
    return bool(build.releases) and set(build.releases) <= {release for pin in unaffected for release in pin.releases}


def _check_attestation(attestation: Attestation, facts: CandidateFacts) -> Check:
    digest = attestation.image.digest
    if not facts.images:
        return Check("attestation", "unverified", "It passed, but nothing shows that its image is the one serving.")
    if set(attestation.digests).isdisjoint(facts.images):
        advice = "If an archive was loaded into an engine, attest the id that the engine gave it."
        return Check("attestation", "failed", f"The attestation is for another image, {digest}. {advice}")
    return Check("attestation", "passed", f"It passed for {digest}.")
