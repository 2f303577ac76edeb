"""vLLM's V2 model runner: what is refused, and where the tracer is hooked."""

from __future__ import annotations

from typing import Any

from markertrace.format.header import V2
from markertrace.runtime_patches.runners import refusals
from markertrace.runtime_patches.runners.interface import Runner, TracerSetup
from markertrace.runtime_patches.runners.v2_tracer import V2Tracer
from markertrace.runtime_patches.tracer.layout import Shape

_OBSERVED_METHODS = ("sample", "add_requests", "finish_requests")
_SAMPLERS = ("vllm.v1.worker.gpu.sample.sampler.Sampler", "vllm.v1.watermarking.gpu_sampler.GPUWatermarkSampler")
_REJECTION_SAMPLERS = ("vllm.v1.worker.gpu.spec_decode.rejection_sampler.RejectionSampler",)


class V2Runner(Runner[V2Tracer]):
    name = V2
    vllm_class = "vllm.v1.worker.gpu.model_runner.GPUModelRunner"

    def check(self) -> None:
        refusals.check_methods(self.model_runner, self.vllm_class, _OBSERVED_METHODS)

    def check_samplers(self) -> None:
        refusals.check_sampler(self.model_runner.sampler, _SAMPLERS)
        refusals.check_sampler(self.model_runner.rejection_sampler, _REJECTION_SAMPLERS)

    def shape(self) -> Shape:
        states = self.model_runner.req_states
        return Shape(states.max_num_reqs, states.num_speculative_steps + 1, states.vocab_size, states.max_model_len)

    def new_tracer(self, setup: TracerSetup) -> V2Tracer:
        return V2Tracer(self.model_runner.sampler, *setup)

    def trace_steps(self, tracer: V2Tracer) -> None:
        runner = self.model_runner
        sample, commit = runner.sample, runner.postprocess_sampled

        def traced_sample(hidden_states: Any, input_batch: Any, *args: Any, **kwargs: Any) -> Any:
            tracer.begin_step(input_batch.req_ids)
            return sample(hidden_states, input_batch, *args, **kwargs)

        def traced_commit(idx_mapping: Any, sampled_tokens: Any, num_sampled: Any, *args: Any, **kwargs: Any) -> Any:
            result = commit(idx_mapping, sampled_tokens, num_sampled, *args, **kwargs)
            tracer.commit(idx_mapping, sampled_tokens, num_sampled)
            return result

        runner.sample, runner.postprocess_sampled = traced_sample, traced_commit

    def trace_requests(self, tracer: V2Tracer) -> None:
        runner = self.model_runner
        add, finish = runner.add_requests, runner.finish_requests

        def traced_add(scheduler_output: Any) -> None:
            add(scheduler_output)
            for new in scheduler_output.scheduled_new_reqs:
                tracer.admit(new.req_id, new.prefill_token_ids, new.sampling_params)

        def traced_finish(scheduler_output: Any) -> None:
            tracer.finish(scheduler_output.finished_req_ids)
            finish(scheduler_output)

        runner.add_requests, runner.finish_requests = traced_add, traced_finish
