"""Connects a worker's runner to its tracer. Hooks go on the instances, so vLLM's classes stay as they are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from markertrace.format.header import Markers
from markertrace.runtime_patches.runners.refusals import check_samplers, check_warm_up, errors_said
from markertrace.runtime_patches.runners.v2_tracer import V2Tracer
from markertrace.runtime_patches.tracer.disclosure import Disclosure
from markertrace.runtime_patches.tracer.exits import once_or_at_exit
from markertrace.runtime_patches.tracer.layout import Shape
from markertrace.runtime_patches.tracer.log import TraceLog
from markertrace.runtime_patches.tracer.requests import ids_are_randomised
from markertrace.runtime_patches.tracer.settings import StepPath


def install(
    worker: Any,
    markers: Markers,
    shape: Shape,
    log: TraceLog,
    every_step: bool,
    path: StepPath,
    disclosure: Disclosure,
    more_hooks: Callable[[Any, V2Tracer], None] | None = None,
) -> None:
    """The tracer is made when the model has loaded: outside sleep mode's pool, and before the cache is sized."""
    load_model = worker.load_model

    def load_then_trace(*args: Any, **kwargs: Any) -> None:
        worker.load_model = load_model
        load_model(*args, **kwargs)
        runner = worker.model_runner
        with errors_said():
            check_samplers(runner)
        tracer = V2Tracer(runner.sampler, markers, shape, log, every_step, path, disclosure)
        tracer.ids_are_randomised = ids_are_randomised()
        tracer.writer.start()
        _trace_steps(runner, tracer)
        if more_hooks:
            more_hooks(runner, tracer)
        _trace_requests_after_warm_up(worker, tracer)

    worker.load_model = load_then_trace


def _trace_steps(runner: Any, tracer: V2Tracer) -> None:
    sample, commit, shutdown = runner.sample, runner.postprocess_sampled, runner.shutdown
    stop_writer = once_or_at_exit(tracer.writer.stop)  # some releases never shut an in-process engine down

    def traced_sample(hidden_states: Any, input_batch: Any, *args: Any, **kwargs: Any) -> Any:
        tracer.begin_step(input_batch.req_ids)
        return sample(hidden_states, input_batch, *args, **kwargs)

    def traced_commit(idx_mapping: Any, sampled_tokens: Any, num_sampled: Any, *args: Any, **kwargs: Any) -> Any:
        result = commit(idx_mapping, sampled_tokens, num_sampled, *args, **kwargs)
        tracer.commit(idx_mapping, sampled_tokens, num_sampled)
        return result

    def traced_shutdown() -> None:
        try:
            shutdown()  # it waits for the device, so the last slabs arrive
        finally:
            stop_writer()

    runner.sample, runner.postprocess_sampled, runner.shutdown = traced_sample, traced_commit, traced_shutdown


def _trace_requests_after_warm_up(worker: Any, tracer: V2Tracer) -> None:
    """Warm-up's requests pass through the step hooks, which compiles them, but are nobody's and are not logged."""
    runner, warm_up = worker.model_runner, worker.compile_or_warm_up_model
    add, finish = runner.add_requests, runner.finish_requests

    def traced_add(scheduler_output: Any) -> None:
        add(scheduler_output)
        for new in scheduler_output.scheduled_new_reqs:
            tracer.admit(new.req_id, new.prefill_token_ids, new.sampling_params)

    def traced_finish(scheduler_output: Any) -> None:
        tracer.finish(scheduler_output.finished_req_ids)
        finish(scheduler_output)

    def warm_up_then_arm(*args: Any, **kwargs: Any) -> Any:
        result = warm_up(*args, **kwargs)
        with errors_said():
            check_warm_up(tracer)
        runner.add_requests, runner.finish_requests = traced_add, traced_finish
        worker.compile_or_warm_up_model = warm_up
        return result

    worker.compile_or_warm_up_model = warm_up_then_arm
