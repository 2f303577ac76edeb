"""Holds a build's hooked functions against those of the listed releases."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from markertrace.errors import Refused
from markertrace.runtime_patches.builds.files import Reader, installed_reader
from markertrace.runtime_patches.builds.fingerprints import hooked_functions
from markertrace.runtime_patches.builds.releases import HOOKS, Function, Hook, HookGroup, Release, listed


@dataclass(frozen=True)
class Difference:
    file: str
    function: str
    problem: str
    acceptable: bool

    def __str__(self) -> str:
        return f"{self.function} in {self.file} {self.problem}"


@dataclass(frozen=True)
class Comparison:
    releases: tuple[str, ...]
    #: From the nearest release.
    differences: tuple[Difference, ...]
    fingerprints: Mapping[str, str]

    @property
    def acceptable(self) -> bool:
        return all(difference.acceptable for difference in self.differences)


def compare(read: Reader, hooks: Sequence[Hook] = HOOKS) -> Comparison:
    """Which releases have these functions just as the build has them, and how it differs from the nearest."""
    found = hooked_functions(read, hooks)
    by_release = {release.version: _differences(hooks, found, release) for release in listed()}
    newest_first = reversed(by_release.values())
    pinned_hooks = [hook.name for hook in hooks if hook.leading is None]
    return Comparison(
        releases=tuple(version for version, differences in by_release.items() if not differences),
        differences=min(newest_first, key=len),
        fingerprints={name: found[name].fingerprint for name in pinned_hooks if name in found},
    )


def why_unrecognised(group: HookGroup, read: Reader | None = None) -> str:
    """How a build differs in a group's functions, or nothing. With no reader, it is the vLLM that is imported."""
    try:
        return "; ".join(map(str, compare(read or installed_reader(), group.hooks).differences))
    except Refused as error:
        return str(error).rstrip(".")


def _differences(hooks: Sequence[Hook], found: Mapping[str, Function], release: Release) -> tuple[Difference, ...]:
    differences = (_difference(hook, found.get(hook.name), release) for hook in hooks)
    return tuple(difference for difference in differences if difference)


def _difference(hook: Hook, found: Function | None, release: Release) -> Difference | None:
    if found is None:
        return Difference(hook.file, hook.name, "is missing", acceptable=False)
    takes = f"takes ({', '.join(found.parameters)})"
    if hook.leading is not None:
        if found.parameters[: len(hook.leading)] == hook.leading:
            return None
        return Difference(hook.file, hook.name, f"{takes}, not ({', '.join(hook.leading)}, ...)", acceptable=False)
    pinned = release.functions[hook.name]
    if found.fingerprint == pinned.fingerprint:
        return None
    if any(found.parameters == other.functions[hook.name].parameters for other in listed()):
        return Difference(hook.file, hook.name, f"differs from {release.version}'s", acceptable=True)
    return Difference(hook.file, hook.name, f"{takes}, not ({', '.join(pinned.parameters)})", acceptable=False)
