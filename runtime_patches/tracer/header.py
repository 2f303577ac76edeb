"""Reads a rank's header from vLLM's worker and its configuration."""

from __future__ import annotations

from typing import Any

from markertrace.errors import Refused
from markertrace.format.header import Build, Device, Header, Markers, SelftestSummary, Topology
from markertrace.format.roles import roles_in
from markertrace.runtime_patches.tracer.layout import Shape
from markertrace.runtime_patches.tracer.settings import StepPath, TracerSettings


def markers_of(config: Any) -> Markers:
    reasoning = config.reasoning_config
    if reasoning is None or not (reasoning.reasoning_start_token_ids and reasoning.reasoning_end_token_ids):
        return Markers((), (), ())
    start, forced_end = tuple(reasoning.reasoning_start_token_ids), tuple(reasoning.reasoning_end_token_ids)
    if hasattr(reasoning, "natural_reasoning_end_token_ids"):
        return Markers(start, forced_end, tuple(reasoning.natural_reasoning_end_token_ids or ()))
    return Markers(start, forced_end, _parsers_end(config) or forced_end)


def _parsers_end(config: Any) -> tuple[int, ...]:
    """The reasoning parser's end marker, if it has one. From 0.28 on vLLM derives the natural end in this way."""
    from vllm.reasoning import ReasoningParserManager
    from vllm.tokenizers import cached_tokenizer_from_config

    name, plugin = config.reasoning_config.reasoning_parser, config.structured_outputs_config.reasoning_parser_plugin
    if not name:
        return ()
    try:
        if plugin and name not in ReasoningParserManager.list_registered():  # vLLM does not load it in a worker
            ReasoningParserManager.import_reasoning_parser(plugin)
        tokenizer = cached_tokenizer_from_config(config.model_config)
        text = ReasoningParserManager.get_reasoning_parser(name)(tokenizer).reasoning_end_str
        return tuple(tokenizer.encode(text, add_special_tokens=False)) if text else ()
    except Exception as error:
        raise Refused(
            f"The reasoning parser {name} could not be asked for its end marker ({error!r:.300}). "
            "Check that every node has the tokenizer and any --reasoning-parser-plugin, or serve vLLM 0.28 or later."
        ) from None


def header_of(
    config: Any,
    runner: str,
    shape: Shape,
    build: Build,
    device: Device,
    selftest: SelftestSummary,
    settings: TracerSettings,
    path: StepPath,
) -> Header:
    parallel, model = config.parallel_config, config.model_config
    return Header(
        build=build,
        model=model.served_model_name,
        revision=getattr(model.hf_config, "_commit_hash", None) or model.revision,
        ranks=parallel.tensor_parallel_size,
        topology=Topology(
            tp=parallel.tensor_parallel_size,
            dcp=parallel.decode_context_parallel_size,
            pp=parallel.pipeline_parallel_size,
            dp=parallel.data_parallel_size,
            dp_rank=parallel.data_parallel_index,
            drafts=shape.rows - 1,
            sharded=bool(getattr(parallel, "enable_batch_sharded_sampling", False)),  # new in 0.29
        ),
        markers=markers_of(config),
        shaping=_shaping(config),
        roles=roles_of(model),
        device=device,
        detail=settings.detail,
        tokens=settings.tokens,
        launches=path.launches,
        ring=path.ring,
        runner=runner,
        selftest=selftest,
    )


def _shaping(config: Any) -> list[str]:
    """What, besides the budget, can decide a token of any request on this server."""
    from importlib.metadata import entry_points

    acceptance = config.speculative_config.rejection_sample_method if config.speculative_config else "standard"
    present = {
        "custom_processors": config.model_config.logits_processors or entry_points(group="vllm.logits_processors"),
        "watermark": getattr(config, "watermark_config", None),
        "block_acceptance": acceptance == "block",
        "lenient_acceptance": acceptance not in ("standard", "block"),
    }
    return [name for name, value in present.items() if value]


def roles_of(model: Any) -> dict[str, list[int]]:
    from vllm.tokenizers import cached_tokenizer_from_config

    try:
        return roles_in(cached_tokenizer_from_config(model).get_added_vocab())
    except Exception:  # only findings use these, and the analyzer can take them from --tokenizer or --family
        return {}
