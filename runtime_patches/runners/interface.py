"""What a worker's start needs of a model runner, and the order in which any runner's hooks go on.

The marker gate and the hooks for live verdicts are built on the tracer, so they cannot be named from here. Each is
chosen by the runner's `name`, in `selftests/` and in `live/`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from markertrace.format.header import Markers
from markertrace.runtime_patches.runners.refusals import check_warm_up, errors_said
from markertrace.runtime_patches.tracer.disclosure import Disclosure
from markertrace.runtime_patches.tracer.exits import once_or_at_exit
from markertrace.runtime_patches.tracer.layout import Shape
from markertrace.runtime_patches.tracer.log import TraceLog
from markertrace.runtime_patches.tracer.requests import ids_are_randomised
from markertrace.runtime_patches.tracer.settings import StepPath
from markertrace.runtime_patches.tracer.tracer import Tracer

ItsTracer = TypeVar("ItsTracer", bound=Tracer)


class TracerSetup(NamedTuple):
    """What a start has settled, in the order in which a runner's tracer takes it."""

    markers: Markers
    shape: Shape
    log: TraceLog
    every_step: bool
    path: StepPath
    disclosure: Disclosure


class Runner(ABC, Generic[ItsTracer]):
    """Connects one of vLLM's model runners to a tracer. Hooks go on instances, so vLLM's classes stay as they are."""

    name: ClassVar[str]  # as the header spells it
    vllm_class: ClassVar[str]

    def __init__(self, model_runner: Any) -> None:
        self.model_runner = model_runner

    @abstractmethod
    def check(self) -> None:
        """Raise Refused for what cannot be traced exactly, as far as that shows before weights load."""

    @abstractmethod
    def check_samplers(self) -> None:
        """A model can swap these while it loads, so this one check has to wait until it has."""

    @abstractmethod
    def shape(self) -> Shape: ...

    @abstractmethod
    def new_tracer(self, setup: TracerSetup) -> ItsTracer: ...

    @abstractmethod
    def trace_steps(self, tracer: ItsTracer) -> None:
        """Hook sampling and the commit."""

    @abstractmethod
    def trace_requests(self, tracer: ItsTracer) -> None:
        """Hook admission, resumption and the end of a request."""

    def install(self, worker: Any, setup: TracerSetup, more_hooks: Callable[[ItsTracer], None] | None = None) -> None:
        """The tracer is made when the model has loaded: outside sleep mode's pool, and before the cache is sized."""
        load_model = worker.load_model

        def load_then_trace(*args: Any, **kwargs: Any) -> None:
            worker.load_model = load_model
            load_model(*args, **kwargs)
            with errors_said():
                self.check_samplers()
            tracer = self.new_tracer(setup)
            tracer.ids_are_randomised = ids_are_randomised()
            self._write_until_shutdown(tracer)
            self.trace_steps(tracer)
            if more_hooks:
                more_hooks(tracer)
            self._trace_requests_after_warm_up(worker, tracer)

        worker.load_model = load_then_trace

    def _write_until_shutdown(self, tracer: ItsTracer) -> None:
        tracer.writer.start()
        shutdown = self.model_runner.shutdown
        stop_writer = once_or_at_exit(tracer.writer.stop)  # some releases never shut an in-process engine down

        def traced_shutdown() -> None:
            try:
                shutdown()  # it waits for the device, so the last slabs arrive
            finally:
                stop_writer()

        self.model_runner.shutdown = traced_shutdown

    def _trace_requests_after_warm_up(self, worker: Any, tracer: ItsTracer) -> None:
        """Warm-up's requests may pass through the step hooks, which compiles them, but are not logged."""
        warm_up = worker.compile_or_warm_up_model

        def warm_up_then_arm(*args: Any, **kwargs: Any) -> Any:
            result = warm_up(*args, **kwargs)
            with errors_said():
                check_warm_up(tracer)
            self.trace_requests(tracer)
            worker.compile_or_warm_up_model = warm_up
            return result

        worker.compile_or_warm_up_model = warm_up_then_arm
