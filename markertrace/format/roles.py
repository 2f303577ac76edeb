"""The tokens that start and end a turn or a tool call, by their spellings in any known family."""

from __future__ import annotations

from collections.abc import Mapping

from markertrace.format.families import FAMILIES, ROLES

SPELLINGS = {
    role: tuple(dict.fromkeys(spelling for family in FAMILIES.values() for spelling in family.spellings(role)))
    for role in ROLES
}


def roles_in(vocabulary: Mapping[str, int]) -> dict[str, list[int]]:
    """The ids of each role's spellings that are one token in this vocabulary."""
    return {role: sorted(vocabulary[s] for s in spellings if s in vocabulary) for role, spellings in SPELLINGS.items()}
