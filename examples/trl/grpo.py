"""GRPO with a thinking budget, in which the tokens that the budget forced get no loss.

    accelerate launch examples/trl/grpo.py

Keep `make_trainer`, and put your own model, data and reward in `main`. It is written for TRL 1.20.
"""

from __future__ import annotations

import functools
import logging
from typing import Any
from unittest import mock

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from vllm import LLM, CompletionOutput, RequestOutput

import markertrace

logger = logging.getLogger(__name__)


class RememberingLLM(LLM):
    """Keeps its latest outputs, of which TRL passes on only the token ids and logprobs."""

    def generate(self, *args: Any, **kwargs: Any) -> list[RequestOutput]:
        self.latest = super().generate(*args, **kwargs)
        return self.latest


def mask_of(output: CompletionOutput) -> list[int]:
    """An output with no mask is not trained on at all, since any of its tokens may have been forced."""
    mask = markertrace.loss_mask(output)
    if mask is None:
        logger.warning("A completion is left out of the loss: %s", output.markertrace)
        return [0] * len(output.token_ids)
    return mask


def masked_rollout(prompts: list[Any], trainer: GRPOTrainer) -> dict[str, Any]:
    """TRL's own generation, and the mask under the name that TRL multiplies its loss by."""
    prompt_ids, _, _ = trainer._tokenize_prompts(prompts)
    generation = trainer.vllm_generation
    _, completion_ids, logprobs, _, _ = generation.generate(prompt_ids, images=None, num_generations=1)

    # Under tensor parallelism TRL keeps only this rank's share, so each output is found by its own list of ids.
    outputs = {id(output.token_ids): output for request in generation.llm.latest for output in request.outputs}
    return {
        "prompt_ids": prompt_ids,
        "completion_ids": completion_ids,
        "logprobs": [[candidates[0] for candidates in completion] for completion in logprobs],
        "env_mask": [mask_of(outputs[id(token_ids)]) for token_ids in completion_ids],
    }


def make_trainer(*, args: GRPOConfig, engine_options: dict[str, Any], **trainer_options: Any) -> GRPOTrainer:
    """A GRPOTrainer that masks forced tokens. `engine_options` go to vLLM, whose budget needs a reasoning parser."""
    if not args.use_vllm or args.vllm_mode != "colocate":
        raise ValueError('The mask comes from the trainer\'s own vLLM. Set use_vllm=True and vllm_mode="colocate".')
    if trainer_options.get("tools") or trainer_options.get("environment_factory"):
        raise ValueError("TRL ignores a rollout's mask when it calls tools. Train without tools.")

    markertrace.enable()
    # GRPOConfig has no way to pass options to the engine.
    with mock.patch("trl.generation.vllm_generation.LLM", functools.partial(RememberingLLM, **engine_options)):
        return GRPOTrainer(args=args, rollout_func=masked_rollout, **trainer_options)


def has_the_product(completions: list[list[dict[str, str]]], product: list[int], **_: Any) -> list[float]:
    answers = [messages[-1]["content"].rpartition("</think>")[2] for messages in completions]
    return [float(str(number) in answer) for number, answer in zip(product, answers, strict=True)]


def main() -> None:
    questions = [
        {"prompt": [{"role": "user", "content": f"What is {left} * {right}?"}], "product": left * right}
        for left in range(31, 60)
        for right in range(61, 90)
    ]
    trainer = make_trainer(
        model="Qwen/Qwen3-0.6B",
        train_dataset=Dataset.from_list(questions),
        reward_funcs=has_the_product,
        args=GRPOConfig(
            output_dir="grpo-with-budget",
            use_vllm=True,
            vllm_mode="colocate",
            max_completion_length=256,
            generation_kwargs={"thinking_token_budget": 128},
        ),
        engine_options={"reasoning_parser": "qwen3"},
    )
    trainer.train()


if __name__ == "__main__":
    main()
