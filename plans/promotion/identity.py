"""Judges from snapshots which server the router sends to. It runs nothing and asks nobody.

There are two witnesses. The site's identity command knows digests and revisions, but may read a file that the router
has not loaded. The router's replies cannot be mistaken so, but two servers' replies may look alike.
"""

from __future__ import annotations

from dataclasses import dataclass

from markertrace.plans.api.keys import Redactor
from markertrace.plans.promotion.evidence import Evidence
from markertrace.plans.promotion.router import RouterSnapshot
from markertrace.plans.promotion.switch import Switch
from markertrace.plans.recording.events import Check, CommandResult
from markertrace.plans.spec.plan import DIGEST

_COMMAND_ALONE = "The two servers' replies look alike, so this rests on the identity command alone."


@dataclass(frozen=True)
class CandidateIdentity:
    """How to know the candidate behind the router."""

    switch: Switch
    #: None if the bundle does not verify, which does not bar a rollback.
    evidence: Evidence | None
    redactor: Redactor

    @property
    def qualified_model(self) -> str | None:
        return self.evidence.candidate.model if self.evidence else None

    @property
    def qualified_fingerprint(self) -> str:
        return self.evidence.fingerprint if self.evidence else ""

    @property
    def model(self) -> str | None:
        """The name that clients ask the router for."""
        return self.switch.model or self.qualified_model

    def seems_to_serve_already(self, before: RouterSnapshot) -> bool:
        # The same image with other flags is a real change, which the fingerprint can confirm.
        has_other_flags = _known_to_differ(before.system_fingerprint, self.qualified_fingerprint)
        return before.identity_prints_candidate(self.switch) and not has_other_flags

    def check_after_switch(self, before: RouterSnapshot, now: RouterSnapshot) -> Check:
        if problem := self._why_not_the_candidate(now):
            return _failed(problem)
        if _known_to_differ(now.system_fingerprint, self.qualified_fingerprint):
            found = (
                f"Replies have the system_fingerprint {now.system_fingerprint}, "
                f"and {self.qualified_fingerprint} was qualified"
            )
            # A fingerprint also covers flags that may rightly differ, so only the old server's own is taken as proof.
            if now.system_fingerprint == before.system_fingerprint:
                return _failed(f"{found}: the router still sends to the old server.")
            return _passed(f"{found}: check that the server's flags are the same.")
        return _passed() if _replies_differ(before, now) else _passed(_COMMAND_ALONE)

    def check_after_rollback(
        self, before: RouterSnapshot | None, switched: RouterSnapshot | None, now: RouterSnapshot
    ) -> Check:
        if before is None:
            if now.identity.problem or now.identity_prints_candidate(self.switch):
                return _failed("The identity command does not show that the candidate is gone.")
            return _passed()
        if now.identity.problem or not self._print_the_same(before.identity, now.identity):
            return _failed("The identity command does not print what it did before the switch.")
        if before.models and now.models != before.models:
            return _failed(f"The router lists {now.models}, and before the switch {before.models}.")
        fingerprint = now.system_fingerprint
        is_the_candidates = fingerprint and switched and fingerprint == switched.system_fingerprint
        if is_the_candidates and fingerprint != before.system_fingerprint:
            return _failed("By its replies' system_fingerprint, the router still sends to the candidate.")
        return _passed() if self.replies_show_it_gone(switched, now) else _passed(_COMMAND_ALONE)

    def replies_show_it_gone(self, switched: RouterSnapshot | None, now: RouterSnapshot) -> bool:
        """They are compared with the candidate's own through the router, or else with those that were qualified."""
        if switched and switched.answered_by:
            return _replies_differ(switched, now)
        if self.evidence is None:
            return False
        model_is_gone = bool(now.models) and self.model not in now.models
        return model_is_gone or _known_to_differ(now.system_fingerprint, self.qualified_fingerprint)

    def successor(self, before: RouterSnapshot | None, identity_now: CommandResult) -> str | None:
        """The digest of an image that serves now, and is neither the candidate nor what served before it."""
        if identity_now.problem:
            return None
        serving = set(DIGEST.findall(identity_now.command_output))
        known = {self.switch.digest}
        if before:
            known.update(DIGEST.findall(before.identity.command_output))
        return min(serving) if serving and serving.isdisjoint(known) else None

    def _print_the_same(self, earlier: CommandResult, now: CommandResult) -> bool:
        """The earlier output may come from a record, which has a placeholder for the key."""
        return now.redacted(self.redactor).printed_the_same_as(earlier.redacted(self.redactor))

    def _why_not_the_candidate(self, now: RouterSnapshot) -> str | None:
        if now.identity.problem:
            return f"The identity command {now.identity.problem}."
        if absent := [word for word in (self.switch.digest, self.switch.revision) if not now.identity_prints(word)]:
            return f"The identity command does not print {' or '.join(absent)}."
        if self.model not in now.models:
            return f"The router lists {', '.join(now.models) or 'no model'}, not {self.model}."
        if now.answered_by and now.answered_by not in (self.model, self.qualified_model):
            return f"A request for {self.model} was answered by {now.answered_by}."
        return None


def _known_to_differ(one: object, other: object) -> bool:
    """An empty value is one that the server did not state."""
    return bool(one and other and one != other)


def _replies_differ(one: RouterSnapshot, other: RouterSnapshot) -> bool:
    return (
        _known_to_differ(one.models, other.models)
        or _known_to_differ(one.system_fingerprint, other.system_fingerprint)
        or _known_to_differ(one.answered_by, other.answered_by)
    )


def _passed(detail: str = "") -> Check:
    return Check("identity", "passed", detail)


def _failed(problem: str) -> Check:
    return Check("identity", "failed", problem)
