"""The MARKERTRACE_* environment variables."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from markertrace.errors import MarkertraceError
from markertrace.format.header import COPIED, DIRECT, MAPPED, PLAIN, Device
from markertrace.runtime_patches.tracer.sinks import Folder, Sink, Stdout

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
    waive_sampling_gate: bool = False
    path: StepPath = DEFAULT_PATH  # as wanted; start-up may fall back

    @classmethod
    def read(cls, environment: Mapping[str, str]) -> TracerSettings:
        folder = environment.get("MARKERTRACE_DIR")
        cap = environment.get("MARKERTRACE_MAX_BYTES")
        if cap and not folder:
            raise MarkertraceError("MARKERTRACE_MAX_BYTES caps the files in MARKERTRACE_DIR. Set that too.")
        return cls(
            detail=_choice(environment, "MARKERTRACE_DETAIL", ("default", "steps")) or "default",
            folder=Path(folder).absolute() if folder else None,
            max_bytes=_size(cap) if cap else None,
            waive_sampling_gate=bool(_choice(environment, "MARKERTRACE_WAIVE", ("sampling",))),
            path=StepPath(
                launches=_choice(environment, "MARKERTRACE_LAUNCHES", (DIRECT, PLAIN)) or DEFAULT_PATH.launches,
                ring=_choice(environment, "MARKERTRACE_RING", (COPIED, MAPPED)) or DEFAULT_PATH.ring,
            ),
        )

    def open_sink(self, process: str) -> Sink:
        try:
            return Folder(self.folder, process, self.max_bytes) if self.folder else Stdout()
        except OSError as error:
            raise MarkertraceError(
                f"Cannot write the trace to {self.folder or 'standard output'}: {error.strerror}. "
                "Set MARKERTRACE_DIR to a folder that the workers can write."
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
