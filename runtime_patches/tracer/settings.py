"""The MARKERTRACE_* environment variables."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from markertrace.durations import seconds_in
from markertrace.errors import MarkertraceError
from markertrace.format.header import ALL_TOKENS, COPIED, DIRECT, MAPPED, MARKERS_ONLY, PLAIN, Device
from markertrace.runtime_patches.tracer.sinks import WORKER_FILES, Folder, Sink, Stdout

MIN_CAP = 1 << 20
_UNITS = {"": 0, "K": 10, "M": 20, "G": 30, "T": 40}


@dataclass(frozen=True)
class StepPath:
    """How a step's work reaches the device, and how its slabs come back."""

    launches: str
    ring: str


#: Leans on nothing unusual in Triton or the device.
PLAIN_PATH = StepPath(PLAIN, COPIED)
#: What a server takes unless it is told otherwise, or its marker gate finds that direct launches differ.
DEFAULT_PATH = StepPath(DIRECT, COPIED)


def why_not_mapped(device: Device, has_uva: bool) -> str:
    """Why this device must not write into pinned memory, or nothing if it may."""
    if device.get("confidential_compute"):
        return "under Confidential Computing, the device's view of pinned memory is not coherent"
    if not has_uva:
        return "vLLM finds no unified virtual addressing here"
    return ""


@dataclass(frozen=True)
class TracerSettings:
    detail: str = "default"
    folder: Path | None = None
    max_bytes: int | None = None
    max_age_s: int | None = None
    tokens: str = ALL_TOKENS
    waive_sampling_gate: bool = False
    path: StepPath = DEFAULT_PATH  # as wanted; start-up may fall back

    @classmethod
    def read(cls, environment: Mapping[str, str]) -> TracerSettings:
        folder = environment.get("MARKERTRACE_DIR")
        cap = environment.get("MARKERTRACE_MAX_BYTES")
        if cap and not folder:
            raise MarkertraceError("MARKERTRACE_MAX_BYTES caps the files in MARKERTRACE_DIR. Set that too.")
        age = environment.get("MARKERTRACE_MAX_AGE")
        if age and not folder:
            raise MarkertraceError("MARKERTRACE_MAX_AGE removes old files from MARKERTRACE_DIR. Set that too.")
        detail = _choice(environment, "MARKERTRACE_DETAIL", ("default", "steps")) or "default"
        tokens = _choice(environment, "MARKERTRACE_TOKENS", (ALL_TOKENS, MARKERS_ONLY)) or ALL_TOKENS
        if (detail, tokens) == ("steps", MARKERS_ONLY):
            raise MarkertraceError(
                "MARKERTRACE_DETAIL=steps logs every step, which MARKERTRACE_TOKENS=markers keeps out of the log. "
                "Unset one of them."
            )
        return cls(
            detail=detail,
            tokens=tokens,
            max_age_s=_age(age) if age else None,
            folder=Path(folder).absolute() if folder else None,
            max_bytes=_size(cap) if cap else None,
            waive_sampling_gate=bool(_choice(environment, "MARKERTRACE_WAIVE", ("sampling",))),
            path=StepPath(
                launches=_choice(environment, "MARKERTRACE_LAUNCHES", (DIRECT, PLAIN)) or DEFAULT_PATH.launches,
                ring=_choice(environment, "MARKERTRACE_RING", (COPIED, MAPPED)) or DEFAULT_PATH.ring,
            ),
        )

    @property
    def markers_only(self) -> bool:
        return self.tokens == MARKERS_ONLY

    def open_sink(self, process: str, stem: str = WORKER_FILES) -> Sink:
        try:
            return Folder(self.folder, process, self.max_bytes, self.max_age_s, stem) if self.folder else Stdout()
        except OSError as error:
            raise MarkertraceError(
                f"Cannot write the trace to {self.folder or 'standard output'}: {error.strerror}. "
                "Set MARKERTRACE_DIR to a folder that all of vLLM's processes can write."
            ) from None


def _choice(environment: Mapping[str, str], name: str, allowed: tuple[str, ...]) -> str:
    value = environment.get(name, "")
    if value and value not in allowed:
        raise MarkertraceError(f"{name} is {value!r}. Set it to {' or '.join(allowed)}, or unset it.")
    return value


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,18})([KMGT]?)(?:I?B)?", text.strip().upper())
    size = int(match[1]) << _UNITS[match[2]] if match else 0
    if size < MIN_CAP:
        raise MarkertraceError(f"MARKERTRACE_MAX_BYTES is {text!r}. Give a size of 1M or more, such as 500M or 2G.")
    return size


def _age(text: str) -> int:
    seconds = seconds_in(text)
    if not seconds:
        raise MarkertraceError(
            f"MARKERTRACE_MAX_AGE is {text!r}. Give a whole number above 0 and s, m, h or d, such as 30m or 24h."
        )
    return seconds
