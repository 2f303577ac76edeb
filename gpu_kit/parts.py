"""What the kit checks, most important first. To add a check, add an entry to PARTS."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from benchmarks.targets import Figure
from markertrace.format.header import FAILED, PASSED, V1
from markertrace.runtime_patches.builds.releases import SUPPORTED

SKIPPED, TOO_SLOW = "skipped", "too_slow"
NEWEST = SUPPORTED[-1]
#: Its top-p masks a forced token, so the sampling gate must fail on it.
FAULTY = "0.32.0"


class Finished(NamedTuple):
    """What a part's process left behind."""

    exit_code: int
    log: str
    receipt: dict[str, Any] | None


class Judgement(NamedTuple):
    status: str
    detail: str


def judge_by_exit_code(finished: Finished) -> Judgement:
    """The part's last line says what it found."""
    lines = finished.log.strip().splitlines()
    last_line = lines[-1] if lines else f"it printed nothing, and its exit code was {finished.exit_code}"
    return Judgement(PASSED if finished.exit_code == 0 else FAILED, last_line)


def _judge_gates(finished: Finished) -> Judgement:
    gates = _gates_receipt(finished)
    if gates is None:
        return _no_receipt(finished)
    return Judgement(PASSED if finished.exit_code == 0 else FAILED, gates["failure"] or _describe_passed(gates))


def _describe_passed(gates: dict[str, Any]) -> str:
    launches = gates["launches"]
    parts = [gates["summary"], f"{launches['path']} launches"]
    if launches["reason"]:
        parts[-1] += f", as {launches['reason']}"
    if not gates["cupy"]["present"]:
        parts.append("no CuPy witness")
    return "; ".join(parts)


def _judge_steps(finished: Finished) -> Judgement:
    """A ratio that misses its target says nothing against exactness, and must not look as if it did."""
    judgement = judge_by_exit_code(finished)
    figures = [Figure(**figure) for figure in finished.receipt["figures"]] if finished.receipt else []
    missed_units = {figure.unit for figure in figures if figure.missed}
    return Judgement(TOO_SLOW, judgement.detail) if missed_units == {"x"} else judgement


def _judge_faulty_release(finished: Finished) -> Judgement:
    """Failing is not enough: it must be for the known fault."""
    gates = _gates_receipt(finished)
    if gates is None:
        return _no_receipt(finished)
    if gates["gates"] == {"marker": PASSED, "sampling": FAILED} and "the forced one was masked" in gates["failure"]:
        return Judgement(PASSED, f"the sampling gate caught the top-p fault of vLLM {FAULTY}")
    found = gates["failure"] or gates["summary"]
    return Judgement(FAILED, f"the sampling gate should have found a masked forced token. Instead: {found}")


def _judge_mapped_soak(finished: Finished) -> Judgement:
    if "A server never maps its ring here" in finished.log:
        return Judgement(SKIPPED, "under Confidential Computing, a server never maps its ring")
    return judge_by_exit_code(finished)


def _judge_sanitizer(finished: Finished) -> Judgement:
    if "Device not supported" in finished.log:
        return Judgement(SKIPPED, "compute-sanitizer does not support this device or sandbox")
    if "ERROR SUMMARY: 0 errors" not in finished.log:
        return Judgement(FAILED, judge_by_exit_code(finished).detail)
    gate = _judge_gates(finished)
    return Judgement(gate.status, f"no bad access; {gate.detail}")


def _gates_receipt(finished: Finished) -> dict[str, Any] | None:
    devices = finished.receipt["devices"] if finished.receipt else []
    return devices[0] if devices else None


def _no_receipt(finished: Finished) -> Judgement:
    return Judgement(FAILED, judge_by_exit_code(finished).detail)


@dataclass(frozen=True)
class Part:
    """One process. It is `python -m` and `arguments`, then `--device`, `--vllm-source` and `--output`."""

    name: str
    #: It also has what earlier parts left of theirs. All the limits together must stay under 8 minutes.
    limit_s: float
    arguments: tuple[str, ...]
    judge: Callable[[Finished], Judgement] = judge_by_exit_code
    release: str = NEWEST
    #: One of CUDA's tools, and its flags, to run Python under. Where there is none, the part is skipped.
    under: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)


#: Runs before any choice of parts, so that every archive says what it ran on.
MACHINE = Part("machine", 40, ("gpu_kit.machine",))

PARTS = (
    Part("gates", 135, ("markertrace.selftests",), _judge_gates),
    Part("faulty-release", 90, ("markertrace.selftests",), _judge_faulty_release, release=FAULTY),
    Part("soak", 35, ("benchmarks.gpu", "soak", "--seconds", "10")),
    Part("soak-mapped", 30, ("benchmarks.gpu", "soak", "--seconds", "10", "--ring", "mapped"), _judge_mapped_soak),
    Part("live", 20, ("benchmarks.gpu", "live", "--seconds", "4")),
    Part("steps", 55, ("benchmarks.gpu", "steps", "--seconds", "18"), _judge_steps),
    # That release has both runners, so the kit needs no other.
    Part("v1-gate", 20, ("markertrace.selftests", "--runner", V1, "--waive", "sampling"), _judge_gates, release=FAULTY),
    Part(
        "sanitizer",
        45,
        ("markertrace.selftests", "--waive", "sampling"),
        _judge_sanitizer,
        # torch and Triton try calls that they expect to fail, so only memory errors are reported.
        under=("compute-sanitizer", "--tool", "memcheck", "--report-api-errors", "no", "--error-exitcode", "1"),
        # Otherwise tensors lie side by side in torch's pool, where an overrun goes unseen.
        environment={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
    ),
)
