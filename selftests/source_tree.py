"""Imports the sampler of an unpacked vLLM wheel, unmodified, with only torch, triton and numpy installed.

The files that the gates exercise come from the wheel. What they import from the rest of vLLM is answered here, and
a name that is not answered raises if it is ever called.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.abc
import importlib.util
import logging
import os
import sys
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from markertrace.selftests.sampler_modules import is_taken_from_the_wheel


@dataclass
class SamplingParams:
    """The settings that the sampler and the tracer read, with vLLM's defaults."""

    seed: int | None = None
    max_tokens: int = 16
    thinking_token_budget: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    min_tokens: int = 0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    ignore_eos: bool = False
    stop_token_ids: Sequence[int] = ()
    all_stop_token_ids: set[int] = field(default_factory=set)
    logit_bias: dict[int, float] | None = None
    logprobs: int | None = None
    eos_token_id = logprob_token_ids = extra_args = None
    allowed_token_ids = bad_words_token_ids = structured_outputs = None


class _Platform:
    simple_compile_backend = "eager"

    def __init__(self, device_type: str) -> None:
        self.device_type = device_type

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("is_"):
            raise AttributeError(name)
        return lambda *args: self.device_type == "cuda" and name in ("is_cuda", "is_cuda_alike")


class _QuietLogger:
    def __getattr__(self, name: str) -> Any:
        return getattr(logging.getLogger("vllm"), name) if name == "isEnabledFor" else lambda *args, **kwargs: None


class _CopiedBuffer:
    """vLLM shows host memory to the device through its C extension. A copy gives the kernels the same values."""

    device_type = "cpu"

    def __init__(self, size: Any, dtype: Any) -> None:
        self.cpu = torch.zeros(size, dtype=dtype, device="cpu")
        self.np = self.cpu.numpy()
        self._on_device = self.cpu.to(self.device_type)

    def _copied(self, count: int | None = None) -> Any:
        return self._on_device[:count].copy_(self.cpu[:count])

    uva: Any = _copied


class _EarlierCopiedBuffer(_CopiedBuffer):
    """Before 0.30, `uva` is a tensor and not a method."""

    uva = property(_CopiedBuffer._copied)


def _to_device(data: Any, device: Any = None, dtype: Any = None, out: Any = None) -> Any:
    tensor = torch.as_tensor(data, dtype=dtype)
    return tensor.to(device, copy=True) if out is None else out.copy_(tensor)


def _answers(device_type: str) -> dict[str, Any]:
    import triton
    from triton.language.extra import libdevice

    def compute_units(index: int | None = 0) -> int:
        return int(torch.cuda.get_device_properties(index).multi_processor_count) if device_type == "cuda" else 2

    return {
        "triton": triton,
        "tl": triton.language,
        "tldevice": libdevice,
        "HAS_TRITON": True,
        "current_platform": _Platform(device_type),
        "rocm_aiter_ops": SimpleNamespace(is_enabled=lambda: False),
        "num_compute_units": compute_units,
        "init_logger": lambda name: _QuietLogger(),
        "random_uuid": lambda: uuid.uuid4().hex,
        "SamplingParams": SamplingParams,
        "async_tensor_h2d": _to_device,
        "gpu_sync_allowed": lambda *args, **kwargs: contextlib.nullcontext(),
        "is_uva_available": lambda: False,
        "is_pin_memory_available": lambda: False,
        "PIN_MEMORY": False,
        "MAX_LOGPROB_TOKEN_IDS": 128,
        "PROCESSED_LOGPROBS_MODES": ("processed_logits", "processed_logprobs"),
        "TORCH_DTYPE_TO_ARRAY_TYPECODE": {torch.float32: "f", torch.int32: "i", torch.int64: "q"},
    }


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, root: Path, answers: dict[str, Any]) -> None:
        self._root, self._answers = root, answers

    def _file(self, name: str) -> Path | None:
        path = self._root / f"{name.replace('.', '/')}.py"
        return path if is_taken_from_the_wheel(name) and path.is_file() else None

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "vllm":
            return None
        file = self._file(name)
        return importlib.util.spec_from_file_location(name, file) if file else ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: self._answer(module.__name__, name)

    def _answer(self, module: str, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if self._file(f"{module}.{name}"):
            return importlib.import_module(f"{module}.{name}")
        if name in self._answers:
            return self._answers[name]

        def absent(*args: Any, **kwargs: Any) -> None:
            raise RuntimeError(f"{module}.{name} is not available with --vllm-source; test an installed vLLM instead")

        return type(name, (), {"__init__": absent})


def install(root: Path, device_type: str) -> None:
    """`root` holds `vllm/`. For the rest of the process, that is the vLLM which is imported."""
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    sys.meta_path.insert(0, _Finder(root, _answers(device_type)))
    _CopiedBuffer.device_type = device_type
    buffers: Any = importlib.import_module("vllm.v1.worker.gpu.buffer_utils")
    stand_in = _CopiedBuffer if hasattr(buffers.UvaBuffer, "uva") else _EarlierCopiedBuffer
    buffers.UvaBuffer = buffers.NonUvaBuffer = stand_in
