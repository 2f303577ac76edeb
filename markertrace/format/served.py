"""The server's own record of an output, which vLLM's front end writes as it hands the output on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from markertrace.format.bodies import read_marks, read_time
from markertrace.format.masking import Mark
from markertrace.strict_json import field, optional, require

#: The kind of its line, which begins with `records.SERVER_PREFIX`.
OUTPUT = "output"


class ServedOutput(NamedTuple):
    """It has either a digest of all its tokens or, under MARKERTRACE_TOKENS=markers, the marks."""

    suffix: str | None  # None if vLLM's ids are not randomised
    time: int | None  # when it ended, in seconds since 1970
    length: int
    finish_reason: str  # the engine's, so never tool_calls
    stop_reason: int | str | None = None  # with marks, a stop string is written as ""
    digest: str | None = None
    marks: Sequence[Mark] | None = None  # by index in the output

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if value is not None}

    @classmethod
    def from_json(cls, value: Any) -> ServedOutput:
        length = field(value, "length", int)
        require(length >= 0, "length is negative")
        require(("digest" in value) != ("marks" in value), "it must have either a digest or marks")
        return cls(
            suffix=optional(value, "suffix", str),
            time=read_time(value),
            length=length,
            finish_reason=field(value, "finish_reason", str),
            stop_reason=optional(value, "stop_reason", int, str),
            digest=field(value, "digest", str) if "digest" in value else None,
            marks=read_marks(value) if "marks" in value else None,
        )
