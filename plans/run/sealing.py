"""Analyzes what a run left in its folder, says what happened, and seals it."""

from __future__ import annotations

from collections.abc import Iterator

from markertrace.analyzers.verdicts import sets
from markertrace.bundles import manifest, replay, seal
from markertrace.bundles.layout import JOURNAL, MANIFEST, README, SUMS
from markertrace.bundles.manifest import Analysis, encode
from markertrace.errors import MarkertraceError, Refused
from markertrace.format.anvil import ANVIL
from markertrace.plans.capture.anvil_excerpt import ranks_in
from markertrace.plans.capture.follower import SERVER_LOG, STARTUP_LOG, TRACE_LOG, analyzable
from markertrace.plans.recording.events import Begun, Phase, Seen, Stopped
from markertrace.plans.recording.journal import PARTIAL, Journal
from markertrace.plans.run.outcome import Outcome, outcome_of
from markertrace.plans.run.summary import readme, restoration_lines
from markertrace.plans.servers.incumbent import restoration_of
from markertrace.plans.spec.plan import Plan

PLAN, LOCK, SITE, SWAP = "plan.toml", "plan.lock", "site.json", "swap.toml"
BUILD, ATTESTATION = "build.json", "attestation.json"
OUTCOME, RESTORATION = "run.json", "restoration.json"
RECEIPT, EXACT_RECEIPT = "receipts/receipt.json", "receipts/receipt-exact-1.json"
_ROLES = {
    PLAN: "plan",
    LOCK: "lock",
    SITE: "site",
    SWAP: "swap",
    BUILD: "build",
    ATTESTATION: "attestation",
    JOURNAL: "journal",
    OUTCOME: "outcome",
    RESTORATION: "restoration",
    TRACE_LOG: "log",
    STARTUP_LOG: "startup-log",
    SERVER_LOG: "server-log",
    README: "readme",
}
_FOLDER_ROLES = {f"{role}s": role for role in ("request", "response", "receipt", "smoke", "swap")}
#: Worked out from the rest. Where a kill cut the sealing short, they are worked out again.
_DERIVED = (SUMS, MANIFEST, README, OUTCOME, RESTORATION, RECEIPT, EXACT_RECEIPT, PARTIAL)


def close(plan: Plan, journal: Journal) -> Outcome:
    try:
        return _close(plan, journal)
    except (OSError, MarkertraceError) as error:
        swapped = journal.all(Begun)[0].mode == "swap"
        raise Refused(
            "".join(f"{line}\n" for line in (restoration_lines(restoration_of(journal)) if swapped else ()))
            + f"{journal.folder} could not be sealed ({error}). "
            f"Free some space, then: markertrace restore {journal.folder}"
        ) from None


def _close(plan: Plan, journal: Journal) -> Outcome:
    folder = journal.folder
    journal.note(Phase("seal"))
    journal.settle()
    for name in _DERIVED:
        (folder / name).unlink(missing_ok=True)
    analyses, receipts = [], {}
    for analysis in _analyses(plan, journal):
        try:
            receipt = replay.receipt_of(folder, analysis)
        except MarkertraceError as error:
            journal.commit(Stopped("analysis_failed", str(error)))
            break
        journal.write(analysis.receipt, receipt)
        analyses.append(analysis)
        receipts[analysis.receipt] = replay.verdicts_in(receipt)
    restoration = restoration_of(journal) if journal.all(Begun)[0].mode == "swap" else None
    outcome = outcome_of(plan, journal, receipts, restoration)
    if restoration:
        journal.write(RESTORATION, encode(restoration))
    journal.write(OUTCOME, encode(outcome))
    journal.write(README, readme(outcome, analyses).encode())
    seal.seal(folder, {name: role_of(name) for name in manifest.names_in(folder)}, outcome.labels, analyses)
    return outcome


def role_of(name: str) -> str:
    return _ROLES.get(name) or _FOLDER_ROLES.get(name.partition("/")[0], "other")


def _analyses(plan: Plan, journal: Journal) -> Iterator[Analysis]:
    pairs = analyzable(journal)
    seen = next(iter(journal.all(Seen)), None)
    if not pairs or seen is None or seen.format is None:
        return
    for name in (TRACE_LOG, STARTUP_LOG):
        if not (journal.folder / name).exists():
            journal.write(name, b"")  # so that the receipt says what is missing
    pairs = [(sending, replied) for sending, replied in pairs if (journal.folder / str(replied.file)).exists()]
    files = [TRACE_LOG], [STARTUP_LOG], [str(each.file) for _, each in pairs], [each.file for each, _ in pairs]
    ranks = ranks_in((journal.folder / TRACE_LOG).read_bytes(), seen.ranks) if seen.format == ANVIL else None
    if pairs:
        yield Analysis(RECEIPT, plan.rules, plan.rules, *files, ranks)
    if pairs and seen.format == ANVIL and plan.rules != sets.EXACT_1.name:
        yield Analysis(EXACT_RECEIPT, sets.EXACT_1.name, plan.rules, *files, ranks)
