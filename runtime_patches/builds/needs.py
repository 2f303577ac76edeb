"""What each model runner's tracer, and each feature, needs of vLLM: the functions it hooks and the fields it reads."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from markertrace.format.header import V1, V2
from markertrace.runtime_patches.builds.files import Reader
from markertrace.runtime_patches.builds.releases import (
    APPLICATION,
    BUDGET,
    MODEL_CONFIG,
    OUTPUT_PROCESSOR,
    RUNNER,
    SAMPLER,
    SAMPLING_PARAMS,
    SCHEDULER,
    V1_BUDGET,
    V1_FILES,
    V1_REJECTION_SAMPLER,
    V1_RUNNER,
    V1_SAMPLER,
    V2_FILES,
    WATCHED_FILES,
    WORKER,
)

_ASYNC_OUTPUT = "vllm/v1/worker/gpu/async_utils.py"
_SCHEDULER_OUTPUT = "vllm/v1/core/sched/output.py"
_V1_BATCH = "vllm/v1/worker/gpu_input_batch.py"


@dataclass(frozen=True)
class Hook:
    """A function of vLLM that the tracer wraps or relies on."""

    file: str
    name: str
    #: The parameters that it must begin with. This is set where any body will do, because the tracer only wraps
    #: the call and reads device state afterwards. Otherwise the body must have a pinned fingerprint.
    leading: tuple[str, ...] | None = None

    @property
    def key(self) -> str:
        """Both runners have a class named GPUModelRunner, so a name alone is not enough."""
        return f"{self.file}:{self.name}"


@dataclass(frozen=True)
class Fields:
    """Names that the tracer reads from a class, or from the module if `owner` is empty. They need only exist."""

    file: str
    owner: str
    names: tuple[str, ...]


def _fields(file: str, owner: str, names: str) -> Fields:
    return Fields(file, owner, tuple(names.split()))


@dataclass(frozen=True)
class HookGroup:
    """What one part of markertrace needs. A build is recognised for each group on its own."""

    name: str
    hooks: tuple[Hook, ...]
    fields: tuple[Fields, ...] = ()

    @property
    def pinned_hooks(self) -> tuple[Hook, ...]:
        return tuple(hook for hook in self.hooks if hook.leading is None)

    @property
    def files(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*(hook.file for hook in self.hooks), *(each.file for each in self.fields)]))


@dataclass(frozen=True)
class RunnerNeeds:
    """What it takes to trace one of vLLM's model runners."""

    name: str
    runner_file: str
    #: A build that lacks this file has no thinking budget on this runner.
    budget_file: str
    hashed_files: tuple[str, ...]
    tracing: HookGroup
    #: The worker's part of live verdicts.
    live: HookGroup


#: What a worker reads on either runner. A field that only some releases have is read with a default, and is not here.
WORKER_FIELDS = (
    _fields(
        "vllm/config/vllm.py",
        "VllmConfig",
        "model_config parallel_config reasoning_config speculative_config structured_outputs_config",
    ),
    _fields("vllm/config/structured_outputs.py", "StructuredOutputsConfig", "reasoning_parser_plugin"),
    _fields(
        MODEL_CONFIG,
        "ModelConfig",
        "enable_sleep_mode hf_config logits_processors max_model_len revision runner_type served_model_name",
    ),
    _fields(
        "vllm/config/parallel.py",
        "ParallelConfig",
        "tensor_parallel_size pipeline_parallel_size data_parallel_size data_parallel_index "
        "decode_context_parallel_size prefill_context_parallel_size distributed_executor_backend",
    ),
    _fields(
        "vllm/config/reasoning.py",
        "ReasoningConfig",
        "reasoning_parser reasoning_start_token_ids reasoning_end_token_ids",
    ),
    _fields("vllm/config/speculative.py", "SpeculativeConfig", "rejection_sample_method"),
    _fields(
        SAMPLING_PARAMS,
        "SamplingParams",
        "thinking_token_budget eos_token_id extra_args ignore_eos max_tokens stop_token_ids top_k top_p",
    ),
    _fields(_SCHEDULER_OUTPUT, "SchedulerOutput", "finished_req_ids scheduled_new_reqs scheduled_cached_reqs"),
    _fields(WORKER, "WorkerBase", "vllm_config model_runner load_model compile_or_warm_up_model"),
    _fields("vllm/distributed/parallel_state.py", "", "get_pp_group get_tp_group get_world_group"),
    _fields("vllm/reasoning/__init__.py", "", "ReasoningParserManager"),
    _fields("vllm/tokenizers/__init__.py", "", "cached_tokenizer_from_config"),
    _fields("vllm/utils/platform_utils.py", "", "is_uva_available"),
)
_INIT_DEVICE = Hook(WORKER, "WorkerWrapperBase.init_device", ("self",))

_V1_TRACING = HookGroup(
    "tracing on V1",
    (
        Hook(V1_BUDGET, "ThinkingBudgetStateHolder.apply_to_logits"),
        Hook(V1_BUDGET, "ThinkingBudgetStateHolder._apply_forcing_to_logits"),
        Hook(V1_SAMPLER, "Sampler.apply_logits_processors"),
        Hook(V1_REJECTION_SAMPLER, "RejectionSampler.forward"),
        Hook(V1_REJECTION_SAMPLER, "RejectionSampler.apply_logits_processors"),
        Hook(V1_REJECTION_SAMPLER, "RejectionSampler.parse_output"),
        Hook(V1_RUNNER, "GPUModelRunner._update_states"),
        Hook(V1_RUNNER, "GPUModelRunner._prepare_inputs"),
        Hook(V1_RUNNER, "GPUModelRunner._sample"),
        Hook(V1_RUNNER, "GPUModelRunner._bookkeeping_sync"),
        Hook(V1_RUNNER, "AsyncGPUModelRunnerOutput.get_output"),
        Hook(V1_RUNNER, "GPUModelRunner.load_model", ("self",)),
        Hook(V1_RUNNER, "GPUModelRunner.shutdown", ("self",)),
        _INIT_DEVICE,
    ),
    (
        *WORKER_FIELDS,
        _fields(
            V1_RUNNER,
            "GPUModelRunner",
            "device max_num_reqs max_model_len num_spec_tokens requests input_batch seq_lens discard_request_mask "
            "sampler rejection_sampler",
        ),
        _fields(V1_BUDGET, "ThinkingBudgetStateHolder", "_state has_tracked_requests"),
        _fields("vllm/v1/sample/metadata.py", "SamplingMetadata", "thinking_budget_state_holder"),
        _fields(_V1_BATCH, "InputBatch", "req_ids vocab_size sampling_metadata thinking_budget_state_holder"),
        _fields(_V1_BATCH, "CachedRequestState", "num_prompt_tokens prompt_token_ids output_token_ids sampling_params"),
        _fields("vllm/v1/spec_decode/metadata.py", "SpecDecodeMetadata", "num_draft_tokens cu_num_draft_tokens"),
        _fields(_SCHEDULER_OUTPUT, "CachedRequestData", "resumed_req_ids"),
    ),
)
_V1_LIVE = HookGroup(
    "live verdicts on V1",
    (
        # The order of our copy and vLLM's wait for the device rests on these three bodies.
        Hook(V1_RUNNER, "GPUModelRunner.sample_tokens"),
        Hook(V1_RUNNER, "GPUModelRunner._to_list"),
        Hook(V1_RUNNER, "AsyncGPUModelRunnerOutput.__init__"),
    ),
)

_V2_TRACING = HookGroup(
    "tracing on V2",
    (
        Hook(BUDGET, "_thinking_budget_kernel"),
        Hook(BUDGET, "apply_thinking_budget"),
        Hook(BUDGET, "_load_effective_token"),
        Hook(BUDGET, "ThinkingBudgetState.apply"),
        Hook(SAMPLER, "Sampler.apply_sampling_params"),
        Hook(RUNNER, "GPUModelRunner.sample"),
        Hook(RUNNER, "GPUModelRunner.add_requests"),
        Hook(RUNNER, "GPUModelRunner.finish_requests"),
        Hook(RUNNER, "GPUModelRunner.postprocess_sampled", ("self", "idx_mapping", "sampled_tokens", "num_sampled")),
        Hook(RUNNER, "GPUModelRunner.load_model", ("self",)),
        Hook(RUNNER, "GPUModelRunner.shutdown", ("self",)),
        _INIT_DEVICE,
    ),
    (
        *WORKER_FIELDS,
        _fields(RUNNER, "GPUModelRunner", "device parallel_config req_states sampler rejection_sampler"),
        _fields(SAMPLER, "Sampler", "req_states thinking_budget_state"),
        _fields(BUDGET, "ThinkingBudgetState", "use_thinking_budget"),
        _fields(
            "vllm/v1/worker/gpu/states.py",
            "RequestState",
            "device max_num_reqs max_model_len num_speculative_steps vocab_size prompt_len total_len req_id_to_index",
        ),
        _fields(_SCHEDULER_OUTPUT, "NewRequestData", "req_id prefill_token_ids sampling_params"),
    ),
)
_V2_LIVE = HookGroup(
    "live verdicts on V2",
    (
        # The order of our copy and vLLM's wait for the device rests on these three bodies.
        Hook(RUNNER, "GPUModelRunner.sample_tokens"),
        Hook(_ASYNC_OUTPUT, "AsyncOutput.__init__"),
        Hook(_ASYNC_OUTPUT, "AsyncOutput.get_output"),
    ),
)

#: Oldest first.
RUNNERS = {
    V1: RunnerNeeds(V1, V1_RUNNER, V1_BUDGET, V1_FILES, _V1_TRACING, _V1_LIVE),
    V2: RunnerNeeds(V2, RUNNER, BUDGET, V2_FILES, _V2_TRACING, _V2_LIVE),
}

FRONT_END = HookGroup(
    "front end",
    (
        Hook(OUTPUT_PROCESSOR, "RequestState._new_completion_output"),
        Hook(OUTPUT_PROCESSOR, "OutputProcessor.abort_requests"),
        Hook(OUTPUT_PROCESSOR, "OutputProcessor.add_request", ("self", "request")),
        Hook(OUTPUT_PROCESSOR, "OutputProcessor._finish_request", ("self", "req_state")),
        Hook("vllm/v1/engine/async_llm.py", "AsyncLLM.__init__", ("self", "vllm_config")),
        Hook("vllm/v1/engine/llm_engine.py", "LLMEngine.__init__", ("self", "vllm_config")),
    ),
    (
        _fields(OUTPUT_PROCESSOR, "OutputProcessor", "request_states"),
        _fields(
            OUTPUT_PROCESSOR,
            "RequestState",
            "request_id external_req_id request_index prompt_len prompt_token_ids detokenizer streaming_input",
        ),
    ),
)
_LIVE = HookGroup(
    "live verdicts",
    (
        # A note fits its tokens only if these two keep the first rows of a step, in order.
        Hook(SCHEDULER, "Scheduler.update_from_output"),
        Hook(OUTPUT_PROCESSOR, "OutputProcessor.process_outputs"),
        Hook("vllm/outputs.py", "RequestOutput.add"),
    ),
    (
        _fields("vllm/v1/engine/__init__.py", "EngineCoreOutput", "trace_headers"),
        _fields("vllm/envs.py", "", "VLLM_USE_RUST_FRONTEND"),
    ),
)
# In each of these two groups the first function must call the second, which is wrapped to add our middleware.
_HTTP = HookGroup(
    "the live field",
    (
        Hook(APPLICATION, "build_app"),
        Hook("vllm/entrypoints/serve/middleware/register.py", "init_entrypoints_middleware", ("args", "app")),
    ),
)
_EARLIER_HTTP = HookGroup(
    "the live field before 0.29",
    (
        Hook("vllm/entrypoints/openai/api_server.py", "build_app"),
        Hook("vllm/entrypoints/serve/__init__.py", "register_vllm_serve_api_routers", ("app",)),
    ),
)


def runners_with_a_budget(read: Reader) -> tuple[str, ...]:
    """Oldest first."""
    return tuple(name for name, runner in RUNNERS.items() if read(runner.budget_file) is not None)


def live_groups(read: Reader, runner: str | None) -> tuple[HookGroup, ...]:
    """All that live verdicts need of this build. A front end, which has no runner, passes None."""
    http = _EARLIER_HTTP if read(APPLICATION) is None else _HTTP
    in_the_worker = (RUNNERS[runner].live,) if runner else ()
    return (FRONT_END, _LIVE, http, *in_the_worker)


def _files_of(groups: Iterable[HookGroup]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*WATCHED_FILES, *(file for group in groups for file in group.files)]))


#: Each file that recognising a build may read.
CHECKED_FILES = _files_of([_V1_TRACING, _V1_LIVE, _V2_TRACING, _V2_LIVE, FRONT_END, _LIVE, _HTTP, _EARLIER_HTTP])
