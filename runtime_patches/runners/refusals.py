"""Servers that cannot be traced exactly, each refused by name, and before weights load wherever that can be."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from markertrace.errors import MarkertraceError, Refused
from markertrace.format.families import FAMILIES
from markertrace.runtime_patches.tracer.header import markers_of
from markertrace.runtime_patches.tracer.tracer import Tracer

OR_OFF = "or serve without MARKERTRACE=1"


def say(message: str) -> None:
    """Tell the operator, on a line of its own."""
    os.write(2, f"markertrace: {message}\n".encode(errors="replace"))


@contextlib.contextmanager
def errors_said() -> Iterator[None]:
    """Say why a start stops, as vLLM buries the exception in tracebacks."""
    try:
        yield
    except MarkertraceError as error:
        say(str(error))
        if os.environ.get("MARKERTRACE_LIVE", "") in ("1", "metrics") and "MARKERTRACE_LIVE" not in str(error):
            say("MARKERTRACE_LIVE turns the tracer on too, as markertrace.enable() does. To go without, unset it.")
        raise


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def check_methods(runner: Any, vllm_class: str, methods: Iterable[str]) -> None:
    """A subclass may not replace the methods whose bodies the tracer relies on."""
    for method in methods:
        owner = next(cls for cls in type(runner).__mro__ if method in vars(cls))
        if class_name(owner) != vllm_class:
            raise Refused(f"{class_name(owner)} replaces the runner's {method}. Use vLLM's own runner, {OR_OFF}.")


def check_config(config: Any) -> None:
    model, speculative = config.model_config, config.speculative_config
    if model.runner_type != "generate":
        raise Refused(f"This is a {model.runner_type} model, so it samples no tokens. Unset MARKERTRACE for it.")
    if getattr(model, "is_diffusion", False):  # new in 0.24
        raise Refused("Diffusion models bring their own sampler, which cannot be traced. Unset MARKERTRACE for it.")
    if not all(markers_of(config)):
        raise Refused(_why_no_markers(getattr(config.reasoning_config, "reasoning_parser", "")))
    if speculative and speculative.rejection_sample_method == "synthetic":
        raise Refused(
            "Synthetic acceptance commits drafts whatever the budget stored. "
            f'Set rejection_sample_method to "standard", {OR_OFF}.'
        )
    if getattr(config.parallel_config, "enable_elastic_ep", False):
        raise Refused(f"Elastic expert parallelism adds ranks that no gate has seen. Turn it off, {OR_OFF}.")
    if config.parallel_config.prefill_context_parallel_size > 1:
        raise Refused(f"Prefill context parallelism cannot be traced. Set its size to 1, {OR_OFF}.")


def _why_no_markers(parser: str) -> str:
    if not parser:
        return (
            "The server has no reasoning markers, so it has no thinking budget to trace. "
            f"Add --reasoning-parser or --reasoning-config, {OR_OFF}."
        )
    cause = f"The reasoning parser {parser} gives vLLM no markers, so the server has no thinking budget to trace."
    for family in FAMILIES.values():
        if parser in family.parsers_without_markers:
            return f"{cause} Keep the parser and add {_reasoning_flag(family.open, family.close)}, {OR_OFF}."
    flag = _reasoning_flag("OPEN", "CLOSE")
    return f"{cause} Add {flag} with the text that opens and closes this model's reasoning, {OR_OFF}."


def _reasoning_flag(opening: str, close: str) -> str:
    value = json.dumps({"reasoning_start_str": opening, "reasoning_end_str": close}, separators=(",", ":"))
    return f"--reasoning-config {shlex.quote(value)}"


def check_sampler(sampler: Any, known: Collection[str]) -> None:
    if sampler is not None and (name := class_name(type(sampler))) not in known:
        raise Refused(f"The model samples with {name}, which cannot be traced. Unset MARKERTRACE.")


def check_warm_up(tracer: Tracer) -> None:
    """Warm-up is the first time that the hooks meet the runner's own tensors. A fault there would recur in serving."""
    if tracer.first_fault:
        raise Refused(
            f"The tracer failed during vLLM's warm-up, so requests would be unknown ({tracer.first_fault:.400}). "
            f"Report this with the log. Try MARKERTRACE_LAUNCHES=plain and no MARKERTRACE_RING, {OR_OFF}."
        )
