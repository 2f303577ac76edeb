"""Makes vLLM's V1 runner for the CPU run the GPU runner's own code.

vLLM's CPU subclass takes short cuts that would hide what the tracer has to get right. It cannot schedule
asynchronously, and it makes each device tensor an alias of the host's, whose lengths are only guesses.
"""

from __future__ import annotations

import contextlib

import torch

#: The CPU subclass of 0.24 has its own, synchronous, versions of these.
_DRAFT_TRANSFERS = (
    "_copy_draft_token_ids_to_cpu",
    "_get_draft_token_ids_cpu",
    "_copy_valid_sampled_token_count",
    "_get_valid_sampled_token_count",
)


def restore_gpu_code() -> None:
    """Call this before the runner is made."""
    from vllm.v1.sample.ops.topk_topp_sampler import TopKTopPSampler
    from vllm.v1.worker import cpu_model_runner

    runner = cpu_model_runner.CPUModelRunner
    runner._postprocess_tensors = lambda self: None
    for name in vars(runner).keys() & _DRAFT_TRANSFERS:
        delattr(runner, name)
    # The CPU worker has replaced streams and events already, with stand-ins that are whole enough to overlap steps.
    cpu_model_runner._torch_cuda_wrapper = contextlib.nullcontext

    # On a CPU, 0.33 picks tokens with compiled kernels that the GPU wheel lacks.
    TopKTopPSampler.forward_cpu = TopKTopPSampler.forward_native
    torch.ops._C.greedy_argmax = lambda logits: logits.argmax(dim=-1)
