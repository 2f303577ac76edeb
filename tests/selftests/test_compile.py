"""Our kernels compile for real GPUs, with none at hand. Nothing is launched."""

import json
import subprocess
import sys

import pytest

from markertrace.selftests.witness import KERNEL_SOURCE
from tests.conftest import ROOT
from tests.selftests.test_command import PLAIN_ENVIRONMENT

ARCHITECTURES = (90, 100, 120)


def test_the_triton_kernels_compile_once_for_each_architecture(tmp_path):
    command = [sys.executable, "-m", "tests.selftests.compile_only", *map(str, ARCHITECTURES)]
    built = json.loads(
        subprocess.check_output(command, cwd=ROOT, env=PLAIN_ENVIRONMENT | {"TRITON_CACHE_DIR": str(tmp_path)})
    )
    # One binary for each count of rows, whatever the sizes, strides and alignments: nothing compiles on a live request.
    kernels = ("note_stores", "note_no_launch", "gather_slabs", "note_write", "gather_sampled")
    assert built == {f"sm_{arch} {name}": 2 for arch in ARCHITECTURES for name in kernels}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_cupy_kernel_compiles(architecture):
    pytest.importorskip("cupy")
    from cupy_backends.cuda.libs import nvrtc

    program = nvrtc.createProgram(KERNEL_SOURCE.read_text(), KERNEL_SOURCE.name, [], [])
    nvrtc.compileProgram(program, [f"--gpu-architecture=sm_{architecture}"])
    assert b"read_stores" in nvrtc.getCUBIN(program)
