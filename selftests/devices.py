"""What a device really is, its memory, and where the kernels compiled for it are kept."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from markertrace.format.header import CPU, ROCM, Device
from markertrace.selftests.loading import kind_of_gpu


def describe(device: Any) -> Device:
    if device.type != "cuda":
        return Device(type=CPU, name="Triton's interpreter", uuid=None)
    properties = torch.cuda.get_device_properties(device)
    described = Device(type=kind_of_gpu(), index=device.index, name=properties.name, uuid=f"GPU-{properties.uuid}")
    if described["type"] == ROCM:
        described["capability"] = properties.gcnArchName
        described["hip"] = torch.version.hip
    else:
        described["capability"] = f"{properties.major}.{properties.minor}"
        described["confidential_compute"] = _is_confidential()
    return described


def _is_confidential() -> bool | None:
    """None if the driver does not say. Only vLLM 0.35 asks it, but every release ships these bindings."""
    try:
        nvml = importlib.import_module("vllm.third_party.pynvml")
        nvml.nvmlInit()
        try:
            return bool(nvml.nvmlSystemGetConfComputeState().ccFeature)
        finally:
            nvml.nvmlShutdown()
    except Exception:  # no NVML, or a driver from before Confidential Computing
        return None


def free_bytes(device: Any) -> int | None:
    """As the driver counts it, so loaded kernels and other processes are included. None on a CPU."""
    return int(torch.cuda.mem_get_info(device)[0]) if device.type == "cuda" else None


class MemoryMeter:
    """Tensor memory above what the device held at the start."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._before = None
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            self._before = torch.cuda.memory_allocated(device)

    def peak(self) -> int | None:
        if self._before is None:
            return None
        return int(torch.cuda.max_memory_allocated(self._device) - self._before)


def give_back_memory(device: Any) -> None:
    """Free all that a gate left behind, as vLLM sizes its cache from what is free."""
    top_p = importlib.import_module("vllm.v1.sample.ops.topk_topp_triton")
    for name in ("_TRITON_BUFFER_CACHE", "_TRITON_TABLE_CACHE", "_TRITON_SPLIT_CACHE"):
        getattr(top_p, name, {}).clear()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


@contextlib.contextmanager
def kernels_cached_beside_vllms() -> Iterator[None]:
    """Keep compiled kernels under VLLM_CACHE_ROOT, which is the folder that deployments mount.

    vLLM points Triton there only later, and would take a setting left behind for the user's choice.
    """
    folder = Path(importlib.import_module("vllm.envs").VLLM_CACHE_ROOT, "markertrace", "triton_cache")
    if {"TRITON_CACHE_DIR", "TRITON_HOME"} & os.environ.keys() or not _make_usable(folder):
        yield
        return
    os.environ["TRITON_CACHE_DIR"] = str(folder)
    try:
        yield
    finally:
        del os.environ["TRITON_CACHE_DIR"]


def _make_usable(folder: Path) -> bool:
    """A server that compiles nothing else can run with a VLLM_CACHE_ROOT that is read-only, or mounted noexec."""
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK) and not os.statvfs(folder).f_flag & os.ST_NOEXEC  # Triton loads a library from it
