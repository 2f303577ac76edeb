"""The two compiled pieces that the GPU wheel lacks on a CPU: attention and NUMA binding.

The model runner, the budget, the samplers and the commit are vLLM's own.
"""

from __future__ import annotations

from typing import Any

import torch
from vllm.v1.worker.cpu_worker import CPUWorker  # before the rest of vLLM, as it replaces CUDA streams

# isort: split
from vllm.distributed import get_dcp_group
from vllm.v1.attention.backend import AttentionMetadataBuilder
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl

from markertrace.rehearsal import v1_runner
from markertrace.selftests import interpreter

HIDDEN = -1e30  # finite, so that a rank which holds none of a short sequence gives no NaN


def _uses_v1_runner(config: Any) -> bool:
    return not getattr(config, "use_v2_model_runner", True)  # from 0.34 on, there is only V2 and no such property


class Worker(CPUWorker):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        interpreter.prepare()
        interpreter.route_top_p_as_on_cuda()
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        torch.ops._C.silu_and_mul = None  # 0.30 looks it up even with custom ops off, and never calls it
        super().__init__(*args, **kwargs)
        if _uses_v1_runner(self.vllm_config):
            v1_runner.restore_gpu_code()


class CommonMetadata(AttentionMetadataBuilder):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in the base class
        super().__init__(*args, **kwargs)
        if _uses_v1_runner(self.vllm_config):
            # V1 then puts decodes first, as it does for FlashInfer, MLA and Mamba, so that its batch rows swap.
            self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        return common_attn_metadata


class PagedAttention(CPUAttentionBackendImpl):  # type: ignore[misc]
    """Causal attention in plain torch, over a cache shaped [block, head, offset, key then value].

    Under DCP, position p lives on rank p % ranks. Each rank attends over its share with every rank's heads,
    and the partial results are weighted by their log-sum-exp.
    """

    can_return_lse_for_decode = True

    def do_kv_cache_update(self, layer: Any, key: Any, value: Any, kv_cache: Any, slot_mapping: Any) -> None:
        rows = torch.where(slot_mapping >= 0)[0]
        slots, block_size = slot_mapping[rows], kv_cache.size(2)
        kv_cache[slots // block_size, :, slots % block_size] = torch.cat((key, value), dim=-1)[rows]

    def forward(
        self,
        layer: Any,
        query: Any,
        key: Any,
        value: Any,
        kv_cache: Any,
        attn_metadata: Any,
        output: Any,
        *_: Any,
        **__: Any,
    ) -> Any:
        if attn_metadata is None:
            return output
        group = get_dcp_group() if self.dcp_world_size > 1 else None
        if group:
            query = group.all_gather(query.contiguous(), dim=1)
        mixed, weight = torch.zeros_like(query), query.new_zeros(query.shape[:-1])
        bounds = attn_metadata.query_start_loc.tolist()
        for request in range(attn_metadata.num_reqs):
            rows = slice(bounds[request], bounds[request + 1])
            blocks, length = attn_metadata.block_table_tensor[request], int(attn_metadata.seq_lens[request])
            mixed[rows], weight[rows] = self._attend(query[rows], kv_cache, blocks, length)
        if group:
            weights = group.all_gather(weight.unsqueeze(0), dim=0).softmax(dim=0)
            mixed = group.all_reduce(mixed * weights[self.dcp_rank].unsqueeze(-1))
            mixed = mixed.tensor_split(self.dcp_world_size, dim=1)[self.dcp_rank]
        return output.copy_(mixed.reshape_as(output))

    def _attend(self, query: Any, cache: Any, blocks: Any, length: int) -> tuple[Any, Any]:
        positions = torch.arange(length)[self.dcp_rank :: self.dcp_world_size]
        places, block_size = torch.arange(len(positions)), cache.size(2)
        entries = cache[blocks[places // block_size].long(), :, places % block_size]
        entries = entries.repeat_interleave(query.size(1) // entries.size(1), dim=1).transpose(0, 1)
        keys, values = entries.tensor_split(2, dim=-1)
        scores = query.transpose(0, 1) @ keys.transpose(1, 2) * self.scale
        future = positions > torch.arange(length - len(query), length).unsqueeze(1)
        scores = scores.masked_fill(future, HIDDEN)
        return (scores.softmax(dim=-1) @ values).transpose(0, 1), scores.logsumexp(dim=-1).T


class Attention(CPUAttentionBackend):  # type: ignore[misc]
    @staticmethod
    def get_impl_cls() -> type[PagedAttention]:
        return PagedAttention

    @staticmethod
    def get_builder_cls() -> type[CommonMetadata]:
        return CommonMetadata
