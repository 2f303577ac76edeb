"""vLLM's V1 model runner: what is refused, and where the tracer is hooked."""

from __future__ import annotations

import operator
from typing import Any

import torch

from markertrace.errors import Refused
from markertrace.format.header import V1
from markertrace.runtime_patches.runners import refusals
from markertrace.runtime_patches.runners.interface import Runner, TracerSetup
from markertrace.runtime_patches.runners.refusals import OR_OFF
from markertrace.runtime_patches.runners.v1_tracer import V1Tracer
from markertrace.runtime_patches.tracer.layout import Shape

_OBSERVED_METHODS = ("_update_states", "_prepare_inputs", "_sample", "_bookkeeping_sync", "sample_tokens")
#: What a build's source cannot show. V1's warm-up takes no step, so a missing one would first show in serving.
_READ_AT_EACH_STEP = (
    "seq_lens.dtype",
    "discard_request_mask.gpu",
    "input_batch.sampling_metadata.thinking_budget_state_holder._state",
)
_SAMPLERS = ("vllm.v1.sample.sampler.Sampler",)
_REJECTION_SAMPLERS = ("vllm.v1.sample.rejection_sampler.RejectionSampler",)


class V1Runner(Runner[V1Tracer]):
    name = V1
    vllm_class = "vllm.v1.worker.gpu_model_runner.GPUModelRunner"

    def check(self) -> None:
        refusals.check_methods(self.model_runner, self.vllm_class, _OBSERVED_METHODS)
        if torch.version.hip:
            raise Refused(
                "On ROCm, the V1 model runner's budget writes in forms that cannot be traced. "
                f"Set VLLM_USE_V2_MODEL_RUNNER=1 on vLLM 0.28 or later, {OR_OFF}."
            )
        for field in _READ_AT_EACH_STEP:
            try:
                operator.attrgetter(field)(self.model_runner)
            except AttributeError:
                raise Refused(
                    f"This V1 model runner has no {field}, which the tracer reads. Use a listed release, {OR_OFF}."
                ) from None

    def check_samplers(self) -> None:
        refusals.check_sampler(self.model_runner.sampler, _SAMPLERS)
        refusals.check_sampler(getattr(self.model_runner, "rejection_sampler", None), _REJECTION_SAMPLERS)

    def shape(self) -> Shape:
        runner = self.model_runner
        vocabulary = runner.input_batch.vocab_size
        return Shape(runner.max_num_reqs, runner.num_spec_tokens + 1, vocabulary, runner.max_model_len)

    def new_tracer(self, setup: TracerSetup) -> V1Tracer:
        return V1Tracer(self.model_runner, *setup)

    def trace_steps(self, tracer: V1Tracer) -> None:
        sample = self.model_runner._sample

        def traced_sample(logits: Any, spec_decode_metadata: Any) -> Any:
            tracer.begin_step(spec_decode_metadata)
            output = sample(logits, spec_decode_metadata)
            tracer.commit(output)
            return output

        self.model_runner._sample = traced_sample

    def trace_requests(self, tracer: V1Tracer) -> None:
        update = self.model_runner._update_states

        def traced_update(scheduler_output: Any) -> Any:
            tracer.finish(scheduler_output.finished_req_ids)
            result = update(scheduler_output)
            for new in scheduler_output.scheduled_new_reqs:
                tracer.admit_from_the_runner(new.req_id)
            for worker_id in scheduler_output.scheduled_cached_reqs.resumed_req_ids:
                tracer.admit_from_the_runner(worker_id)
            return result

        self.model_runner._update_states = traced_update
