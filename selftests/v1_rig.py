"""Drives the V1 runner's own budget and samplers with no model: the caller supplies the logits."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch

from markertrace.format.header import Markers
from markertrace.runtime_patches.runners.v1_tracer import V1Tracer
from markertrace.runtime_patches.tracer.layout import Shape
from markertrace.runtime_patches.tracer.log import TraceLog
from markertrace.selftests.rig import Rig, also_giving_results, reasoning_config


class V1Rig:
    """Stands in for the runner, and has those of its fields that the tracer reads."""

    def __init__(self, device: Any, markers: Markers, shape: Shape) -> None:
        from vllm.v1.sample.rejection_sampler import RejectionSampler
        from vllm.v1.sample.sampler import Sampler
        from vllm.v1.sample.thinking_budget_state import ThinkingBudgetStateHolder

        self.device, self.shape, self.max_model_len = device, shape, shape.max_model_len
        self.tracer: V1Tracer | None = None
        #: Called with the batch and the sampler's output, where the runner starts its copies to the host.
        self.after_sampling: Callable[[Any, Any], None] | None = None
        #: From vLLM 0.32, a server with drafts uses the rejection sampler even on a step that has none.
        self.always_verifies = False
        self.requests: dict[str, Any] = {}
        self.input_batch = SimpleNamespace(req_ids=[], sampling_metadata=None)
        self.seq_lens: Any = None
        self.discard_request_mask = SimpleNamespace(gpu=None)
        self._rows: list[str | None] = []  # as the budget knows them
        self._last_drafts: Any = None

        self.budget = ThinkingBudgetStateHolder(reasoning_config(markers), shape.slots, shape.rows - 1, device, False)
        self.sampler = Sampler()
        if device.type == "cpu":  # vLLM's own ways for a CPU need a compiler, or a library that the GPU wheel lacks
            self.sampler.greedy_sample = lambda logits: logits.argmax(dim=-1)
            self.sampler.topk_topp_sampler.forward = self.sampler.topk_topp_sampler.forward_native
        self.rejection_sampler = RejectionSampler(self.sampler)

    def trace(self, markers: Markers, log: TraceLog, **options: Any) -> V1Tracer:
        self.tracer = V1Tracer(self, markers, self.shape, log, **options)
        return self.tracer

    def add(self, name: str, prompt: Sequence[int], output: Sequence[int] = (), seed: int = 1, **settings: Any) -> None:
        """With `output`, it is a resumption. The request joins the batch at its next step."""
        from vllm.sampling_params import SamplingParams

        self._leave_the_batch([name])
        self.requests[name] = SimpleNamespace(
            prompt_token_ids=list(prompt),
            num_prompt_tokens=len(prompt),
            output_token_ids=list(output),
            sampling_params=SamplingParams(seed=seed, **settings),
            generator=torch.Generator(self.device).manual_seed(seed),
        )
        if self.tracer:
            self.tracer.admit_from_the_runner(name)

    def remove(self, name: str) -> None:
        if self.tracer:
            self.tracer.finish([name])
        self._leave_the_batch([name])
        del self.requests[name]

    def names(self) -> list[str]:
        return list(self.requests)

    def batch(self, drafts: Mapping[str, Sequence[int]], unfinished: Sequence[str] = ()) -> Any:
        """Sets a step up, and returns its SpecDecodeMetadata, if any. `unfinished` are in an early prefill chunk."""
        self._arrange(list(drafts))
        states = [self.requests[name] for name in drafts]
        lengths = [
            state.num_prompt_tokens + len(state.output_token_ids) + len(drafts[name]) - (name in unfinished)
            for name, state in zip(drafts, states, strict=True)
        ]
        self.seq_lens = self._tensor(lengths)
        self.discard_request_mask.gpu = self._tensor([name in unfinished for name in drafts], torch.bool)
        draft_lists = [list(tokens) for tokens in drafts.values()]
        self.input_batch.req_ids = list(drafts)
        metadata = self.input_batch.sampling_metadata = self.input_batch.sampling_metadata or self._metadata(states)
        metadata.spec_token_ids = draft_lists
        self._last_drafts = self._draft_metadata(draft_lists) if any(draft_lists) or self.always_verifies else None
        return self._last_drafts

    def sample_and_commit(self, drafts: Any, logits: Any) -> Any:
        """One step, in the runner's order and without waiting for the device. `drafts` is what `batch` returned."""
        if self.tracer:
            self.tracer.begin_step(drafts)
        metadata = self.input_batch.sampling_metadata
        output = self.rejection_sampler(drafts, None, logits, metadata) if drafts else self.sampler(logits, metadata)
        if self.tracer:
            self.tracer.commit(output)
        if self.after_sampling:
            self.after_sampling(drafts, output)
        return output

    def step(
        self, drafts: Mapping[str, Sequence[int]], logits: Any, unfinished: Sequence[str] = ()
    ) -> dict[str, list[int]]:
        """The tokens that each request committed, as vLLM parses them."""
        batch = self.batch(drafts, unfinished)
        # The rejection sampler draws from the global generator, which unseeded requests share, even for seeded ones.
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            sampled = self.sample_and_commit(batch, logits).sampled_token_ids
        discarded = [row for row, name in enumerate(drafts) if name in unfinished]
        parsed = self.rejection_sampler.parse_output(sampled, self.shape.vocabulary, discarded)[0]
        for name, tokens in zip(drafts, parsed, strict=True):
            self.requests[name].output_token_ids += tokens
        return dict(zip(drafts, parsed, strict=True))

    def places_in_notes(self, drafts: Any) -> Any:
        assert self.tracer
        return self.tracer.places_in_notes()

    @contextlib.contextmanager
    def showing_logits(self, show: Callable[[Any], None]) -> Iterator[None]:
        """`show` gets the logits just after the budget's stage: the last rows, and then any drafts' rows."""
        with (
            also_giving_results(self.sampler, "apply_logits_processors", show),
            also_giving_results(self.rejection_sampler, "apply_logits_processors", show),
        ):
            yield

    def order_shown(self) -> list[int] | None:
        """For each row of the last step's logits, where it came among those shown. None if they were in order."""
        if self._last_drafts is None:
            return None
        shown = torch.cat([self._last_drafts.bonus_logits_indices, self._last_drafts.target_logits_indices])
        return list(shown.cpu().argsort().tolist())

    def budget_state(self) -> bytes:
        return repr(self.budget._state).encode()

    def _leave_the_batch(self, names: Sequence[str]) -> None:
        leaving = [row for row, name in enumerate(self._rows) if name in names]
        self._rows = [None if name in names else name for name in self._rows]
        self._tell_the_budget(removed=leaving)

    def _arrange(self, names: list[str]) -> None:
        """Make the batch hold just these, in this order, by the additions, moves and swaps that the runner uses."""
        from vllm.v1.sample.logits_processor.interface import MoveDirectionality

        self._leave_the_batch([name for name in self._rows if name and name not in names])
        rows, added, moved = self._rows, [], []
        for name in names:
            if name not in rows:
                state = self.requests[name]
                added.append((len(rows), state.sampling_params, state.prompt_token_ids, state.output_token_ids))
                rows.append(name)
        for row, name in enumerate(names):
            if (old_row := rows.index(name)) != row:
                moved.append((old_row, row, MoveDirectionality["SWAP" if rows[row] else "UNIDIRECTIONAL"]))
                rows[row], rows[old_row] = name, rows[row]
        del rows[len(names) :]
        self._tell_the_budget(added=added, moved=moved)

    def _tell_the_budget(self, removed: Any = (), added: Any = (), moved: Any = ()) -> None:
        from vllm.v1.sample.logits_processor.interface import BatchUpdate

        if removed or added or moved:
            self.budget.sync_batch(BatchUpdate(batch_size=len(self._rows), removed=removed, added=added, moved=moved))
            self.input_batch.sampling_metadata = None  # as in the runner, it is made anew only after a change

    def _metadata(self, states: Sequence[Any]) -> Any:
        from vllm.v1.sample.metadata import SamplingMetadata

        temperatures = [state.sampling_params.temperature for state in states]
        return SamplingMetadata(
            temperature=self._tensor(temperatures, torch.float32) if any(temperatures) else None,
            all_greedy=not any(temperatures),
            all_random=all(temperatures),
            top_p=None,
            top_k=None,
            generators={row: state.generator for row, state in enumerate(states)},
            max_num_logprobs=None,
            no_penalties=True,
            prompt_token_ids=None,
            frequency_penalties=None,
            presence_penalties=None,
            repetition_penalties=None,
            output_token_ids=[state.output_token_ids for state in states],
            allowed_token_ids_mask=None,
            bad_words_token_ids={},
            logitsprocs=SimpleNamespace(argmax_invariant=[], non_argmax_invariant=[]),
            thinking_budget_state_holder=self.budget,
        )

    def _draft_metadata(self, drafts: list[list[int]]) -> Any:
        from vllm.v1.spec_decode.metadata import SpecDecodeMetadata

        counts = [len(tokens) for tokens in drafts]
        row_ends = list(accumulate(count + 1 for count in counts))
        last_rows = [end - 1 for end in row_ends]
        return SpecDecodeMetadata(
            draft_token_ids=self._tensor([token for tokens in drafts for token in tokens]),
            num_draft_tokens=counts,
            cu_num_draft_tokens=self._tensor(list(accumulate(counts))),
            cu_num_sampled_tokens=self._tensor(row_ends),
            target_logits_indices=self._tensor(sorted(set(range(row_ends[-1])) - set(last_rows))),
            bonus_logits_indices=self._tensor(last_rows),
            logits_indices=self._tensor(list(range(row_ends[-1]))),
        )

    def _tensor(self, values: Sequence[Any], dtype: Any = torch.int32) -> Any:
        return torch.tensor(values, dtype=dtype, device=self.device)


AnyRig = Rig | V1Rig
