"""A worker whose top-p masks everything on rank 1, while rank 0 is healthy."""

from markertrace.rehearsal.worker import Worker


class FaultyOnRankOne(Worker):
    def init_device(self):
        super().init_device()
        if self.rank == 1:
            from vllm.v1.sample.ops import topk_topp_sampler

            topk_topp_sampler.apply_top_k_top_p_triton = lambda logits, *_, **__: logits.fill_(float("-inf"))
