"""What all pages share: the frame and its style, and the escaping of every value shown."""

from __future__ import annotations

import json
from pathlib import Path

import jinja2
from markupsafe import Markup

from markertrace import __version__
from markertrace.report.answers import count
from markertrace.text import printable, shorten

MAX_TEXT = 1000
MAX_EVIDENCE_TEXT = 300


def new_environment(*folders: Path) -> jinja2.Environment:
    """It finds templates in `folders`, and then the report's own, such as frame.html.jinja."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([*folders, Path(__file__).parent]),
        autoescape=True,
        finalize=_inert,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(count=count, number="{:,}".format, shorten=shorten, evidence=_evidence)
    environment.globals.update(version=__version__)
    return environment


def _evidence(evidence: object) -> str:
    try:
        return shorten(json.dumps(evidence, ensure_ascii=False), MAX_EVIDENCE_TEXT)
    except RecursionError:
        return "nested too deeply to show"


def _inert(value: object) -> object:
    """Escaping stops HTML. This stops terminal escapes, reversed text and endless text, in every value shown."""
    if isinstance(value, Markup | int | float):
        return value
    return printable(shorten(str(value), MAX_TEXT))
