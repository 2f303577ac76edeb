"""Trains the tiny model for two steps with the recipe, and saves what the loss did to each token. It is a script."""

import importlib.util
import json
import sys
from pathlib import Path

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig
from vllm.config import ReasoningConfig

from markertrace.rehearsal.model import CLOSE, OPEN

BUDGET = 3


def load_recipe():
    spec = importlib.util.spec_from_file_location("grpo", Path(__file__).parents[2] / "examples" / "trl" / "grpo.py")
    recipe = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(recipe)
    return recipe


def make_trainer(model, folder):
    def by_position(completions, **_):
        """No completion gets the mean, so each has an advantage."""
        return [float(number**2) for number in range(len(completions))]

    settings = GRPOConfig(
        output_dir=str(folder),
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
        max_steps=2,
        learning_rate=1e-3,
        per_device_train_batch_size=8,
        num_generations=8,
        max_completion_length=10,
        use_vllm=True,
        vllm_mode="colocate",
        vllm_max_model_length=128,
        generation_kwargs={"thinking_token_budget": BUDGET},
    )
    engine_options = {
        "reasoning_parser": "qwen3",
        "reasoning_config": ReasoningConfig(reasoning_start_str=OPEN, reasoning_end_str=CLOSE),
        "enforce_eager": True,
        "dtype": "float32",
        "kv_cache_memory_bytes": 64 << 20,
        "compilation_config": {"custom_ops": ["none"]},
        "kernel_config": {"enable_jit_warmup": False},
    }
    return load_recipe().make_trainer(
        model=AutoModelForCausalLM.from_pretrained(model),
        processing_class=AutoTokenizer.from_pretrained(model),
        train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": "hi"}]}] * 2),
        reward_funcs=by_position,
        args=settings,
        engine_options=engine_options,
    )


def watch_gradients(trainer):
    """A list that gains, for each completion, its tokens and the loss's gradient at each one's logprob."""
    completions = []
    stock = trainer._get_per_token_logps_and_entropies

    def watched(model, input_ids, attention_mask, count, *args, **kwargs):
        def keep(gradients):
            for ids, real, row in zip(input_ids[:, -count:], attention_mask[:, -count:].bool(), gradients, strict=True):
                completions.append({"tokens": ids[real].tolist(), "gradients": row[real].tolist()})

        logprobs, *rest = stock(model, input_ids, attention_mask, count, *args, **kwargs)
        if logprobs.requires_grad:
            logprobs.register_hook(keep)
        return logprobs, *rest

    trainer._get_per_token_logps_and_entropies = watched
    return completions


if __name__ == "__main__":
    model, folder = sys.argv[1], Path(sys.argv[2])
    trainer = make_trainer(model, folder)
    completions = watch_gradients(trainer)
    before = trainer.model.lm_head.weight.detach().clone()
    trainer.train()
    moved = (trainer.model.lm_head.weight - before).abs().max().item()
    (folder / "result.json").write_text(json.dumps({"completions": completions, "weights_moved_by": moved}))
