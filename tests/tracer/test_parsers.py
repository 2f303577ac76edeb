"""The table of families against vLLM's own reasoning parsers and ReasoningConfig, on stand-in tokenizers."""

import json
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest

from markertrace.errors import Refused
from markertrace.format.families import FAMILIES
from markertrace.runtime_patches.runners import refusals
from markertrace.runtime_patches.tracer.header import markers_of
from tests import traces
from tests.families import use_ids, write_tokenizer

pytestmark = pytest.mark.usefixtures("device")

PARSERS_WITH_MARKERS = {
    "qwen3": "qwen3",
    "deepseek_v4": "deepseek",
    "deepseek_v41": "deepseek",
    "glm45": "glm",
    "glm47": "glm",
    "gemma4": "gemma4",
    "kimi_k2": "kimi-k2",
    "kimi_k3": "kimi-k3",
    "minimax_m2": "minimax-m2",
    "minimax_m3": "minimax-m3",
    "nemotron_v3": "nemotron3",
    "seed_oss": "seed-oss",
}
PARSERS_WITHOUT = {parser: name for name, family in FAMILIES.items() for parser in family.parsers_without_markers}


def served_tokenizer(folder, name):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=write_tokenizer(folder, name))


def configured(monkeypatch, tokenizer, **settings):
    """A server's configuration, whose markers vLLM has worked out."""
    from vllm.config import reasoning

    monkeypatch.setattr(reasoning, "cached_tokenizer_from_config", lambda model_config: tokenizer)
    config = SimpleNamespace(
        model_config=SimpleNamespace(runner_type="generate", is_diffusion=False),
        reasoning_config=reasoning.ReasoningConfig(**settings),
        parallel_config=SimpleNamespace(prefill_context_parallel_size=1),
        speculative_config=None,
    )
    config.reasoning_config.initialize_token_ids(config.model_config)
    return config


def marker_texts(config, tokenizer):
    return [tokenizer.decode(list(ids)) for ids in markers_of(config)]


@pytest.mark.parametrize(("parser", "name"), PARSERS_WITH_MARKERS.items())
def test_a_familys_markers_are_its_parsers(monkeypatch, tmp_path, parser, name):
    family, tokenizer = FAMILIES[name], served_tokenizer(tmp_path, name)
    config = configured(monkeypatch, tokenizer, reasoning_parser=parser)
    refusals.check_config(config)
    assert marker_texts(config, tokenizer) == [family.open, family.close, family.close]


def test_every_family_has_a_parser_here():
    assert {*PARSERS_WITH_MARKERS.values(), *PARSERS_WITHOUT.values()} == set(FAMILIES)
    assert {"openai_gptoss", "poolside_v1", "deepseek_v3"} <= set(PARSERS_WITHOUT)


@pytest.mark.parametrize(("parser", "name"), PARSERS_WITHOUT.items())
def test_the_flag_that_the_refusal_prints_gives_a_budget(monkeypatch, tmp_path, parser, name):
    family, tokenizer = FAMILIES[name], served_tokenizer(tmp_path, name)
    with pytest.raises(Refused, match=f"parser {parser} gives vLLM no markers") as refusal:
        refusals.check_config(configured(monkeypatch, tokenizer, reasoning_parser=parser))

    flag = re.search(r"--reasoning-config '.*'", str(refusal.value)).group()
    _, value = shlex.split(flag)
    config = configured(monkeypatch, tokenizer, reasoning_parser=parser, **json.loads(value))
    refusals.check_config(config)
    assert config.reasoning_config.enabled
    assert marker_texts(config, tokenizer) == [family.open, family.close, family.close]
    assert flag in (Path(__file__).parents[2] / "docs/reference/families.md").read_text()


@pytest.mark.parametrize("parser", ["granite", "hunyuan_a13b"])
def test_another_parser_with_no_markers_gets_the_flags_form(monkeypatch, tmp_path, parser):
    with pytest.raises(Refused, match=r'"reasoning_start_str":"OPEN".* the text that opens and closes'):
        refusals.check_config(configured(monkeypatch, served_tokenizer(tmp_path, "qwen3"), reasoning_parser=parser))


@pytest.mark.parametrize(
    ("parser", "name", "reasoning", "answer"),
    [
        ("gemma4", "gemma4", "thought\nhm", "Yes"),
        ("kimi_k3", "kimi-k3", "hm", "<|open|>response<|sep|>Yes<|close|>response<|sep|><|close|>message<|sep|>"),
    ],
)
def test_what_a_parser_rightly_removes_is_no_mismatch(monkeypatch, tmp_path, parser, name, reasoning, answer):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.reasoning import ReasoningParserManager

    family, tokenizer = FAMILIES[name], served_tokenizer(tmp_path, name)
    text = family.open + reasoning + family.close + answer
    real_parser = ReasoningParserManager.get_reasoning_parser(parser)(tokenizer)
    split = real_parser.extract_reasoning(text, ChatCompletionRequest(messages=[]))
    assert split == ("hm", "Yes")

    def words(text):
        return " ".join(f"id{token}" for token in tokenizer.encode(text))

    def with_the_open_marker(header):
        header["markers"]["start"] = tokenizer.encode(family.open)

    def codes(reasoning, content):
        message = {"reasoning": reasoning, "content": content}
        answered = evidence.with_response(lambda response: response["choices"][0].update(message=message))
        return [code for code, _ in traces.findings(answered, tokenizer=str(tmp_path))]

    use_ids(monkeypatch, **{f"id{token}": token for token in range(len(tokenizer))})
    close = words(family.close)
    evidence = traces.traced(f"{words(text)} $", prompt="a", budget=None, forced_end=close, natural_end=close)
    evidence = evidence.edited(with_the_open_marker, kind="header")
    assert codes(*split) == []
    assert codes("h", "Yes") == codes("hm", "Ye") == ["text_split_mismatch"]
