"""A worker's start: refuse, run the gates, log the receipt, and only then let weights load."""

from __future__ import annotations

import datetime
import os
import sys
from typing import Any

from markertrace.errors import MarkertraceError, Refused
from markertrace.format.header import Build
from markertrace.runtime_patches.patches.provenance import describe_installed_build
from markertrace.runtime_patches.runners import refusals, v2_hooks
from markertrace.runtime_patches.tracer.header import header_of, markers_of, shape_of
from markertrace.runtime_patches.tracer.log import TraceLog, process_identity
from markertrace.runtime_patches.tracer.settings import Settings
from markertrace.selftests import gates
from markertrace.selftests.results import SelftestReceipt

#: How far apart ranks may be in all but the gates, such as in importing vLLM from a slow disk.
RANK_SKEW_S = 420.0


def start(worker: Any) -> None:
    try:
        _start(worker)
    except MarkertraceError as error:
        _say(str(error))  # on a line of its own: vLLM buries the exception in tracebacks
        raise


def _say(message: str) -> None:
    os.write(2, f"markertrace: {message}\n".encode(errors="replace"))


def _start(worker: Any) -> None:
    settings = Settings.read(os.environ)
    refusals.check_runner(worker.model_runner)
    refusals.check_config(worker.vllm_config)
    build = describe_installed_build()
    _wait_for_ranks(RANK_SKEW_S, "Set MARKERTRACE=1 on every node.")
    if worker.model_runner.is_last_pp_rank:  # no other stage samples
        _start_sampling_rank(worker, settings, build)
    _wait_for_ranks(RANK_SKEW_S + gates.LONGEST_RUN_S, "Its own message says why.")


def _start_sampling_rank(worker: Any, settings: Settings, build: Build) -> None:
    from vllm.distributed import get_tp_group

    group, runner = get_tp_group(), worker.model_runner
    process = process_identity(group.broadcast_object(os.urandom(4).hex()), group.rank_in_group)
    log = TraceLog(process, settings.open_sink(process))
    markers, shape = markers_of(worker.vllm_config), shape_of(runner)

    def timed_out(receipt: SelftestReceipt) -> None:
        log.announce(receipt.to_json(), None)
        _say(receipt.failure)
        sys.stdout.flush()
        os._exit(1)  # the worker's own thread is the one that hangs

    options = gates.GateOptions(markers, shape, waive_sampling=settings.waive_sampling_gate)
    receipt = gates.run(runner.device, build, options, timed_out)
    if receipt.failure:
        log.announce(receipt.to_json(), None)
        raise Refused(receipt.failure)

    header = header_of(worker, build, receipt.device, receipt.summary(), settings.detail)
    if not log.announce(receipt.to_json(), header.to_json()):
        _say(f"rank {group.rank_in_group}: the trace cannot be written. Requests will be unknown until there is room.")
    _say(f"rank {group.rank_in_group}: {receipt.headline}. Tracing to {settings.folder or 'standard output'}.")
    v2_hooks.install(worker, markers, shape, log, settings.detail == "steps")


def _wait_for_ranks(seconds: float, advice: str) -> None:
    import torch
    from vllm.distributed import get_world_group

    world = get_world_group()
    if world.world_size > 1:
        limit = datetime.timedelta(seconds=seconds)
        try:
            torch.distributed.monitored_barrier(world.cpu_group, limit, wait_all_ranks=True)
        except ValueError:  # not a plain Gloo group, so it cannot be given a time limit
            world.barrier()
        except RuntimeError:
            raise Refused(f"Another rank did not get through the tracer's start-up. {advice}") from None
