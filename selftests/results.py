"""What a gate reports, and the receipt that holds both gates."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from markertrace.format.records import sources_digest

SCHEMA = "markertrace-selftest/1"
PASSED, FAILED, WAIVED, NOT_RUN = "passed", "failed", "waived", "not_run"


@dataclass(frozen=True)
class Case:
    name: str
    problem: str = ""
    fix: str = ""
    figures: dict[str, Any] = field(default_factory=dict)


@dataclass
class Gate:
    name: str
    limit_s: float
    limit_bytes: int
    status: str = NOT_RUN
    cases: list[Case] = field(default_factory=list)
    seconds: float = 0.0
    peak_bytes: int | None = None  # measured on CUDA only
    running: str = "set-up"

    @property
    def failure(self) -> str:
        failed = [case for case in self.cases if case.problem]
        if not failed:
            return ""
        others = f" ({len(failed) - 1} more cases failed)" if len(failed) > 1 else ""
        return f'The {self.name} gate failed at "{failed[0].name}": {failed[0].problem}{others}. {failed[0].fix}'

    def document(self) -> dict[str, Any]:
        return {
            "status": self.status,
            "seconds": round(self.seconds, 2),
            "peak_tensor_bytes": self.peak_bytes,
            "limits": {"seconds": self.limit_s, "tensor_bytes": self.limit_bytes},
            "cases": [
                {"name": case.name, "passed": not case.problem}
                | ({"problem": case.problem} if case.problem else {})
                | case.figures
                for case in self.cases
            ],
        }


@dataclass
class Receipt:
    device: dict[str, Any]
    build: dict[str, Any]
    marker: Gate
    sampling: Gate
    witness: dict[str, Any] = field(default_factory=lambda: {"present": False, "reason": "it did not start"})

    @property
    def failure(self) -> str:
        return self.marker.failure or self.sampling.failure

    @property
    def status(self) -> str:
        return PASSED if self.marker.status == PASSED and self.sampling.status in (PASSED, WAIVED) else FAILED

    @property
    def headline(self) -> str:
        on_cuda = self.device["type"] == "cuda"
        place = "cuda:{index} ({name})".format(**self.device) if on_cuda else "the CPU interpreter, not CUDA"
        unlisted = ", an unlisted build" if self.build.get("unlisted") else ""
        gates = f"marker gate {self.marker.status}, sampling gate {self.sampling.status}".replace("_", " ")
        return f"{gates} on {place}{unlisted}"

    def summary(self) -> dict[str, Any]:
        """The part that a header repeats."""
        return {
            "status": self.status,
            "device": self.device["type"],
            "gates": {"marker": self.marker.status, "sampling": self.sampling.status},
            "sources_sha256": sources_digest(self.build["sources"]),
        }

    def document(self) -> dict[str, Any]:
        # The status comes first, so that a failure shows even where the rest of a logged receipt is lost.
        return self.summary() | {
            "schema": SCHEMA,
            "failure": self.failure or None,
            "summary": self.headline,
            "device": self.device,
            "cupy": self.witness,
            "build": self.build,
            "marker": self.marker.document(),
            "sampling": self.sampling.document(),
        }
