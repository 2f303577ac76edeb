"""Imports torch, Triton and vLLM in a process that is not a server, and says what is missing.

Call `open_device`, or `find_devices` and then `load_vllm`, before anything else imports Triton or vLLM.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import os
from pathlib import Path
from typing import Any, NamedTuple

from markertrace.errors import MarkertraceError
from markertrace.format.header import CPU, CUDA, ROCM, V1, V2, Build
from markertrace.runtime_patches.builds.files import Reader, folder_reader, installed_reader
from markertrace.runtime_patches.builds.needs import runners_with_a_budget
from markertrace.runtime_patches.patches.identify import main_runner
from markertrace.runtime_patches.patches.provenance import describe_build, describe_installed_build
from markertrace.selftests import interpreter

#: Each imports the rest of its runner's sampler.
_REJECTION_SAMPLERS = {V1: "vllm.v1.sample.rejection_sampler", V2: "vllm.v1.worker.gpu.spec_decode.rejection_sampler"}


def open_device(kind: str, source: Path | None) -> tuple[Any, Build]:
    """The first device of that kind, ready to run the kernels of the vLLM that is returned with it."""
    device = find_devices(kind, source)[0]
    build = load_vllm(source, kind).build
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


class LoadedVllm(NamedTuple):
    build: Build
    runner: str


def load_vllm(source: Path | None, kind: str, runner: str | None = None) -> LoadedVllm:
    """Make a runner's sampler importable, from the unpacked wheel `source` or else from the installed package.

    By default it is the newest runner that has a thinking budget.
    """
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if source:
        return _load_unpacked_wheel(source, kind, runner)
    _imported("vllm.v1.worker.cpu.shm" if kind == CPU else "vllm")  # on a CPU, vLLM's own stand-ins for CUDA
    runner = _runner_to_test(installed_reader(), runner)
    _imported(_REJECTION_SAMPLERS[runner])
    return LoadedVllm(describe_installed_build(runner), runner)


def _load_unpacked_wheel(source: Path, kind: str, runner: str | None) -> LoadedVllm:
    from markertrace.selftests import source_tree

    root = source if (source / "vllm" / "v1").is_dir() else source.resolve().parent  # `vllm/` itself will do
    if not (root / "vllm" / "v1").is_dir() or not source.is_dir():
        raise MarkertraceError(f"{source} holds no vllm/ folder. Unzip a vLLM wheel, and pass that folder.")
    runner = _runner_to_test(folder_reader(root), runner)
    versions = (found.version for found in importlib.metadata.distributions(name="vllm", path=[str(root)]))
    build = describe_build(root, next(versions, "of unknown version"), runner)
    source_tree.install(root, kind)
    return LoadedVllm(build, runner)


def _runner_to_test(read: Reader, wanted: str | None) -> str:
    main = main_runner(read)
    if wanted and wanted not in runners_with_a_budget(read):
        raise MarkertraceError(f"This vLLM has no thinking budget on the {wanted.upper()} runner. Use --runner {main}.")
    return wanted or main


def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise MarkertraceError(
            f"{name} cannot be imported ({error!r:.300}). Reinstall it with its dependencies."
        ) from None
