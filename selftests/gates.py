"""Runs both gates on one device, under their limits."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from markertrace.errors import MarkertraceError
from markertrace.format.header import FAILED, PASSED, V2, WAIVED, Build, Markers
from markertrace.runtime_patches.tracer.layout import Shape
from markertrace.runtime_patches.tracer.settings import DEFAULT_PATH, StepPath
from markertrace.selftests import devices, interpreter, marker_gate, sampling_gate
from markertrace.selftests.devices import MemoryMeter
from markertrace.selftests.marker_scripts import scripts_for
from markertrace.selftests.results import COMPILE_LIMIT_S, CaseResult, GateResult, SelftestReceipt
from markertrace.selftests.watchdog import Watchdog
from markertrace.selftests.witness import Witness, WitnessFault

#: Seconds, not counting compilation, and bytes of tensors.
MARKER_LIMITS = (120.0, 64 << 20)
SAMPLING_LIMITS = (180.0, 1 << 30)
#: By then `run` has returned or timed out.
MAX_RUN_S = MARKER_LIMITS[0] + SAMPLING_LIMITS[0] + 2 * COMPILE_LIMIT_S

_CHECK_THE_DEVICE = "Check that the device is idle and healthy, and that its driver fits this torch and triton."
_HELP_THE_COMPILER = (
    "Give each rank a CPU core, or shorten reasoning_end_str: the time grows with the cube of its tokens. "
    "What did compile is cached, so a second start gets further."
)


@dataclass(frozen=True)
class GateOptions:
    """The defaults are those of the one real GPU trace: a large vocabulary, and three drafts."""

    markers: Markers = Markers((154841,), (154842,), (154842,))  # noqa: RUF009
    shape: Shape = Shape(slots=8, rows=4, vocabulary=154856, max_model_len=4096)  # noqa: RUF009
    waive_sampling: bool = False
    require_cupy: bool = False
    path: StepPath = DEFAULT_PATH
    live: bool = True  # a server tests live verdicts only if it gives them
    runner: str = V2


def run(
    device: Any, build: Build, options: GateOptions, timed_out: Callable[[SelftestReceipt], None]
) -> SelftestReceipt:
    """A hung kernel cannot be interrupted, so `timed_out` is called on another thread and must end the process."""
    _prepare(device)
    marker, sampling = GateResult("marker", *MARKER_LIMITS), GateResult("sampling", *SAMPLING_LIMITS)
    receipt = SelftestReceipt(devices.describe(device), build, marker, sampling, runner=options.runner)

    def give_up() -> None:
        timed_out(receipt)

    receipt.free_bytes_before = devices.free_bytes(device)
    with contextlib.nullcontext() if interpreter.is_active() else devices.kernels_cached_beside_vllms():
        _run_gate(marker, _marker_cases(receipt, device, options), device, give_up)
        if options.waive_sampling:
            sampling.status = WAIVED
        elif marker.status == PASSED:
            _run_gate(sampling, sampling_gate.run(sampling, device, build), device, give_up)
    if receipt.status == PASSED:  # after a fault, the device may refuse every call
        receipt.free_bytes_after = devices.free_bytes(device)
    return receipt


def _prepare(device: Any) -> None:
    if device.type == "cuda" and not interpreter.is_active():
        return
    if device.type != "cpu" or not interpreter.is_active():
        raise MarkertraceError(
            f"The gates run on CUDA, or on a CPU with TRITON_INTERPRET=1. This is {device.type}, with "
            f"TRITON_INTERPRET {'set' if interpreter.is_active() else 'unset'}. Change one, or unset MARKERTRACE."
        )
    interpreter.prepare()
    interpreter.route_top_p_as_on_cuda()


def _marker_cases(receipt: SelftestReceipt, device: Any, options: GateOptions) -> Iterator[CaseResult]:
    """CuPy is optional, so if it fails, the gate begins again without it."""
    witness = Witness(device)  # it compiles and loads a kernel, so it too is under the time limits
    try:
        yield from _witnessed_cases(receipt, device, options, witness)
    except WitnessFault:
        receipt.marker.cases.clear()
    else:
        return
    # Not in the handler, where the traceback would keep the first attempt's tensors alive.
    devices.give_back_memory(device)
    yield from _witnessed_cases(receipt, device, options, witness)


def _witnessed_cases(
    receipt: SelftestReceipt, device: Any, options: GateOptions, witness: Witness
) -> Iterator[CaseResult]:
    receipt.witness = witness.facts
    if witness.failed:
        receipt.device["cupy_failed"] = True
    if options.require_cupy and not witness.present:
        raise MarkertraceError(
            f"CuPy is required, but {witness.facts['reason']}. It needs a GPU, the extra cuda12 or cuda13, "
            "and a home folder or CUPY_CACHE_DIR that it can write."
        )
    scripts = scripts_for(options.runner, device, options.markers, options.shape)
    return marker_gate.run(receipt.marker, device, scripts, witness, options.path, options.live)


def _run_gate(gate: GateResult, cases: Iterable[CaseResult], device: Any, give_up: Callable[[], None]) -> None:
    def expire(compiling: bool) -> None:
        gate.status = FAILED
        gate.cases.insert(0, _timed_out_case(gate, compiling))
        give_up()

    try:
        with Watchdog(gate, expire):
            meter = MemoryMeter(device)
            for case in cases:
                gate.cases.append(case)
            gate.peak_bytes = meter.peak()
            devices.give_back_memory(device)
    except MarkertraceError:
        raise
    except Exception as error:
        if advice := _advice_for_the_machine(error):
            raise MarkertraceError(f"The {gate.name} gate cannot run here: {error!s:.300}. {advice}") from None
        fix = f"Run `markertrace patch check` on this vLLM. {_CHECK_THE_DEVICE}"
        gate.cases.append(CaseResult(gate.running, f"it raised {error!r:.400}", fix))
    if gate.peak_bytes is not None and gate.peak_bytes > gate.limit_bytes:
        problem = f"its tensors peaked at {gate.peak_bytes >> 20} MiB, above the limit of {gate.limit_bytes >> 20}"
        fix = "Run `markertrace patch check`: this sampler is not as listed."
        gate.cases.append(CaseResult("memory", problem, fix))
    gate.status = FAILED if gate.failure else PASSED


def _timed_out_case(gate: GateResult, compiling: bool) -> CaseResult:
    if compiling:
        problem = f"compiling its kernels did not finish in {gate.compile_limit_s:g} s"
        return CaseResult(gate.running, problem, _HELP_THE_COMPILER)
    problem = f"it did not finish in {gate.limit_s:g} s, not counting {gate.compile_seconds:.0f} s of compiling"
    return CaseResult(gate.running, problem, _CHECK_THE_DEVICE)


def _advice_for_the_machine(error: Exception) -> str:
    """The way out of a fault that says nothing about vLLM. Nothing for any other."""
    if isinstance(error, torch.OutOfMemoryError):
        return "Free about 1 GiB on the device."
    if "C compiler" in str(error):
        return "Triton builds its launcher with one: install gcc and Python's headers."
    if isinstance(error, OSError):
        return "Check that TMPDIR can be written, and TRITON_CACHE_DIR if it is set."
    return ""
