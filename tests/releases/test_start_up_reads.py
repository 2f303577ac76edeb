"""What a worker reads from vLLM's configuration: only what `patch check` checks, and on older releases too."""

from types import SimpleNamespace

import pytest

from markertrace.errors import Refused
from markertrace.format.header import V2
from markertrace.runtime_patches.builds.needs import WORKER_FIELDS
from markertrace.runtime_patches.runners.refusals import check_config
from markertrace.runtime_patches.tracer.header import header_of, markers_of
from markertrace.runtime_patches.tracer.layout import Shape
from markertrace.runtime_patches.tracer.settings import PLAIN_PATH, TracerSettings
from tests.tracer.test_parsers import configured, served_tokenizer

pytestmark = pytest.mark.usefixtures("device")

PLUGIN = """
from vllm.reasoning import ReasoningParserManager

@ReasoningParserManager.register_module("from_a_plugin")
class Parser(ReasoningParserManager.get_reasoning_parser("qwen3")):
    pass
"""


def with_checked_fields(owner, **values):
    """An object that has the fields which `patch check` looks for in this class, and no others."""
    [names] = [fields.names for fields in WORKER_FIELDS if fields.owner == owner]
    return SimpleNamespace(**{name: values.get(name) for name in names})


def barest_config(start, forced_end, parser, plugin=""):
    """As before 0.28, it has no natural end."""
    ids = {"reasoning_start_token_ids": start, "reasoning_end_token_ids": forced_end}
    return with_checked_fields(
        "VllmConfig",
        model_config=with_checked_fields("ModelConfig", runner_type="generate"),
        parallel_config=with_checked_fields("ParallelConfig", prefill_context_parallel_size=1),
        reasoning_config=with_checked_fields("ReasoningConfig", reasoning_parser=parser, **ids),
        speculative_config=with_checked_fields("SpeculativeConfig", rejection_sample_method="standard"),
        structured_outputs_config=with_checked_fields("StructuredOutputsConfig", reasoning_parser_plugin=plugin),
    )


@pytest.fixture
def tokenizer(monkeypatch, tmp_path):
    served = served_tokenizer(tmp_path, "qwen3")
    monkeypatch.setattr("vllm.tokenizers.cached_tokenizer_from_config", lambda model_config: served)
    return served


def test_start_up_needs_no_field_that_patch_check_leaves_out(tokenizer):
    config = barest_config([1], [2], "qwen3")
    check_config(config)
    header = header_of(config, V2, Shape(1, 1, 8, 8), None, None, None, TracerSettings.read({}), PLAIN_PATH)
    assert header.topology["sharded"] is False


@pytest.mark.parametrize("parser", ["qwen3", ""])
def test_the_natural_end_of_an_older_release_is_the_one_that_vllm_now_derives(monkeypatch, tokenizer, parser):
    texts = {"reasoning_start_str": "<think>", "reasoning_end_str": "<think></think>"}
    derived = markers_of(configured(monkeypatch, tokenizer, reasoning_parser=parser, **texts))
    assert (derived.natural_end != derived.forced_end) == bool(parser)
    assert markers_of(barest_config(derived.start, derived.forced_end, parser)) == derived


def test_a_worker_loads_a_parsers_plugin_or_refuses_by_name(tokenizer, tmp_path):
    with pytest.raises(Refused, match="from_a_plugin could not be asked for its end marker"):
        markers_of(barest_config([1], [2], "from_a_plugin"))
    (tmp_path / "parser.py").write_text(PLUGIN)
    markers = markers_of(barest_config([1], [2], "from_a_plugin", str(tmp_path / "parser.py")))
    assert tokenizer.decode(list(markers.natural_end)) == "</think>"
