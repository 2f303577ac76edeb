"""Says on which model runners a build can be traced, and which shipped fixes fit it."""

from __future__ import annotations

from dataclasses import dataclass, field

from markertrace.errors import Refused
from markertrace.runtime_patches.builds.comparison import Difference, compare, why_unrecognised
from markertrace.runtime_patches.builds.fingerprints import Sources
from markertrace.runtime_patches.builds.needs import FRONT_END, RUNNERS, live_groups, runners_with_a_budget
from markertrace.runtime_patches.patches import identify
from markertrace.runtime_patches.patches.catalog import earlier_versions, fixes
from markertrace.runtime_patches.patches.compose import fitting_pin
from markertrace.runtime_patches.patches.manifests import SourcePatch
from markertrace.runtime_patches.patches.targets import Target

TRACEABLE, REFUSED, NO_BUDGET, ABSENT = "traceable", "refused", "no budget", "absent"


@dataclass(frozen=True)
class RunnerCheck:
    """What a traced server would find at its start on one model runner."""

    status: str
    build: identify.IdentifiedBuild | None = None
    differences: tuple[Difference, ...] = ()
    reason: str | None = None
    #: Features that a traceable build must do without, each with the cause.
    without: dict[str, str] = field(default_factory=dict)
    #: Files that the build lacks, so that the fields which start-up reads from them could not be checked.
    unchecked: tuple[str, ...] = ()


@dataclass(frozen=True)
class BuildCheck:
    """What `patch check --json` prints. `status`, `build`, `differences` and `reason` are the main runner's."""

    schema: str = field(default="markertrace-check/1", init=False)
    status: str
    location: str
    version: str
    build: identify.IdentifiedBuild | None
    differences: tuple[Difference, ...]
    fixes: dict[str, str]
    reason: str | None
    runners: dict[str, RunnerCheck]


def check(target: Target) -> BuildCheck:
    sources = Sources(target.read)
    runners = {runner: _check_runner(sources, runner) for runner in RUNNERS}
    try:
        main = runners[identify.main_runner(target.read)]
    except Refused as error:
        main = RunnerCheck(REFUSED, reason=str(error))
    return BuildCheck(
        status=main.status,
        location=target.location,
        version=target.version,
        build=main.build,
        differences=main.differences,
        fixes={fix.name: _state_of(fix, target, main.build) for fix in fixes()},
        reason=main.reason,
        runners=runners,
    )


def _check_runner(sources: Sources, runner: str) -> RunnerCheck:
    needs = RUNNERS[runner]
    if runner not in runners_with_a_budget(sources.read):
        return RunnerCheck(NO_BUDGET if sources.has(needs.runner_file) else ABSENT)
    differences: tuple[Difference, ...] = ()
    try:
        differences = compare(sources, needs.tracing).differences
        build = identify.identify_sources(sources, runner)
    except Refused as error:
        return RunnerCheck(REFUSED, differences=differences, reason=str(error))
    causes = {
        "the server's record": why_unrecognised(FRONT_END, sources=sources),
        "live verdicts": why_unrecognised(*live_groups(sources.read, runner), sources=sources),
    }
    without = {feature: cause for feature, cause in causes.items() if cause}
    unchecked = tuple(file for file in needs.tracing.files if not sources.has(file))
    return RunnerCheck(TRACEABLE, build, differences, without=without, unchecked=unchecked)


def _state_of(fix: SourcePatch, target: Target, build: identify.IdentifiedBuild | None) -> str:
    pins = (fitting_pin(version, target.read) for version in (fix, *earlier_versions(fix.name)))
    pin = next(filter(None, pins), None)
    if build and fix.name in build.patches:
        return "applied"
    if pin is None:
        return "does not fit"
    return "fits" if pin.needed else "not needed"
