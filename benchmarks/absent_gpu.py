"""Lets the host side of a GPU step run with no GPU: Triton compiles and dispatches, and nothing is launched."""

import importlib.util
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import CompiledKernel

from markertrace.selftests import source_tree

launches = 0


class Driver:
    def __init__(self, architecture=90):
        self.get_current_device = lambda: architecture
        self.get_current_stream = lambda device=None: 0
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)


def _count(*args):
    global launches
    launches += 1


def _load_nothing(kernel):
    kernel._run, kernel.module, kernel.function = _count, 1, 1


def install(wheel=None):
    """vLLM comes from that unpacked wheel, or else from the files of the installed one."""
    triton.runtime.driver.set_active(Driver())
    CompiledKernel._init_handles = _load_nothing
    source_tree.install(wheel or Path(importlib.util.find_spec("vllm").origin).parent.parent, "cpu")
