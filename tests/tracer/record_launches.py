"""Runs steps of vLLM's real sampler, compiled for sm_90, with a launcher that records and launches nothing.

Prints what the driver would have been given on the plain path and on the direct one.
"""

import json
import tempfile
from pathlib import Path

import torch
import triton
from triton.compiler import CompiledKernel

from benchmarks import absent_gpu
from markertrace.runtime_patches.runners import v2_tracer
from markertrace.runtime_patches.tracer.launchers import LAUNCHERS, DirectLauncher, PlainLauncher
from markertrace.runtime_patches.tracer.layout import Shape
from markertrace.runtime_patches.tracer.settings import StepPath
from markertrace.selftests.rig import Rig
from markertrace.selftests.round_trip import rig_log
from tests.tracer.rigs import MARKERS, OPEN, R

launches = []  # these keep their tensors alive, so no address is used twice


def load_a_recorder(kernel):
    kernel.module, kernel.function = 1, kernel.hash
    kernel._run = lambda *given: launches.append((kernel.name, given))


def described(launch, pointer):
    name, given = launch
    *grid, stream, function, metadata, _, enter_hook, exit_hook = given[:9]
    args = given[9:]
    return {
        "kernel": name,
        "binary": function,
        "call": [grid, stream, metadata, id(enter_hook), id(exit_hook)],
        "args": [[pointer(a), str(a.dtype), a.shape, a.stride()] if torch.is_tensor(a) else repr(a) for a in args],
    }


class Narrowing:
    def apply(self, logits, context):
        return logits.to(torch.bfloat16)


def misalign(batch):
    batch.expanded_local_pos = torch.cat([batch.expanded_local_pos[:1], batch.expanded_local_pos])[1:]


def narrow_the_slots(batch):
    batch.idx_mapping, batch.expanded_idx_mapping = batch.idx_mapping.int(), batch.expanded_idx_mapping.int()


def use_stream(stream):
    triton.runtime.driver.active.get_current_stream = lambda device=None: stream


def take_steps(path):
    """Steps for which Triton picks different binaries, and then the first again, each on a stream of its own."""
    launches.clear()
    use_stream(0)
    rig = Rig(torch.device("cpu"), MARKERS, Shape(4, 4, 40, 64))
    with tempfile.TemporaryDirectory() as folder:
        log = rig_log(Path(folder), MARKERS, "cpu")
        rig.tracer = v2_tracer.V2Tracer(rig.sampler, MARKERS, rig.shape, log, path=path)
    for name, budget in (("a", 3), ("b", 9), ("none", None)):
        rig.add(name, [OPEN, R], thinking_token_budget=budget, temperature=0.0)

    def step(names, drafts=0, width=40, change=lambda batch: None):
        use_stream(len(launches))
        batch = rig.batch({name: [R] * drafts for name in names})
        change(batch)
        rig.sample_and_commit(batch, torch.zeros(len(names) * (drafts + 1), width))

    step(["a"])
    step(["a", "b", "none"], drafts=3)
    step(["a"], width=48)  # a padded vocabulary: 16 now divides the stride
    step(["a", "b"], change=misalign)
    for names in (["none"], ["a"]):
        step(names)
        step(names, change=narrow_the_slots)
    rig.sampler.logits_processors.append(Narrowing())
    step(["a"])
    rig.sampler.logits_processors.pop()
    step(["a"])
    assert not rig.tracer.first_fault, rig.tracer.first_fault


def whole_steps(path):
    """Each path has a rig of its own, so a pointer is given as a buffer's number and an offset."""
    take_steps(path)
    buffers = {}

    def pointer(tensor):
        start = tensor.untyped_storage().data_ptr()
        return buffers.setdefault(start, len(buffers)), tensor.data_ptr() - start

    return [described(launch, pointer) for launch in launches]


def twin_launches(ring):
    """On one rig, each of the tracer's launches is made both ways, so the addresses themselves can be compared."""
    made = {PlainLauncher: [], DirectLauncher: []}

    class Twins:
        def __init__(self, kernel):
            self._launchers = [kind(kernel) for kind in made]

        def launch(self, *args):
            for launcher in self._launchers:
                before = len(launches)
                launcher.launch(*args)
                made[type(launcher)] += [described(launch, torch.Tensor.data_ptr) for launch in launches[before:]]

    LAUNCHERS["direct"] = Twins
    take_steps(StepPath("direct", ring))
    LAUNCHERS["direct"] = DirectLauncher
    return {"plain": made[PlainLauncher], "direct": made[DirectLauncher]}


if __name__ == "__main__":
    absent_gpu.install()
    CompiledKernel._init_handles, CompiledKernel.__del__ = load_a_recorder, lambda kernel: None
    found = {"triton": triton.__version__}
    for ring in ("copied", "mapped"):
        steps = {launcher: whole_steps(StepPath(launcher, ring)) for launcher in ("plain", "direct")}
        found[ring] = {"steps": steps, "twins": twin_launches(ring)}
    print(json.dumps(found))
