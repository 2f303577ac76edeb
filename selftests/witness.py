"""CuPy as a witness that shares no compiler with Triton and no bindings with torch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch

from markertrace.errors import MarkertraceError

KERNEL_SOURCE = Path(__file__).with_name("read_stores.cu")
_THREADS = 256


class WitnessFault(Exception):
    """CuPy raised while it read. That says nothing about vLLM, and the witness is now absent."""


class Witness:
    """Reads stores back from the device. `facts` is CuPy's account of the device, or why there is none."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self.failed = False
        self.facts: dict[str, Any] = {"present": False, "reason": "this is not a CUDA device"}
        if device.type != "cuda":
            return
        try:
            self._load()
        except ModuleNotFoundError:
            self.facts["reason"] = "CuPy is not installed"
        except Exception as error:  # such as a CuPy for another CUDA
            self._fail(f"CuPy does not work here ({error!r:.200})")

    @property
    def present(self) -> bool:
        return bool(self.facts["present"])

    def read(self, logits: Any, floor: float) -> list[list[int]]:
        """For each row of float32 logits: how many are at or above `floor`, and the highest such token."""
        found = torch.zeros(len(logits), 2, dtype=torch.int32, device=logits.device)
        torch.cuda.synchronize(self._device)  # a fault in one of vLLM's kernels is raised here, and is not CuPy's
        try:
            self._launch(logits, floor, found)
        except Exception as error:
            self._fail(f"CuPy failed while it read the stores ({error!r:.200})")
            self._require_a_usable_device()
            raise WitnessFault from None
        return list(found.tolist())

    def _load(self) -> None:
        import cupy

        self._cupy, runtime = cupy, cupy.cuda.runtime
        with cupy.cuda.Device(self._device.index):
            self._kernel = cupy.RawKernel(KERNEL_SOURCE.read_text(), "read_stores")
            self._kernel.compile()
        self.facts = {
            "present": True,
            "version": cupy.__version__,
            "device": runtime.getDeviceProperties(self._device.index)["name"].decode(),
            "driver": runtime.driverGetVersion(),
            "runtime": runtime.runtimeGetVersion(),
        }

    def _launch(self, logits: Any, floor: float, found: Any) -> None:
        arguments = (
            np.uint64(logits.data_ptr()),
            np.int64(logits.stride(0)),
            np.int32(logits.shape[1]),
            np.float32(floor),
            np.uint64(found.data_ptr()),
        )
        with self._cupy.cuda.Device(self._device.index) as device:
            self._kernel((len(logits),), (_THREADS,), arguments)
            device.synchronize()

    def _fail(self, reason: str) -> None:
        self.failed = True
        self.facts = {"present": False, "reason": reason}

    def _require_a_usable_device(self) -> None:
        """Some faults end all use of the device in this process."""
        try:
            torch.cuda.synchronize(self._device)
        except RuntimeError:
            raise MarkertraceError(
                f"{self.facts['reason']}, and left the device unusable. The gates do not need CuPy: uninstall it."
            ) from None
