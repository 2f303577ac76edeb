"""CuPy as a witness that shares no compiler with Triton and no bindings with torch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch

KERNEL_SOURCE = Path(__file__).with_name("read_stores.cu")
_THREADS = 256


class Witness:
    def __init__(self, device: Any) -> None:
        self._device = device
        self.facts: dict[str, Any] = {"present": False, "reason": "this is not a CUDA device"}
        if device.type != "cuda":
            return
        try:
            import cupy

            self._cupy, runtime = cupy, cupy.cuda.runtime
            with cupy.cuda.Device(device.index):
                self._kernel = cupy.RawKernel(KERNEL_SOURCE.read_text(), "read_stores")
                self._kernel.compile()
            self.facts = {
                "present": True,
                "version": cupy.__version__,
                "device": runtime.getDeviceProperties(device.index)["name"].decode(),
                "driver": runtime.driverGetVersion(),
                "runtime": runtime.runtimeGetVersion(),
            }
        except ModuleNotFoundError:
            self.facts["reason"] = "CuPy is not installed"
        except Exception as error:  # a CuPy for another CUDA says nothing about vLLM
            self.facts["reason"] = f"CuPy does not work here ({error!r:.200})"

    @property
    def present(self) -> bool:
        return bool(self.facts["present"])

    def read(self, logits: Any, floor: float) -> list[list[int]]:
        """For each row of float32 logits: how many are at or above `floor`, and the highest such token."""
        found = torch.zeros(len(logits), 2, dtype=torch.int32, device=self._device)
        torch.cuda.synchronize(self._device)
        with self._cupy.cuda.Device(self._device.index) as device:
            sizes = np.int64(logits.stride(0)), np.int32(logits.shape[1]), np.float32(floor)
            self._kernel(
                (len(logits),), (_THREADS,), (np.uint64(logits.data_ptr()), *sizes, np.uint64(found.data_ptr()))
            )
            device.synchronize()
        return list(found.tolist())
