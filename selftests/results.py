"""What a gate reports, and the receipt that holds both gates."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from markertrace.format.header import (
    CPU,
    DIRECT,
    FAILED,
    PASSED,
    PLAIN,
    ROCM,
    V1,
    V2,
    WAIVED,
    Build,
    Device,
    SelftestSummary,
)

SCHEMA = "markertrace-selftest/1"
NOT_RUN = "not_run"
#: For each gate. With a core to itself and an empty cache, a gate compiles for about half a minute.
COMPILE_LIMIT_S = 600.0


@dataclass(frozen=True)
class CaseResult:
    """One case of a gate. It passed if it has no problem."""

    name: str
    problem: str = ""
    fix: str = ""
    figures: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        document: dict[str, Any] = {"name": self.name, "passed": not self.problem}
        if self.problem:
            document["problem"] = self.problem
        return document | self.figures


@dataclass
class GateResult:
    """One gate, filled in as it runs, so that a gate which hangs can still be reported."""

    name: str
    limit_s: float
    limit_bytes: int
    status: str = NOT_RUN
    cases: list[CaseResult] = field(default_factory=list)
    compile_limit_s: float = COMPILE_LIMIT_S
    running_seconds: float = 0.0  # all but compiling
    compile_seconds: float = 0.0
    peak_bytes: int | None = None  # measured on CUDA only
    running: str = "set-up"  # the case that a hang or an exception is put down to
    why_not_direct: str = "the marker gate did not compare them"  # it clears this if direct launches equal plain ones

    @property
    def seconds(self) -> float:
        return self.running_seconds + self.compile_seconds

    @property
    def failure(self) -> str:
        """The first failed case and its fix, or nothing."""
        failed = [case for case in self.cases if case.problem]
        if not failed:
            return ""
        first = failed[0]
        others = f" ({len(failed) - 1} more cases failed)" if len(failed) > 1 else ""
        return f'The {self.name} gate failed at "{first.name}": {first.problem}{others}. {first.fix}'

    def to_json(self) -> dict[str, Any]:
        return {
            "status": self.status,
            "seconds": round(self.seconds, 2),
            "compile_seconds": round(self.compile_seconds, 2),
            "peak_tensor_bytes": self.peak_bytes,
            "limits": {
                "seconds": self.limit_s,
                "compile_seconds": self.compile_limit_s,
                "tensor_bytes": self.limit_bytes,
            },
            "cases": [case.to_json() for case in self.cases],
        }


@dataclass
class SelftestReceipt:
    """Both gates' results on one device, with the build that they tested."""

    device: Device
    build: Build
    marker: GateResult
    sampling: GateResult
    witness: dict[str, Any] = field(default_factory=lambda: {"present": False, "reason": "it did not start"})
    free_bytes_before: int | None = None
    free_bytes_after: int | None = None
    runner: str = V2

    @property
    def failure(self) -> str:
        return self.marker.failure or self.sampling.failure

    @property
    def status(self) -> str:
        passed = self.marker.status == PASSED and self.sampling.status in (PASSED, WAIVED)
        return PASSED if passed else FAILED

    @property
    def launches(self) -> str:
        """The quickest way to launch that the marker gate has shown to be exact on this device."""
        return PLAIN if self.marker.why_not_direct else DIRECT

    @property
    def headline(self) -> str:
        gates = f"marker gate {self.marker.status}, sampling gate {self.sampling.status}".replace("_", " ")
        clauses = [f"{gates} on {place_of(self.device)}"]
        if self.runner == V1:
            clauses.append("for the V1 runner")
        if self.device.get("cupy_failed"):
            clauses.append("with no witness as CuPy failed")
        if self.build.unlisted:
            clauses.append("an unlisted build")
        return ", ".join(clauses)

    def summary(self) -> SelftestSummary:
        return SelftestSummary(
            status=self.status,
            device=self.device["type"],
            gates={"marker": self.marker.status, "sampling": self.sampling.status},
            sources_sha256=self.build.sources_sha256,
        )

    def to_json(self) -> dict[str, Any]:
        # The summary comes first, so that a failed receipt begins with FAILED_SELFTEST_PREFIX.
        return self.summary().to_json() | {
            "schema": SCHEMA,
            "failure": self.failure or None,
            "summary": self.headline,
            "device": self.device,
            "runner": self.runner,
            "cupy": self.witness,
            "launches": {"path": self.launches, "reason": self.marker.why_not_direct or None},
            "free_bytes": {"before": self.free_bytes_before, "after": self.free_bytes_after},
            "build": self.build.to_json(),
            "marker": self.marker.to_json(),
            "sampling": self.sampling.to_json(),
        }


def place_of(device: Device) -> str:
    """Where kernels ran, in words that cannot be taken for more than they are."""
    if device["type"] == CPU:
        return "the CPU interpreter, not CUDA"
    place = f"{device['type']}:{device['index']} ({device['name']})"
    if device["type"] == ROCM:
        return f"{place}, which is ROCm and not CUDA (markertrace is untested there)"
    if device.get("confidential_compute"):
        return f"{place} under Confidential Computing, where a traced step waits for the device"
    return place
