"""Prints the token that a spent budget gives before any sleep, after level 1 and after level 2.

The worker's sleep and wake, the allocator's choice of what to keep, and the sampler are the installed vLLM's.
Only CUDA's driver is played here: memory that is released comes back as zeros.
"""

import ctypes
import json
import sys
from types import SimpleNamespace

from markertrace.format.header import Markers
from markertrace.selftests import loading

OPEN, CLOSE, FAVOURITE = 5, 6, 9


def pool_of(tensors):
    """vLLM's allocator, holding these tensors as it holds all that is made while the weights load."""
    sys.modules["vllm.cumem_allocator"] = None  # the driver's binding, which needs libcuda
    from vllm import device_allocator
    from vllm.device_allocator import cumem

    allocator = cumem.CuMemAllocator()
    for tensor in tensors:
        handle = (0, tensor.nbytes, tensor.data_ptr(), 0)
        allocator.pointer_to_data[tensor.data_ptr()] = device_allocator.AllocationData(handle, "weights")
    cumem.PIN_MEMORY, cumem.libcudart = False, SimpleNamespace(cudaMemcpy=ctypes.memmove)
    cumem.unmap_and_release = lambda handle: ctypes.memset(handle[2], 0, handle[1])
    cumem.create_and_map = lambda handle: None
    device_allocator.get_mem_allocator_instance = lambda: allocator


def worker_with_no_weights():
    import torch
    from vllm.device_allocator.sleep_mode_backend import CuMemBackend
    from vllm.v1.worker.gpu_worker import Worker

    torch.accelerator.synchronize = torch.accelerator.empty_cache = lambda: None
    torch.accelerator.get_memory_info = lambda: (0, 0)
    worker = Worker.__new__(Worker)
    worker.model_config = SimpleNamespace(sleep_preserve_parameter_names=(), enable_nccl_comm_suspend=False)
    worker.vllm_config = SimpleNamespace(model_config=worker.model_config)
    worker.model_runner = SimpleNamespace(model=torch.nn.Module(), post_kv_cache_wake_up=lambda: None)
    worker.get_draft_model = worker.synchronize_device = lambda: None
    worker._sleep_mode_backend = CuMemBackend()
    worker._sleep_saved_parameters, worker._sleep_saved_buffers, worker._sleep_saved_draft_buffers = {}, {}, {}
    return worker


def main():
    device, _ = loading.open_device("cpu", None)
    import torch

    from markertrace.runtime_patches.tracer.layout import Shape
    from markertrace.selftests.rig import Rig

    rig = Rig(device, Markers((OPEN,), (CLOSE,), (CLOSE,)), Shape(2, 1, 16, 32))
    budget = rig.sampler.thinking_budget_state
    pool_of([budget.reasoning_start_token_ids, budget.reasoning_end_token_ids, budget.natural_reasoning_end_token_ids])
    worker = worker_with_no_weights()

    def next_token():
        rig.add("request", [1, OPEN], thinking_token_budget=0, temperature=0)
        logits = torch.zeros(1, 16)
        logits[0, FAVOURITE] = 1
        return int(rig.sample_and_commit(rig.batch({"request": []}), logits).sampled_token_ids[0, 0])

    tokens = [next_token()]
    for level in (1, 2):
        worker.sleep(level)
        worker.wake_up()
        tokens.append(next_token())
    print(json.dumps(tokens))


if __name__ == "__main__":
    main()
