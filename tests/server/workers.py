"""Workers that differ from the CPU server's own, most by a planted fault."""

from markertrace.rehearsal.worker import Worker


class FaultyOnRankOne(Worker):
    """Its top-p masks everything on rank 1, while rank 0 is healthy."""

    def init_device(self):
        super().init_device()
        if self.rank == 1:
            from vllm.v1.sample.ops import topk_topp_sampler

            topk_topp_sampler.apply_top_k_top_p_triton = lambda logits, *_, **__: logits.fill_(float("-inf"))


class DirectLaunchesDiffer(Worker):
    """A direct launch of several programs leaves out the last, and vLLM finds no unified virtual addressing."""

    def init_device(self):
        from vllm.utils import platform_utils

        from markertrace.runtime_patches.tracer.launchers import DirectLauncher

        super().init_device()
        stock = DirectLauncher.launch
        DirectLauncher.launch = lambda launcher, programs, *rest: stock(launcher, max(programs - 1, 1), *rest)
        platform_utils.is_uva_available = lambda: False


class WarmsUp(Worker):
    """Takes vLLM's warm-up steps, as a GPU server does. Eager mode, which the CPU server needs, turns them off."""

    def compile_or_warm_up_model(self):
        self.vllm_config.kernel_config.enable_jit_warmup = True
        self.model_runner.jit_warmup_registry.warmup = lambda: None  # the interpreter has nothing to compile
        return super().compile_or_warm_up_model()


class LiveNotesFailOnRankOne(WarmsUp):
    """Rank 1 fails just before it should gather its live notes, in any step of a request with "fault" in its id."""

    def load_model(self, *args, **kwargs):
        from markertrace.runtime_patches.live.worker import NoteSender

        super().load_model(*args, **kwargs)
        stock = NoteSender._select

        def select(sender, slots):
            if self.rank == 1 and any("fault" in name for name in sender._tracer._batch):
                raise RuntimeError("planted")
            return stock(sender, slots)

        NoteSender._select = select


class TracerFailsOnRealSteps(WarmsUp):
    """The gates pass, and then the tracer raises at every commit of the real runner."""

    def load_model(self, *args, **kwargs):
        from markertrace.runtime_patches.runners.v2_observer import Observer

        super().load_model(*args, **kwargs)
        Observer.after_commit = lambda *args: 1 / 0
