"""A worker's start: refuse, run the gates, log the receipt, and only then let weights load."""

from __future__ import annotations

import datetime
import functools
import os
import sys
from typing import Any

from markertrace.analyzers.findings.v1_faults import STORE_ON_FIRST_ROW, misplaces_stores
from markertrace.errors import Refused
from markertrace.format.header import COPIED, MAPPED, Build
from markertrace.runtime_patches.live import start as live_start
from markertrace.runtime_patches.live.switch import LiveMode, live_mode
from markertrace.runtime_patches.patches.provenance import describe_installed_build
from markertrace.runtime_patches.runners import refusals
from markertrace.runtime_patches.runners.choice import runner_of
from markertrace.runtime_patches.runners.interface import Runner, TracerSetup
from markertrace.runtime_patches.runners.refusals import say
from markertrace.runtime_patches.runners.sleep import SLEEP_WARNING, sleep_wipes_markers
from markertrace.runtime_patches.tracer.disclosure import Disclosure
from markertrace.runtime_patches.tracer.header import header_of, markers_of
from markertrace.runtime_patches.tracer.log import TraceLog, process_identity
from markertrace.runtime_patches.tracer.settings import StepPath, TracerSettings, why_not_mapped
from markertrace.runtime_patches.tracer.sinks import Nowhere
from markertrace.selftests import devices, gates
from markertrace.selftests.results import SelftestReceipt

#: How far apart ranks may be in all but the gates, such as in importing vLLM from a slow disk.
RANK_SKEW_S = 420.0


def start(worker: Any) -> None:
    with refusals.errors_said():
        _start(worker)


def _start(worker: Any) -> None:
    from vllm.distributed import get_pp_group

    settings = TracerSettings.read(os.environ)
    runner = runner_of(worker.model_runner)
    # In this order, the first refusal names the cause: with no reasoning parser, V1 also has no budget to check.
    build = describe_installed_build(runner.name)
    refusals.check_config(worker.vllm_config)
    runner.check()
    if live_mode(os.environ) is not LiveMode.OFF:
        live_start.check_server(runner.name)
    _wait_for_ranks(RANK_SKEW_S, "Set MARKERTRACE=1 on every node.")
    if get_pp_group().is_last_rank:  # no other stage samples
        _start_sampling_rank(worker, runner, settings, build)
    _wait_for_ranks(RANK_SKEW_S + gates.MAX_RUN_S, "Its own message says why.")


def _start_sampling_rank(worker: Any, runner: Runner[Any], settings: TracerSettings, build: Build) -> None:
    from vllm.distributed import get_tp_group

    group, device = get_tp_group(), worker.model_runner.device
    process = process_identity(group.broadcast_object(os.urandom(4).hex()), group.rank_in_group)
    is_live, keeps_trace = live_mode(os.environ) is not LiveMode.OFF, os.environ.get("MARKERTRACE") == "1"
    live_start.check_ranks_agree(group, is_live)
    log = TraceLog(process, settings.open_sink(process) if keeps_trace else Nowhere())
    markers, shape = markers_of(worker.vllm_config), runner.shape()

    def timed_out(receipt: SelftestReceipt) -> None:
        log.announce(receipt.to_json(), None)
        say(receipt.failure)
        sys.stdout.flush()
        os._exit(1)  # the worker's own thread is the one that hangs

    rank = f"rank {group.rank_in_group}"
    wanted = StepPath(settings.path.launches, _safe_ring(settings.path.ring, device, rank))
    options = gates.GateOptions(
        markers, shape, settings.waive_sampling_gate, path=wanted, live=is_live, runner=runner.name
    )
    receipt = gates.run(device, build, options, timed_out)
    if receipt.failure:
        log.announce(receipt.to_json(), None)
        raise Refused(receipt.failure)

    path = StepPath(receipt.launches, wanted.ring)
    if path != wanted:
        say(f"{rank}: using plain launches, which are as exact and slower, as {receipt.marker.why_not_direct}.")
    header = header_of(worker.vllm_config, runner.name, shape, build, receipt.device, receipt.summary(), settings, path)
    if not log.announce(receipt.to_json(), header.to_json()):
        say(f"{rank}: the trace cannot be written. Requests will be unknown until there is room.")
    kept = f"Tracing to {settings.folder or 'standard output'}" if keeps_trace else "No trace without MARKERTRACE=1"
    say(f"{rank}: {receipt.headline}. {kept}.{' Live verdicts are on.' if is_live else ''}")
    if group.is_first_rank and misplaces_stores(header):
        say(f"warning: one request's budget can force a close into another's reply. {STORE_ON_FIRST_ROW.description}")
    if group.is_first_rank and sleep_wipes_markers(worker, runner.name):
        say(SLEEP_WARNING)
    disclosure = Disclosure(settings.markers_only, header.roles)
    setup = TracerSetup(markers, shape, log, settings.detail == "steps", path, disclosure)
    runner.install(worker, setup, functools.partial(live_start.hook_runner, runner) if is_live else None)


def _safe_ring(wanted: str, device: Any, rank: str) -> str:
    from vllm.utils.platform_utils import is_uva_available

    if wanted == MAPPED and (reason := why_not_mapped(devices.describe(device), is_uva_available())):
        say(f"{rank}: MARKERTRACE_RING=mapped is not used: {reason}.")
        return COPIED
    return wanted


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
