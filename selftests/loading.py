"""Imports torch, Triton and vLLM in a process that is not a server, and says what is missing.

Call `open_device`, or `find_devices` and then `load_vllm`, before anything else imports Triton or vLLM.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import os
from pathlib import Path
from typing import Any

from markertrace.errors import MarkertraceError
from markertrace.format.header import CPU, CUDA, ROCM, Build
from markertrace.runtime_patches.patches.provenance import describe_build, describe_installed_build
from markertrace.selftests import interpreter


def open_device(kind: str, source: Path | None) -> tuple[Any, Build]:
    """The first device of that kind, ready to run the kernels of the vLLM that is returned with it."""
    device = find_devices(kind, source)[0]
    build = load_vllm(source, kind)
    if kind == CPU:
        interpreter.prepare()
        interpreter.route_top_p_as_on_cuda()
    return device, build


def find_devices(kind: str, source: Path | None) -> list[Any]:
    """Every visible GPU; or the CPU, with Triton set to interpret. `source` is an unpacked wheel, if one is used."""
    needed = ["torch", "triton", "numpy"] if source else ["torch", "triton", "numpy", "vllm"]
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise MarkertraceError(
            f"Not installed: {', '.join(missing)}. Install the vllm extra (uv pip install '.[vllm]'), "
            "or torch, triton and numpy alone and pass --vllm-source."
        )
    if kind == CPU:
        os.environ.update(interpreter.ENVIRONMENT)
        return [_imported("torch").device("cpu")]
    if interpreter.is_active():
        raise MarkertraceError(
            "TRITON_INTERPRET=1 is set, so no kernel would run on CUDA. Unset it, or use --device cpu."
        )
    torch = _imported("torch")
    if not torch.cuda.is_available():
        raise MarkertraceError(
            "There is no CUDA device that torch can use. Run this on a GPU, or check the logic alone with --device cpu."
        )
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def kind_of_gpu() -> str:
    """CUDA or ROCM. torch calls both `cuda`."""
    return ROCM if _imported("torch").version.hip else CUDA


def load_vllm(source: Path | None, kind: str) -> Build:
    """Make vLLM's sampler importable, from the unpacked wheel `source` or else from the installed package."""
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if source:
        return _load_unpacked_wheel(source, kind)
    _imported("vllm.v1.worker.cpu.shm" if kind == CPU else "vllm")  # on a CPU, vLLM's own stand-ins for CUDA
    _imported("vllm.v1.worker.gpu.spec_decode.rejection_sampler")
    return describe_installed_build()


def _load_unpacked_wheel(source: Path, kind: str) -> Build:
    from markertrace.selftests import source_tree

    root = source if (source / "vllm" / "v1").is_dir() else source.resolve().parent  # `vllm/` itself will do
    if not (root / "vllm" / "v1").is_dir() or not source.is_dir():
        raise MarkertraceError(f"{source} holds no vllm/ folder. Unzip a vLLM wheel, and pass that folder.")
    versions = (found.version for found in importlib.metadata.distributions(name="vllm", path=[str(root)]))
    build = describe_build(root, next(versions, "of unknown version"))
    source_tree.install(root, kind)
    return build


def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise MarkertraceError(
            f"{name} cannot be imported ({error!r:.300}). Reinstall it with its dependencies."
        ) from None
