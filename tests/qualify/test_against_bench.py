"""Capacity's figures against `vllm bench serve`: one server, the same kind of prompts, runs taken in turn."""

import contextlib
import io
import json
import statistics
from dataclasses import replace

import pytest

from markertrace.plans.qualification import prompts
from markertrace.rehearsal.model import alphabet, write_model
from markertrace.rehearsal.server import CpuServer
from tests.qualify.rig import plan_like, run

pytestmark = [pytest.mark.server, pytest.mark.slow]

ROUNDS, PROMPT_TOKENS, OUTPUT_TOKENS = 5, 256, 4
LEVELS = {1: 10, 8: 40}
NAMES = ("p50_ttft_ms", "p95_ttft_ms", "p50_e2el_ms", "p95_e2el_ms", "output_throughput")


def ours(server, folder, concurrency):
    changes = {
        "prompt_tokens = 8192": f"prompt_tokens = {PROMPT_TOKENS}",
        "output_tokens = 64": f"output_tokens = {OUTPUT_TOKENS}",
        "{ requests = 10, concurrency = 1 }, { requests = 40, concurrency = 8 }": (
            f"{{ requests = {LEVELS[concurrency]}, concurrency = {concurrency} }}"
        ),
    }
    result = run(plan_like("capacity", folder, changes), server.url, folder)
    (check,) = result.checks.values()
    figures = check["figures"]
    assert (check["passed"], figures["output_tokens"]) == (LEVELS[concurrency], LEVELS[concurrency] * OUTPUT_TOKENS)
    times = [1000 * figures[name][percentile] for name in ("ttft_s", "e2e_s") for percentile in ("p50", "p95")]
    sentences = result.requests(check["name"])[0]["messages"][0]["content"].count(" near ")
    return [*times, figures["output_tokens_per_s"]], sentences


def theirs(server, folder, concurrency, sentences, seed):
    """On fresh prompts, as ours are in the prefix cache by now."""
    dataset = folder / f"prompts-{seed}.json"
    texts = (prompts.load(f"{seed} {n}", sentences) for n in range(LEVELS[concurrency]))
    dataset.write_text(json.dumps([{"conversations": [{"value": text}, {"value": "abcd"}]} for text in texts]))
    options = {
        "backend": "openai-chat",
        "base-url": server.url,
        "endpoint": "/v1/chat/completions",
        "model": server.name,
        "tokenizer": server.model,
        "dataset-name": "sharegpt",
        "dataset-path": dataset,
        "sharegpt-output-len": OUTPUT_TOKENS,
        "num-prompts": LEVELS[concurrency],
        "max-concurrency": concurrency,
        "temperature": 0,
        "percentile-metrics": "ttft,e2el",
        "metric-percentiles": "50,95",
    }
    # The command's own entry point, in this process: its slow import would otherwise put a minute between two runs.
    from vllm.benchmarks import serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    serve.add_cli_args(parser := FlexibleArgumentParser())
    with contextlib.redirect_stdout(io.StringIO()):
        figures = serve.main(parser.parse_args(["--disable-tqdm", *(f"--{k}={v}" for k, v in options.items())]))
    assert (figures["completed"], figures["total_output_tokens"]) == (
        LEVELS[concurrency],
        LEVELS[concurrency] * OUTPUT_TOKENS,
    )
    return [figures[name] for name in NAMES]


def test_the_figures_agree_within_the_noise(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    # The first token is a letter: a marker would be swallowed by the parser, and the two would time different events.
    model = write_model(tmp_path / "model", replace(alphabet(), first="a"))
    runs = {concurrency: ([], []) for concurrency in LEVELS}
    with CpuServer(model, tmp_path / "server.log", traced=False) as server:
        for number in range(ROUNDS):
            for concurrency, (mine, bench) in runs.items():
                figures, sentences = ours(server, tmp_path, concurrency)
                mine.append(figures)
                bench.append(theirs(server, tmp_path, concurrency, sentences, f"{number}-{concurrency}"))
    apart = []
    for concurrency, sides in runs.items():
        for index, name in enumerate(NAMES):
            mine, bench = ([figures[index] for figures in side] for side in sides)
            ratio = statistics.median(mine) / statistics.median(bench)
            noise = max((max(side) - min(side)) / statistics.median(side) for side in (mine, bench))
            medians = f"{statistics.median(mine):8.1f} {statistics.median(bench):8.1f}"
            print(f"concurrency {concurrency} {name:18} {medians}  ratio {ratio:.2f}  noise {noise:.0%}")
            if abs(ratio - 1) > max(noise, 0.05):
                apart.append((concurrency, name))
    assert not apart
