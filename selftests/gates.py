"""Runs both gates on one device, under their limits."""

from __future__ import annotations

import gc
import importlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from markertrace.errors import MarkertraceError
from markertrace.format.header import FAILED, PASSED, WAIVED, Build, Device, Markers
from markertrace.runtime_patches.tracer.layout import Shape
from markertrace.selftests import interpreter, marker_gate, sampling_gate
from markertrace.selftests.results import CaseResult, GateResult, SelftestReceipt
from markertrace.selftests.witness import Witness

__all__ = ["GateOptions", "SelftestReceipt", "run"]

MARKER_LIMITS = (120.0, 64 << 20)
SAMPLING_LIMITS = (180.0, 1 << 30)
_CHECK_THE_DEVICE = "Check that the device is idle and healthy, and that its driver fits this torch and triton."


@dataclass(frozen=True)
class GateOptions:
    """The defaults are those of the one real GPU trace: a large vocabulary, and three drafts."""

    markers: Markers = Markers((154841,), (154842,), (154842,))  # noqa: RUF009
    shape: Shape = Shape(slots=8, rows=4, vocabulary=154856, max_model_len=4096)  # noqa: RUF009
    waive_sampling: bool = False
    require_cupy: bool = False


def run(
    device: Any, build: Build, options: GateOptions, timed_out: Callable[[SelftestReceipt], None]
) -> SelftestReceipt:
    """A hung kernel cannot be interrupted, so `timed_out` is called on another thread and must end the process."""
    on_cuda = device.type == "cuda" and not interpreter.is_active()
    if not on_cuda:
        if device.type != "cpu" or not interpreter.is_active():
            raise MarkertraceError(
                f"The gates run on CUDA, or on a CPU with TRITON_INTERPRET=1. This is {device.type}, with "
                f"TRITON_INTERPRET {'set' if interpreter.is_active() else 'unset'}. Change one, or unset MARKERTRACE."
            )
        interpreter.prepare()
        interpreter.route_top_p_as_on_cuda()
    gates = GateResult("marker", *MARKER_LIMITS), GateResult("sampling", *SAMPLING_LIMITS)
    receipt = SelftestReceipt(_describe(device), build, *gates)

    def give_up() -> None:
        timed_out(receipt)

    def marker_cases() -> Iterator[CaseResult]:
        witness = Witness(device)  # it compiles and loads a kernel, so it too is under the time limit
        receipt.witness = witness.facts
        if options.require_cupy and not witness.present:
            raise MarkertraceError(
                f"CuPy is required, but {witness.facts['reason']}. It needs a GPU, the extra cuda12 or cuda13, "
                "and a home folder or CUPY_CACHE_DIR that it can write."
            )
        yield from marker_gate.run(receipt.marker, device, options.markers, options.shape, witness)

    _run_gate(receipt.marker, marker_cases(), device, give_up)
    if options.waive_sampling:
        receipt.sampling.status = WAIVED
    elif receipt.marker.status == PASSED:
        _run_gate(receipt.sampling, sampling_gate.run(receipt.sampling, device, build), device, give_up)
    return receipt


def _describe(device: Any) -> Device:
    if device.type != "cuda":
        return {"type": "cpu", "name": "Triton's interpreter", "uuid": None}
    properties = torch.cuda.get_device_properties(device)
    capability = f"{properties.major}.{properties.minor}"
    uuid = f"GPU-{properties.uuid}"
    return Device(type="cuda", index=device.index, name=properties.name, uuid=uuid, capability=capability)


def _run_gate(gate: GateResult, cases: Iterable[CaseResult], device: Any, give_up: Callable[[], None]) -> None:
    def expire() -> None:
        gate.status, gate.seconds = FAILED, gate.limit_s
        gate.cases.insert(0, CaseResult(gate.running, f"it did not finish in {gate.limit_s:g} s", _CHECK_THE_DEVICE))
        give_up()

    watchdog = threading.Timer(gate.limit_s, expire)
    watchdog.daemon = True
    started = time.monotonic()
    watchdog.start()
    try:
        meter = MemoryMeter(device)
        gate.cases += cases
        gate.peak_bytes = meter.peak()
        _give_back_memory(device)
        if gate.peak_bytes is not None and gate.peak_bytes > gate.limit_bytes:
            problem = f"its tensors peaked at {gate.peak_bytes >> 20} MiB, above the limit of {gate.limit_bytes >> 20}"
            gate.cases.append(
                CaseResult("memory", problem, "Run `markertrace patch check`: this sampler is not as listed.")
            )
    except MarkertraceError:
        raise
    except Exception as error:
        if advice := _advice_for_the_machine(error):
            raise MarkertraceError(f"The {gate.name} gate cannot run here: {error!s:.300}. {advice}") from None
        fix = f"Run `markertrace patch check` on this vLLM. {_CHECK_THE_DEVICE}"
        gate.cases.append(CaseResult(gate.running, f"it raised {error!r:.400}", fix))
    finally:
        watchdog.cancel()
        watchdog.join()
    gate.seconds = time.monotonic() - started
    gate.status = FAILED if gate.failure else PASSED


def _advice_for_the_machine(error: Exception) -> str:
    """Some faults say nothing about vLLM."""
    if isinstance(error, torch.OutOfMemoryError):
        return "Free about 1 GiB on the device."
    if "C compiler" in str(error):
        return "Triton builds its launcher with one: install gcc and Python's headers."
    return "Check that TMPDIR and TRITON_CACHE_DIR can be written." if isinstance(error, OSError) else ""


class MemoryMeter:
    """Tensor memory above what the device held at the start."""

    def __init__(self, device: Any) -> None:
        self._device, self._before = device, None
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            self._before = torch.cuda.memory_allocated(device)

    def peak(self) -> int | None:
        return None if self._before is None else int(torch.cuda.max_memory_allocated(self._device) - self._before)


def _give_back_memory(device: Any) -> None:
    """vLLM sizes its cache from what is free."""
    top_p = importlib.import_module("vllm.v1.sample.ops.topk_topp_triton")
    for name in ("_TRITON_BUFFER_CACHE", "_TRITON_TABLE_CACHE", "_TRITON_SPLIT_CACHE"):
        getattr(top_p, name, {}).clear()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
