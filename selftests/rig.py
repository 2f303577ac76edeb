"""Drives the V2 runner's own request state, samplers and commit with no model: the caller supplies the logits."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from markertrace.format.header import Markers
from markertrace.runtime_patches.runners.v2_tracer import V2Tracer
from markertrace.runtime_patches.tracer.layout import Shape
from markertrace.runtime_patches.tracer.log import TraceLog


def call_with_accepted(function: Callable[..., Any], **offered: Any) -> Any:
    """Releases differ in which of these they take."""
    accepted = inspect.signature(function).parameters
    return function(**{name: value for name, value in offered.items() if name in accepted})


def reasoning_config(markers: Markers) -> Any:
    return SimpleNamespace(
        reasoning_start_token_ids=list(markers.start),
        reasoning_end_token_ids=list(markers.forced_end),
        natural_reasoning_end_token_ids=list(markers.natural_end),
    )


@contextlib.contextmanager
def also_giving_results(owner: Any, method: str, take: Callable[[Any], None]) -> Iterator[None]:
    """Within the block, `take` gets whatever that method returns."""
    stock = getattr(owner, method)

    def call(*args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        take(result)
        return result

    setattr(owner, method, call)
    yield
    setattr(owner, method, stock)


class Rig:
    def __init__(self, device: Any, markers: Markers, shape: Shape) -> None:
        from vllm.v1.worker.gpu.sample.sampler import Sampler
        from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
        from vllm.v1.worker.gpu.states import RequestState

        self.device, self.shape = device, shape
        self.tracer: V2Tracer | None = None
        #: Called with the batch and the sampler's output, where the runner starts its copies to the host.
        self.after_sampling: Callable[[Any, Any], None] | None = None
        self.histories: dict[str, list[int]] = {}
        sizes = {"max_num_reqs": shape.slots, "vocab_size": shape.vocabulary, "device": device}
        lengths = {"max_model_len": shape.max_model_len, "max_num_batched_tokens": shape.max_model_len}
        self.states = call_with_accepted(RequestState, num_speculative_steps=shape.rows - 1, **sizes, **lengths)
        reasoning = reasoning_config(markers)
        self.sampler = call_with_accepted(
            Sampler,
            vllm_config=SimpleNamespace(reasoning_config=reasoning),
            reasoning_config=reasoning,
            req_states=self.states,
            num_speculative_tokens=shape.rows,
            **sizes,
        )
        speculation = SimpleNamespace(
            num_speculative_tokens=shape.rows - 1,
            rejection_sample_method="standard",
            enable_adaptive_verification=False,
            fly_entropy_threshold=0.0,
            fly_entropy_top_k=1,
        )
        self.rejection_sampler = RejectionSampler(self.sampler, speculation, device)

    def trace(self, markers: Markers, log: TraceLog, **options: Any) -> V2Tracer:
        self.tracer = V2Tracer(self.sampler, markers, self.shape, log, **options)
        return self.tracer

    def add(self, name: str, prompt: Sequence[int], output: Sequence[int] = (), seed: int = 1, **settings: Any) -> int:
        """Returns the slot. With `output`, it is a resumption. There is always a seed, or vLLM would draw one from
        the global generator that unseeded requests share.
        """
        from vllm.sampling_params import SamplingParams

        params, tokens = SamplingParams(seed=seed, **settings), [*prompt, *output]
        self.states.remove_request(name)
        sizes = {"prompt_len": len(prompt), "num_computed_tokens": 0, "max_tokens": params.max_tokens}
        call_with_accepted(self.states.add_request, req_id=name, all_token_ids=tokens, **sizes)
        slot: int = self.states.req_id_to_index[name]
        call_with_accepted(self.sampler.add_request, req_idx=slot, prompt_len=len(prompt), sampling_params=params)
        self.states.apply_staged_writes()
        self.sampler.apply_staged_writes()
        self.histories[name] = list(tokens)
        if self.tracer:
            self.tracer.admit(name, tokens, params)
        self._settle()
        return slot

    def remove(self, name: str) -> None:
        if self.tracer:
            self.tracer.finish([name])
        self.states.remove_request(name)
        del self.histories[name]

    def names(self) -> list[str]:
        return list(self.histories)

    def batch(self, drafts: Mapping[str, Sequence[int]], unfinished: Sequence[str] = ()) -> Any:
        """Requests named in `unfinished` are in a prefill chunk that is not their last."""
        slots = np.array([self.states.req_id_to_index[name] for name in drafts], np.intp)
        for slot, (name, tokens) in zip(slots, drafts.items(), strict=True):
            if tokens:  # vLLM verifies drafts only past the prefill, so the last token counts as decoded here
                self.states.prefill_len.np[slot] = len(self.histories[name]) - 1
        self.states.prefill_len.copy_to_uva()
        counts = [len(tokens) + 1 for tokens in drafts.values()]
        edges = np.array([0, *accumulate(counts)], np.int32)
        firsts = [len(self.histories[name]) - 1 - (name in unfinished) for name in drafts]
        ends = [first + count for first, count in zip(firsts, counts, strict=True)]
        rows = np.concatenate([np.arange(count) for count in counts])
        inputs = [token for name, tokens in drafts.items() for token in (self.histories[name][-1], *tokens)]

        def tensor(values: Any, dtype: Any = torch.int32) -> Any:
            return torch.as_tensor(values, dtype=dtype).to(self.device)

        return SimpleNamespace(
            req_ids=list(drafts),
            num_reqs=len(drafts),
            num_draft_tokens=sum(counts) - len(drafts),
            idx_mapping=tensor(slots, torch.int64),
            idx_mapping_np=slots,
            expanded_idx_mapping=tensor(slots.repeat(counts), torch.int64),
            expanded_local_pos=tensor(rows),
            input_ids=tensor(inputs),
            positions=tensor(np.repeat(firsts, counts) + rows, torch.int64),
            logits_indices=tensor(np.arange(edges[-1]), torch.int64),
            cu_num_logits=tensor(edges),
            cu_num_logits_np=edges,
            query_start_loc=tensor(edges),
            seq_lens=tensor(ends),
            seq_lens_cpu_upper_bound=torch.tensor(ends, dtype=torch.int32, device="cpu"),
        )

    def sample_and_commit(self, batch: Any, logits: Any) -> Any:
        """One step, in the runner's order and without waiting for the device."""
        from vllm.v1.worker.gpu.input_batch import post_update

        if self.tracer:
            self.tracer.begin_step(batch.req_ids)
        output = self.rejection_sampler(logits, batch, None) if batch.num_draft_tokens else self.sampler(logits, batch)
        if self.after_sampling:
            self.after_sampling(batch, output)
        states = self.states
        post_update(
            batch.idx_mapping, states.num_computed_tokens.gpu, states.last_sampled_tokens,
            self.sampler.penalties_state.output_bin_counts, output.sampled_token_ids, output.num_sampled,
            output.num_rejected, batch.query_start_loc, states.all_token_ids.gpu, states.total_len.gpu,
        )  # fmt: skip
        if self.tracer:
            self.tracer.commit(batch.idx_mapping, output.sampled_token_ids, output.num_sampled)
        return output

    def step(
        self, drafts: Mapping[str, Sequence[int]], logits: Any, unfinished: Sequence[str] = ()
    ) -> dict[str, list[int]]:
        """The tokens that each request committed, read back from vLLM's own history."""
        self.sample_and_commit(self.batch(drafts, unfinished), logits)
        self._settle()
        committed = {}
        for name in drafts:
            slot, history = self.states.req_id_to_index[name], self.histories[name]
            length = int(self.states.total_len.gpu[slot])
            committed[name] = self.states.all_token_ids.gpu[slot, len(history) : length].tolist()
            history += committed[name]
        return committed

    def places_in_notes(self, batch: Any) -> Any:
        return batch.idx_mapping

    def showing_logits(self, show: Callable[[Any], None]) -> contextlib.AbstractContextManager[None]:
        """`show` gets the logits after the stage that holds the budget, in one or more chunks."""
        return also_giving_results(self.sampler, "apply_sampling_params", show)

    def order_shown(self) -> list[int] | None:
        """None, as the rows are shown in order."""
        return None

    def budget_state(self) -> bytes:
        state = self.sampler.thinking_budget_state
        caches = torch.stack([state.cached_last_start, state.cached_last_end, state.cached_scan_pos])
        return bytes(caches.cpu().numpy())

    def _settle(self) -> None:
        # vLLM rotates its staging buffers on the promise that few steps are in flight.
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
