"""Turns live verdicts on in a process, and refuses a server on which they cannot work."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from markertrace.errors import MarkertraceError, Refused
from markertrace.runtime_patches.builds.comparison import why_unrecognised
from markertrace.runtime_patches.builds.files import installed_reader
from markertrace.runtime_patches.builds.needs import live_groups
from markertrace.runtime_patches.frontend import hooks
from markertrace.runtime_patches.live import engine, front_hooks, outlets
from markertrace.runtime_patches.live.follower import Follower
from markertrace.runtime_patches.live.judging import LiveJudge
from markertrace.runtime_patches.live.switch import SWITCH, LiveMode, live_mode
from markertrace.runtime_patches.runners.interface import Runner
from markertrace.runtime_patches.tracer.header import markers_of, roles_of


def register() -> None:
    """Call in each of vLLM's processes, as none says whether it will hold an engine core or a front end."""
    with contextlib.suppress(ImportError):  # the workers refuse such a build, and name the function
        engine.install()
    hooks.subscribe("live verdicts", _follow)


def check_server(runner: str | None = None) -> None:
    """Call in each worker, with its runner's name, before weights load. A front end has no runner."""
    from vllm import envs

    if envs.VLLM_USE_RUST_FRONTEND:
        raise Refused(
            "Live verdicts are made in vLLM's Python front end, and VLLM_USE_RUST_FRONTEND=1 replaces that with the "
            f"Rust one. Unset it, or unset {SWITCH}."
        )
    if differences := why_unrecognised(*live_groups(installed_reader(), runner)):
        raise Refused(
            f"Live verdicts cannot be had from this vLLM: {differences}. Use a listed release, or unset {SWITCH}."
        )


def check_ranks_agree(group: Any, is_live: bool) -> None:
    """Every rank calls this, live or not. Under sharded sampling, ranks that differed would wait for each other."""
    if group.broadcast_object(is_live) != is_live:
        raise Refused(f"{SWITCH} is set for some ranks only. Set it alike on every node.")


def hook_runner(runner: Runner[Any], tracer: Any) -> None:
    from markertrace.runtime_patches.live import worker  # it imports Triton, which a front end does without

    worker.install(runner.model_runner, tracer)


def _follow(client: Any) -> Follower:
    """`client` is an AsyncLLM or an LLMEngine. The operator asked for verdicts, so it must not start without them."""
    try:
        return _new_follower(client, live_mode(os.environ))
    except MarkertraceError as error:
        raise Refused(str(error)) from None
    except Exception as error:
        raise Refused(f"Live verdicts could not be set up: {error!r}. Report this, and unset {SWITCH}.") from error


def _new_follower(client: Any, mode: LiveMode) -> Follower:
    config, shows_verdicts = client.vllm_config, mode is LiveMode.OUTPUTS
    check_server()  # the workers may be on other nodes
    judge = LiveJudge(markers_of(config), roles_of(config.model_config))
    follower = Follower(judge, config.model_config, outlets.listeners_for(config, mode), shows_verdicts)
    front_hooks.read_notes(client.output_processor, follower)
    if shows_verdicts:
        front_hooks.show_verdicts()
    return follower
