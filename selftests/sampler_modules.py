"""Which of vLLM's modules run unmodified when it comes from an unpacked wheel. The GPU kit carries just these."""

from __future__ import annotations

from fnmatch import fnmatchcase

_PATTERNS = (
    "vllm.envs",
    "vllm.third_party.pynvml",
    "vllm.utils.math_utils",
    "vllm.model_executor.warmup.jit_warmup*",
    "vllm.v1.outputs",
    "vllm.v1.sample.ops.topk_topp*",
    *(f"vllm.v1.sample.{name}" for name in ("sampler", "rejection_sampler", "metadata", "thinking_budget_state")),
    "vllm.v1.sample.logits_processor.interface",
    "vllm.v1.spec_decode.metadata",
    "vllm.v1.watermarking.prfs.base",
    "vllm.v1.watermarking.prfs.philox",
    "vllm.v1.worker.gpu.async_utils",
    *(f"vllm.v1.worker.gpu.{name}" for name in ("sample.*", "states", "buffer_utils", "input_batch", "metrics.logits")),
    *(f"vllm.v1.worker.gpu.spec_decode.{name}" for name in ("rejection_sampler*", "draft_logits", "fly")),
)


def is_taken_from_the_wheel(module: str) -> bool:
    return any(fnmatchcase(module, pattern) for pattern in _PATTERNS)
