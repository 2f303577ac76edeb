"""Holds a build's hooked functions against those of the listed releases, function by function."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from markertrace.errors import Refused
from markertrace.runtime_patches.builds.files import installed_reader
from markertrace.runtime_patches.builds.fingerprints import Sources
from markertrace.runtime_patches.builds.needs import Hook, HookGroup
from markertrace.runtime_patches.builds.releases import Function, Release, listed


@dataclass(frozen=True)
class Difference:
    file: str
    function: str  # or field
    problem: str
    acceptable: bool

    def __str__(self) -> str:
        return f"{self.function} in {self.file} {self.problem}"


@dataclass(frozen=True)
class Comparison:
    #: The releases that have all of the build's functions. For a mix, the shortest run of releases that has them
    #: between its members. Empty where there are differences.
    releases: tuple[str, ...]
    #: No one release has them all, as in a nightly.
    is_mix: bool
    #: What no listed release has.
    differences: tuple[Difference, ...]
    #: By the function's name.
    fingerprints: Mapping[str, str]

    @property
    def acceptable(self) -> bool:
        return all(difference.acceptable for difference in self.differences)


def compare(sources: Sources, group: HookGroup) -> Comparison:
    """Which releases the build's functions come from, and which of them come from none."""
    found = {hook: function for hook in group.hooks if (function := sources.function(hook))}
    pinned = {hook: found[hook] for hook in group.pinned_hooks if hook in found}
    candidates = [release for release in listed() if all(hook.key in release.functions for hook in group.pinned_hooks)]
    nearest = max(reversed(candidates), key=lambda release: len(_shared(pinned, [release])))
    in_functions = (_difference(hook, found.get(hook), candidates, nearest) for hook in group.hooks)
    differences = (*filter(None, in_functions), *_missing_fields(sources, group))
    fingerprints = {hook.name: function.fingerprint for hook, function in pinned.items()}
    if differences:
        return Comparison((), False, differences, fingerprints)
    alike = [release for release in candidates if len(_shared(pinned, [release])) == len(pinned)]
    origins = alike or _shortest_run(pinned, candidates)
    return Comparison(tuple(release.version for release in origins), not alike, (), fingerprints)


def why_unrecognised(*groups: HookGroup, sources: Sources | None = None) -> str:
    """How a build differs in these groups, or nothing. With no sources, it is the vLLM that is imported."""
    try:
        sources = sources or Sources(installed_reader())
        return "; ".join(str(difference) for group in groups for difference in compare(sources, group).differences)
    except Refused as error:
        return str(error).rstrip(".")


def _shared(found: Mapping[Hook, Function], releases: Sequence[Release]) -> list[Hook]:
    """The hooks that one of these releases has just as the build has them."""
    return [hook for hook in found if any(release.functions[hook.key] == found[hook] for release in releases)]


def _shortest_run(found: Mapping[Hook, Function], releases: Sequence[Release]) -> Sequence[Release]:
    runs = (releases[first:end] for first in range(len(releases)) for end in range(first + 1, len(releases) + 1))
    return min((run for run in runs if len(_shared(found, run)) == len(found)), key=len)


def _difference(hook: Hook, found: Function | None, releases: Sequence[Release], nearest: Release) -> Difference | None:
    if found is None:
        return Difference(hook.file, hook.name, "is missing", acceptable=False)
    takes = f"takes ({', '.join(found.parameters)})"
    if hook.leading is not None:
        if found.parameters[: len(hook.leading)] == hook.leading:
            return None
        return Difference(hook.file, hook.name, f"{takes}, not ({', '.join(hook.leading)}, ...)", acceptable=False)
    known = [release.functions[hook.key] for release in releases]
    if found in known:
        return None
    if any(found.parameters == function.parameters for function in known):
        return Difference(hook.file, hook.name, f"differs from {nearest.version}'s", acceptable=True)
    expected = nearest.functions[hook.key].parameters
    return Difference(hook.file, hook.name, f"{takes}, not ({', '.join(expected)})", acceptable=False)


def _missing_fields(sources: Sources, group: HookGroup) -> Iterator[Difference]:
    for fields in group.fields:
        if sources.has(fields.file):  # a source tree may be a part of vLLM only
            defined = sources.names_in(fields.file, fields.owner)
            for name in fields.names:
                if name not in defined:
                    yield Difference(fields.file, f"{fields.owner}.{name}".lstrip("."), "is missing", acceptable=False)
