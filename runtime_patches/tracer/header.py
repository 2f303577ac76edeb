"""Reads a rank's header from vLLM's worker and its configuration."""

from __future__ import annotations

from typing import Any

from markertrace.format.header import Build, Device, Header, Markers, SelftestSummary, Topology
from markertrace.format.roles import roles_in
from markertrace.runtime_patches.tracer.layout import Shape
from markertrace.runtime_patches.tracer.settings import StepPath, TracerSettings


def markers_of(config: Any) -> Markers:
    reasoning = config.reasoning_config
    names = ("reasoning_start_token_ids", "reasoning_end_token_ids", "natural_reasoning_end_token_ids")
    return Markers(*(tuple(getattr(reasoning, name, None) or ()) for name in names))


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
            sharded=bool(parallel.enable_batch_sharded_sampling),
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
