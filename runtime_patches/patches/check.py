"""Says whether a build can be traced, and which shipped fixes fit it."""

from __future__ import annotations

from dataclasses import dataclass, field

from markertrace.errors import Refused
from markertrace.runtime_patches.builds.comparison import Difference, compare
from markertrace.runtime_patches.patches import identify
from markertrace.runtime_patches.patches.catalog import earlier_versions, fixes
from markertrace.runtime_patches.patches.compose import fitting_pin
from markertrace.runtime_patches.patches.manifests import SourcePatch
from markertrace.runtime_patches.patches.targets import Target


@dataclass(frozen=True)
class BuildCheck:
    """What `patch check --json` prints."""

    schema: str = field(default="markertrace-check/1", init=False)
    status: str
    location: str
    version: str
    build: identify.IdentifiedBuild | None
    differences: tuple[Difference, ...]
    fixes: dict[str, str]
    reason: str | None


def check(target: Target) -> BuildCheck:
    build, reason = None, None
    try:
        build = identify.identify_files(target.read)
    except Refused as error:
        reason = str(error)
    return BuildCheck(
        status="traceable" if build else "refused",
        location=target.location,
        version=target.version,
        build=build,
        differences=compare(target.read).differences,
        fixes={fix.name: _state_of(fix, target, build) for fix in fixes()},
        reason=reason,
    )


def _state_of(fix: SourcePatch, target: Target, build: identify.IdentifiedBuild | None) -> str:
    pins = (fitting_pin(version, target.read) for version in (fix, *earlier_versions(fix.name)))
    pin = next(filter(None, pins), None)
    if build and fix.name in build.patches:
        return "applied"
    if pin is None:
        return "does not fit"
    return "fits" if pin.needed else "not needed"
