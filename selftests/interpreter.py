"""Lets Triton's interpreter run vLLM's sampler kernels on a CPU. Nothing here touches a kernel's source."""

from __future__ import annotations

import functools
import importlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

#: Read when triton and vLLM are imported, so set these first.
ENVIRONMENT = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "VLLM_TARGET_DEVICE": "cpu"}
_TOP_P_KERNELS = "vllm.v1.sample.ops.topk_topp_triton"
_COMPUTE_UNITS = 2  # each one is a program that the interpreter has to run in turn


def is_active() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def prepare() -> None:
    """Close the interpreter's gaps and drop its repeated set-up. The process can then never compile a kernel."""
    import numpy as np
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    def scalars(*bounds: Any, step: Any = None, **hints: Any) -> Iterator[Any]:
        # A compiled loop variable is a tensor, and kernels call its methods.
        for value in range(*bounds, *([] if step is None else [step])):
            yield tl.tensor(interpreter.TensorHandle(np.array([value], np.int32), tl.int32), tl.int32)

    stock_patch = interpreter._patch_lang
    patched: set[tuple[int, ...]] = set()
    seen: set[Any] = set()
    nothing_to_restore = interpreter._LangPatchScope()

    def patch_once(kernel: Any) -> Any:
        # The interpreter rebinds all of triton.language at every launch and every nested call.
        if kernel not in seen:
            seen.add(kernel)
            languages = tuple(id(v) for v in kernel.__globals__.values() if v is tl or v is tl.core)
            if languages not in patched:
                patched.add(languages)
                stock_patch(kernel)
                tl.range = scalars
                tl.tensor.__index__ = lambda self: int(self.handle.data.item())
        return nothing_to_restore

    interpreter._patch_lang = patch_once
    libdevice.log1p = lambda x: tl.tensor(interpreter.TensorHandle(np.log1p(x.handle.data), x.handle.dtype), x.type)
    _skip_idle_work(interpreter)
    _remember_types(tl, interpreter.interpreter_semantic)
    # Masked lanes overflow and take log(0) by design, as they do silently on a GPU.

    warnings.filterwarnings("ignore", category=RuntimeWarning, module=r"triton\.runtime\.interpreter")


def _skip_idle_work(interpreter: Any) -> None:
    numpy_type, known = interpreter._get_np_dtype, {}

    def cached_numpy_type(triton_type: Any) -> Any:
        name = triton_type.scalar.name
        if name not in known:
            known[name] = numpy_type(triton_type)
        return known[name]

    interpreter._get_np_dtype = cached_numpy_type
    # Overflow checks feed device assertions, which are off outside debug mode.
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)
    interpreter._validate_np_data_size = lambda *unused: True
    # The tensors are on the host already.
    interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *unused: None


def _remember_types(tl: Any, semantic: Any) -> None:
    """The interpreter runs the compiler's type checks on every operation, which costs more than the arithmetic."""
    stock_init, stock_check, shapes = tl.tensor.__init__, semantic.binary_op_type_checking_impl, {}

    def init(tensor: Any, handle: Any, type: Any) -> None:
        if type.name not in shapes:
            stock_init(tensor, handle, type)
            shapes[type.name] = tensor.shape, tensor.numel
        tensor.handle, tensor.type, tensor.dtype = handle, type, type.scalar
        tensor.shape, tensor.numel = shapes[type.name]

    def check(left: Any, right: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = left.__class__ is right.__class__ is tl.tensor
        if tensors and left.type.name == right.type.name and left.dtype.name in ("fp32", "int32", "uint32", "int64"):
            return left, right  # nothing to promote and nothing to broadcast
        return stock_check(left, right, *args, **kwargs)

    stock_block = tl.block_type.__init__
    blocks: dict[tuple[Any, ...], dict[str, Any]] = {}

    def block(kind: Any, element: Any, shape: Any) -> None:
        key = (element.name, *map(int, shape))
        if key not in blocks:
            stock_block(kind, element, shape)
            blocks[key] = vars(kind).copy()
        vars(kind).update(blocks[key])

    tl.tensor.__init__, tl.block_type.__init__, semantic.binary_op_type_checking_impl = init, block, check


def has_split_kernels() -> bool:
    """Whether this vLLM has kernels for top-p alone, as it does from 0.30."""
    return hasattr(importlib.import_module(_TOP_P_KERNELS), "_apply_topp_split")


@functools.cache
def route_top_p_as_on_cuda() -> None:
    """vLLM sends small top-p batches to its split kernels only on CUDA. Without this, a faulty release would pass."""
    kernels: Any = importlib.import_module(_TOP_P_KERNELS)
    sampler = importlib.import_module("vllm.v1.sample.ops.topk_topp_sampler")
    if not has_split_kernels():
        # Before 0.28, a GPU wheel with no GPU has no platform to ask.
        kernels.num_compute_units = lambda index=0: _COMPUTE_UNITS
        return
    stock = sampler.apply_top_k_top_p_triton

    def routed(logits: Any, k: Any, p: Any, *args: Any, **kwargs: Any) -> Any:
        if k is not None or p is None or not 0 < len(logits) <= kernels._SPLIT_MAX_BATCH:
            return stock(logits, k, p, *args, **kwargs)
        kernels._apply_topp_split(logits, None, p.float(), float("-inf"), _COMPUTE_UNITS)
        return logits

    sampler.apply_top_k_top_p_triton = routed  # type: ignore[attr-defined]
