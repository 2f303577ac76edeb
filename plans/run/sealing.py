"""Analyzes what a run left in its folder, says what happened, and seals it."""

from __future__ import annotations

from msgspec.structs import replace

from markertrace.analyzers.verdicts import sets
from markertrace.bundles import layout, replay, seal
from markertrace.bundles.manifest import Analysis, encode, names_in
from markertrace.bundles.replay import Verdicts
from markertrace.errors import MarkertraceError, Refused
from markertrace.format.anvil import ANVIL
from markertrace.plans.capture.anvil_excerpt import ranks_to_analyze
from markertrace.plans.recording.events import Phase, RunStopped
from markertrace.plans.recording.journal import Journal
from markertrace.plans.run.outcome import RunOutcome, outcome_of
from markertrace.plans.run.readme import readme
from markertrace.plans.run.reproduction import reproduction
from markertrace.plans.run.summary import restoration_lines
from markertrace.plans.servers.restoration import restoration_of
from markertrace.plans.spec.plan import Plan

#: What the sealing itself writes. Where a kill cut it short, these are removed and worked out again.
_DERIVED_FILES = (
    layout.SUMS,
    layout.MANIFEST,
    layout.README,
    layout.OUTCOME,
    layout.RESTORATION,
    layout.REPRODUCTION,
    layout.RECEIPT,
    layout.EXACT_RECEIPT,
    layout.PARTIAL,
)


def seal_run(plan: Plan, journal: Journal) -> RunOutcome:
    try:
        return _seal(plan, journal)
    except (OSError, MarkertraceError) as error:
        # With no bundle to read, this message is the only place that says whether the incumbent is back.
        lines = list(restoration_lines(restoration_of(journal))) if journal.mode == "swap" else []
        advice = f"Free some space, then: markertrace restore {journal.folder}"
        lines.append(f"{journal.folder} could not be sealed ({error}). {advice}")
        raise Refused("\n".join(lines)) from None


def _seal(plan: Plan, journal: Journal) -> RunOutcome:
    journal.record_after(Phase("seal"))
    journal.flush_deferred()
    for name in _DERIVED_FILES:
        (journal.folder / name).unlink(missing_ok=True)

    wanted = _analyses_for(plan, journal)
    receipts = _write_receipts(wanted, journal)
    analyses = [analysis for analysis in wanted if analysis.receipt in receipts]

    restoration = None
    if journal.mode == "swap":
        restoration = restoration_of(journal)
        journal.write_file(layout.RESTORATION, encode(restoration))
    outcome = outcome_of(plan, journal, receipts, restoration)
    journal.write_file(layout.OUTCOME, encode(outcome))
    if outcome.sweep and outcome.sweep.hunt and outcome.sweep.hit:
        hit = next(request for request in outcome.requests if request.name == outcome.sweep.hit)
        journal.write_file(layout.REPRODUCTION, reproduction(plan, outcome.sweep.hunt, hit, journal))
    journal.write_file(layout.README, readme(outcome, analyses).encode())

    roles = {name: layout.role_of(name) for name in names_in(journal.folder)}
    seal.seal(journal.folder, roles, outcome.labels, analyses)
    return outcome


def _analyses_for(plan: Plan, journal: Journal) -> list[Analysis]:
    """The plan's own analysis, and for marker-trace/v1 also one under that format's usual rules."""
    candidate = journal.candidate
    if not journal.analyzable() or candidate.format is None:
        return []
    for name in (layout.TRACE_LOG, layout.STARTUP_LOG):
        if not (journal.folder / name).exists():
            journal.write_file(name, b"")  # so that the receipt says what is missing
    # A response is lost if the disk was full, and then the run was killed.
    requests = [each for each in journal.analyzable() if (journal.folder / each.response_file).exists()]
    if not requests:
        return []
    own = Analysis(
        receipt=layout.RECEIPT,
        rules=plan.rules,
        planned_rules=plan.rules,
        logs=[layout.TRACE_LOG],
        startup_logs=[layout.STARTUP_LOG],
        responses=[each.response_file for each in requests],
        requests=[each.request_file for each in requests],
        ranks=ranks_to_analyze(candidate, (journal.folder / layout.TRACE_LOG).read_bytes()),
    )
    if candidate.format == ANVIL and plan.rules != sets.EXACT_1.name:
        return [own, replace(own, receipt=layout.EXACT_RECEIPT, rules=sets.EXACT_1.name)]
    return [own]


def _write_receipts(analyses: list[Analysis], journal: Journal) -> dict[str, Verdicts]:
    """Run the analyses until one cannot run. Returns what each receipt says, by its file's name."""
    receipts = {}
    for analysis in analyses:
        try:
            receipt = replay.receipt_of(journal.folder, analysis)
        except MarkertraceError as error:
            journal.record_before(RunStopped("analysis_failed", str(error)))
            break
        journal.write_file(analysis.receipt, receipt)
        receipts[analysis.receipt] = replay.verdicts_in(receipt)
    return receipts
