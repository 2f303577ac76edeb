"""Lengths of time as people write them in flags and settings."""

from __future__ import annotations

import re

_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def seconds_in(text: str) -> int | None:
    """`30m` is 1800. None unless it is a whole number followed by s, m, h or d."""
    match = re.fullmatch(r"([0-9]{1,9})([smhd])", text.strip())
    return int(match[1]) * _SECONDS_IN[match[2]] if match else None
