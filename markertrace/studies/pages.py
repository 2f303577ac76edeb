"""Fills a study's template. It extends the report's frame, so it has no script and loads nothing."""

from __future__ import annotations

from pathlib import Path

from markertrace.chance import percent
from markertrace.report.frame import new_environment


def render(template: str, **values: object) -> bytes:
    """`template` is a path below this folder."""
    environment = new_environment(Path(__file__).parent)
    environment.filters.update(percent=percent)
    return environment.get_template(template).render(values).encode()
