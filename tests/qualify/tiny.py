"""A tiny model that answers every built-in check, and has the two faults that the gates were made for.

Its next token depends only on the last one, so its chat template does the reading: it ends each prompt in a cue
that stands for the question, and a whole answer follows that cue as one token.
"""

import json
from pathlib import Path

from markertrace.plans.qualification import prompts
from markertrace.plans.qualification.cases import Tool
from markertrace.rehearsal.model import CLOSE, LIKELY, OPEN, TURN_END, TURN_START, Chain, path, write_model
from markertrace.rehearsal.server import CpuServer

CALL, OTHER_CALL_AND_START = "<|call|>", ("<|return|>", "<|start|>")
LENGTHS = (256, 384, 512, 1024, 8192)
GOOD_DIFF = (
    "--- a/settings.py\n+++ b/settings.py\n@@ -2,3 +2,3 @@\n PORT = 8080\n-TIMEOUT = 30\n+TIMEOUT = 60\n RETRIES = 2\n"
)
STRAY_DIFF = GOOD_DIFF.replace("-TIMEOUT", "- TIMEOUT")
#: With thinking on, it is answered after one thought, or else thought about for ever.
HARD_QUESTION = "How many sides has an icosagon?"
#: The model takes another turn after this call too, but ends it, and the tool parser drops it.
QUIET_RUN_ON = "List the files."
THOUGHTS = ("First, ", "the net flow ", "is twelve. ")
DOUBT, MORE_DOUBT = "But wait. ", "Or is it? "


def call_text(tool):
    return f"<tool_call>{json.dumps({'name': tool.name, 'arguments': tool.arguments})}</tool_call>"


def answers():
    """What the conversation holds -> the answer. The first that matches wins."""
    codes = [prompts.needle(tokens, attempt, 0).contains for tokens in LENGTHS for attempt in range(3)]
    orders = [prompts.order(number) for number in range(20)]
    return {
        prompts.TRACKING_CODE: f"It is {prompts.TRACKING_CODE}.",
        "add(a, b)": "def add(a, b):\n    return a + b\n",
        "JSON object": json.dumps(prompts.JSON.json),
        "harbour": prompts.ECHO.contains,
        "A tank holds": "It is 20.",
        HARD_QUESTION: "It is 20.",
        "Which room": "Room 735",
        "replicas": call_text(prompts.TOOL.tool),
        "unified diff": GOOD_DIFF,
        "HTTP 504": prompts.TRIAGE.equals,
        "build.log": call_text(prompts.REGRESSION.tool),
        **{f"order {order.tool.arguments['order_id']}": call_text(order.tool) for order in orders},
        **{f"code is {code}": f"It is {code}" for code in codes},
        QUIET_RUN_ON: call_text(Tool("list_files", {"path": "/"})),
        "landscape": "Hills.",
    }


def chain():
    said = answers()
    cues = {answer: chr(ord("0") + number) for number, answer in enumerate(dict.fromkeys(said.values()))}
    edges = {}
    for answer, cue in cues.items():
        edges |= path(cue, answer, TURN_END)
    edges |= path(OPEN, *THOUGHTS, CLOSE, "It is 20.")

    # As in GPT-OSS, this call ends in a token of its own. Unless that is a stop, the model takes the next turn too.
    call = call_text(prompts.REGRESSION.tool)
    del edges[call, TURN_END]
    edges |= path(call, CALL, TURN_START, "assistant again: ", call)
    del edges[said[QUIET_RUN_ON], TURN_END]
    edges |= path(said[QUIET_RUN_ON], *OTHER_CALL_AND_START, "Hills.")

    # Two even chances, which only sampling takes.
    edges |= path("#", THOUGHTS[-1]) | path("#", DOUBT, MORE_DOUBT, DOUBT)
    edges |= path(cues[GOOD_DIFF], STRAY_DIFF, TURN_END) | {(cues[GOOD_DIFF], STRAY_DIFF): LIKELY - 0.1}
    edges["#", THOUGHTS[-1]] = LIKELY - 0.1

    branches = "".join(f"{{% elif {json.dumps(sign)} in text %}}{cues[answer]}" for sign, answer in said.items())
    template = (
        "{% set text = messages | map(attribute='content') | join(' ') %}"
        "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
        "<|im_start|>assistant\n"
        f"{{% if enable_thinking is not false %}}{OPEN}{{% if {json.dumps(HARD_QUESTION)} in text %}}#{{% endif %}}"
        f"{branches}{{% else %}}{cues['Hills.']}{{% endif %}}"
    )
    words = (*cues, *THOUGHTS, DOUBT, MORE_DOUBT, STRAY_DIFF, "assistant again: ")
    return Chain(edges, specials=(CALL, *OTHER_CALL_AND_START), words=words, chat_template=template)


def server(folder: Path, max_length=1024, **options) -> CpuServer:
    """It always asks for the call token as a stop, which stock vLLM ignores and eos-override applies."""
    model = write_model(folder / "model", chain())
    stops = {"eos_token_id": [token_id(model, TURN_END), token_id(model, CALL)]}
    flags = [
        *("--max-model-len", str(max_length), "--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
        *("--override-generation-config", json.dumps(stops), *options.pop("flags", ())),
    ]
    return CpuServer(model, folder / "server.log", flags=flags, **options)


def token_id(model: Path, text: str) -> int:
    added = json.loads((model / "tokenizer.json").read_text())["added_tokens"]
    return next(token["id"] for token in added if token["content"] == text)
