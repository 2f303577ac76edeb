"""`markertrace demo --serve`, used as it tells people to."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from markertrace.rehearsal.model import write_model
from markertrace.rehearsal.practice import DOUBTFUL_PROMPT, practice_chain
from markertrace.rehearsal.server import free_port
from tests.plans.rig import markertrace

CLOSE = 259


def probabilities(folder, text):
    """Of the token after each of the text's, by transformers' own Qwen2, which the model is but for its MTP head."""
    import torch
    from tokenizers import Tokenizer
    from transformers import Qwen2ForCausalLM

    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    with torch.no_grad():
        return Qwen2ForCausalLM.from_pretrained(folder)(torch.tensor([tokens])).logits[0].double().softmax(-1)


def test_only_its_own_prompt_changes_what_the_model_does(tmp_path):
    usual, doubting = write_model(tmp_path / "usual"), write_model(tmp_path / "doubting", practice_chain())
    reply = "\n<think>abc</think>ABCDEFGH"
    other = f"{DOUBTFUL_PROMPT[:-1]}, {''.join(map(chr, range(256)))}{reply}"
    with_the_layer = probabilities(doubting, other)
    assert with_the_layer[:, -1].max() == 0
    assert with_the_layer[:, :-1].allclose(probabilities(usual, other), rtol=1e-12, atol=0)

    for distance in (0, 4000):
        after_the_answer = probabilities(doubting, DOUBTFUL_PROMPT + " " * distance + reply)[-1]
        assert after_the_answer[CLOSE] == pytest.approx(0.15, abs=0.02)


def test_what_cannot_be_served_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    out = tmp_path / "demo"
    assert markertrace("demo", "--port", 8001, "--out", out) == (
        2,
        "markertrace: --port is for a server that stays running. Add --serve.\n",
    )
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, printed = markertrace("demo", "--serve", "--port", taken.getsockname()[1], "--out", out)
    assert (code, "already in use. Give another with --port" in printed) == (2, True)
    monkeypatch.setenv("MARKERTRACE_TOKENS", "some")
    code, printed = markertrace("demo", "--serve", "--out", out)
    assert (code, "MARKERTRACE_TOKENS is 'some'" in printed) == (2, True)
    assert not out.exists()


def serving(out, port, **settings):
    command = [sys.executable, "-m", "markertrace", "demo", "--serve", "--port", str(port), "--out", out]
    return subprocess.Popen(
        command,
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def printed_commands(demo):
    lines = []
    for line in demo.stdout:
        lines.append(line)
        if line.startswith("Ctrl-C"):
            return [paragraph for paragraph in "".join(lines).split("\n\n") if paragraph.startswith("  ")]
    raise AssertionError("".join(lines))


def in_a_shell(command):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "*"}
    return subprocess.check_output(command, shell=True, text=True, env=environment)


@pytest.mark.server
def test_the_printed_commands_work_and_its_prompt_closes_twice(tmp_path):
    port, traces = free_port(), tmp_path / "the traces"
    question = {"messages": [{"role": "user", "content": DOUBTFUL_PROMPT}], "thinking_token_budget": 2}
    question |= {"temperature": 1, "seed": 4, "max_tokens": 24, "return_token_ids": True}
    with serving(tmp_path / "demo", port, MARKERTRACE_DIR=str(traces)) as demo:
        try:
            curl, show = printed_commands(demo)
            assert '"content":"ABCDEFGH"' in in_a_shell(curl)
            url = f"http://127.0.0.1:{port}/v1/chat/completions"
            doubted = httpx.post(url, json=question, trust_env=False, timeout=300).json()
        finally:
            demo.terminate()
            printed = demo.stdout.read()
    assert demo.returncode == 0, printed
    socket.create_server(("127.0.0.1", port)).close()

    shown = in_a_shell(show)
    assert "FORCED at token 6" in shown
    assert 'before  "<think>abcde"' in shown
    assert "(reconciled)" in shown
    assert doubted["choices"][0]["token_ids"].count(CLOSE) == 2
    code, shown = markertrace("show", doubted["id"], "--logs", traces)
    assert (code, "Close 2   SAMPLED" in shown, "repeated_close" in shown) == (0, True, True)


def test_ctrl_c_while_it_starts_leaves_nothing_running(tmp_path):
    with serving(tmp_path / "demo", free_port()) as demo:
        assert demo.stdout.readline().startswith("Starting")
        demo.send_signal(signal.SIGINT)
        printed = demo.stdout.read()
    assert (demo.returncode, "The server has stopped" in printed) == (0, True)
    assert str(tmp_path) not in subprocess.check_output(["ps", "-eww", "-o", "args="], text=True)
