"""Says whether a build can be traced, and which shipped fixes fit it."""

from __future__ import annotations

from dataclasses import dataclass, field

from markertrace.errors import Refused
from markertrace.runtime_patches.patches import identify
from markertrace.runtime_patches.patches.catalog import fixes
from markertrace.runtime_patches.patches.compose import fitting_pin
from markertrace.runtime_patches.patches.targets import Target


@dataclass(frozen=True)
class Check:
    schema: str = field(default="markertrace-check/1", init=False)
    status: str
    location: str
    version: str
    build: identify.Build | None
    differences: tuple[identify.Difference, ...]
    fixes: dict[str, str]
    reason: str | None


def check(target: Target) -> Check:
    build, reason = None, None
    try:
        build = identify.identify_files(target.read)
    except Refused as error:
        reason = str(error)
    states = {}
    for fix in fixes():
        pin = fitting_pin(fix, target.read)
        if build and fix.name in build.patches:
            states[fix.name] = "applied"
        else:
            states[fix.name] = "does not fit" if pin is None else "fits" if pin.needed else "not needed"
    differences = identify.compare(target.read).differences
    return Check(
        "traceable" if build else "refused", target.location, target.version, build, differences, states, reason
    )
