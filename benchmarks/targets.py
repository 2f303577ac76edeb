"""A measured figure and its target."""

from __future__ import annotations

from typing import NamedTuple


class Figure(NamedTuple):
    """The arguments of `figures.show`, kept so that they can also be stored and judged."""

    name: str
    value: float
    limit: float | None = None  # the most that meets the target
    unit: str = "x"
    detail: str = ""

    @property
    def missed(self) -> bool:
        return self.limit is not None and not self.value <= self.limit
