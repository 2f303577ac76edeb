"""Servers on the V1 runner of released vLLM, and requests whose place in the batch is known."""

import contextlib
import json
import re
import string
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tokenizers import Tokenizer

from markertrace.analyzers.analysis import analyze
from markertrace.format.records import CONTINUED
from markertrace.rehearsal import model
from markertrace.rehearsal.server import CpuServer
from tests.releases.environments import python_with, release_environment
from tests.server.client import CLOSE, WITNESS, Client, Reply, seeded_requests

THINK = model.OPEN
MTP = ["--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 3})]
NGRAM = ["--speculative-config", json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3})]
#: Prompts are read this many tokens a step, so a long one is still a prefill when its neighbour decodes.
PREFILL_CHUNK = 16
FLAGS = [*WITNESS, "--enable-log-requests", "--long-prefill-token-threshold", str(PREFILL_CHUNK)]
_SIGNS = {model.OPEN: "[", model.CLOSE: "]", model.TURN_END: "$"}


def write_looping_model(folder):
    """The alphabet model with no chat template. It goes on from the prompt's last token, and reasons again after $."""
    chain = model.alphabet()
    edges = {pair: logit for pair, logit in chain.edges.items() if pair[0] != model.TURN_END}
    return model.write_model(folder, replace(chain, edges=edges, chat_template="{{ messages[0]['content'] }}"))


@contextlib.contextmanager
def serving(version, folder, flags=(), env=None, site=None, python=None, **options):
    python, base = python or python_with(version), release_environment(version, site)
    tiny = write_looping_model(folder / "model")
    settings = {"v1_runner": True, "python": python, "flags": [*FLAGS, *flags], "env": base | (env or {})}
    with CpuServer(tiny, folder / "server.log", **settings, **options) as server:
        client = V1Client(server)
        assert client.http.get("/version").json()["version"] == version
        yield client


class V1Client(Client):
    def ask(self, budget=None, text="?", **fields):
        return super().ask(budget, text, **{"logprobs": True} | fields)

    def ask_together(self, *requests):
        """They reach the scheduler in this order, before its next step. So every run makes the same batches."""
        self.http.post("/pause", params={"mode": "keep", "clear_cache": "false"}).raise_for_status()
        with ThreadPoolExecutor(len(requests)) as pool:
            try:
                replies = [self._queue(pool, request) for request in requests]
            finally:
                self.http.post("/resume").raise_for_status()
        return [reply.result() for reply in replies]

    def _queue(self, pool, request):
        name = uuid.uuid4().hex

        def is_queued():
            lines = self.server.log.read_text().splitlines()
            return sum("Added request" in line and name in line for line in lines) == request.get("n", 1)

        reply = pool.submit(self.ask, **request, headers={"X-Request-Id": name})
        self.wait_for(lambda: reply.done() or is_queued())
        return reply

    def ask_and_preempt(self, budget):
        """One long reply, which is preempted while it reasons."""
        body = {"messages": [{"role": "user", "content": THINK}], "thinking_token_budget": budget, "temperature": 0}
        body |= {"max_tokens": 120, "ignore_eos": True, "stream": True, "logprobs": True, "return_token_ids": True}
        events = []
        with self.http.stream("POST", "/v1/chat/completions", json=body) as response:
            for event in filter(None, response.raise_for_status().iter_lines()):
                events.append(event)
                if len(events) == 3:
                    self.preempt()
        reply = Reply(body, "\n\n".join(events) + "\n\n")
        self.settle()
        assert "resume" in {record.kind for record in self.records(reply.id)}
        return reply

    def spell(self, reply):
        """[ and ] are the markers, $ is the stop token, and * follows a token that vLLM's own logits show as forced."""
        tokenizer, forced = Tokenizer.from_file(str(self.server.model / "tokenizer.json")), reply.witnessed()
        words = map(tokenizer.id_to_token, reply.tokens())
        return "".join(_SIGNS.get(word, word) + "*" * (index in forced) for index, word in enumerate(words))

    def headers(self):
        """The first of each rank."""
        unfinished, found = {}, {}
        for record in self.records():
            if record.kind.rstrip(CONTINUED) == "header":
                unfinished[record.rank] = unfinished.get(record.rank, b"") + record.body
                if record.kind == "header":
                    found.setdefault(record.rank, json.loads(unfinished.pop(record.rank)))
        assert found
        return list(found.values())

    def warnings(self):
        return [line for line in self.server.log.read_text().splitlines() if "budget-row patch" in line]


def mixed_requests(count=24):
    """The seeded set, with prompts that make this model reason and that give n-gram drafts something to find."""
    requests = seeded_requests(count, seed=1)
    for request in requests:
        if request.get("temperature"):
            request["text"] = "hi"  # a seeded prefill in chunks rewinds its generator, which only CUDA's can do
    for request in requests[::2]:
        request["text"] += string.ascii_lowercase[:9]
    return [request | {"text": request["text"] + "?"} for request in requests]


def tokens_of(replies):
    return [reply.tokens(number) for reply in replies for number in range(reply.request.get("n", 1))]


def budget_faults(entry):
    """Each finding about a store that is missing or not due, with the known fault that it names."""
    about_stores = [each for each in entry["findings"] if each["code"] in ("budget_not_applied", "force_not_due")]
    return [(finding["code"], finding["evidence"].get("known_fault")) for finding in about_stores]


def assert_reconciled(client, replies):
    """From the responses and from the log alone, each token's origin is what vLLM's own logits say."""
    entries = client.receipt(*replies)["requests"]
    choices = [(reply, number) for reply in replies for number in range(reply.request.get("n", 1))]
    expected = {}
    for (reply, number), entry in zip(choices, entries, strict=True):
        forced, tokens = reply.witnessed(number), reply.tokens(number)
        closes = [(at, "forced" if at in forced else "sampled") for at, token in enumerate(tokens) if token == CLOSE]
        assert _verdicts(entry) == ("reconciled", len(tokens), forced, closes), (reply.request, entry["reasons"])
        expected.setdefault(reply.id, []).append(_verdicts(entry))

    from_the_log = {}
    for entry in analyze(logs=[client.trace], ids=list(expected)).entries():
        assert entry["response_from"] == "server", entry["reasons"]
        response_id = re.sub(r"^\d+_", "", entry["id"])  # the workers number the choices of one response
        from_the_log.setdefault(response_id, []).append(_verdicts(entry))
    assert _sorted(from_the_log) == _sorted(expected)
    return entries


def _verdicts(entry):
    closes = [(close["index"], close["verdict"]) for close in entry["closes"]]
    return entry["status"], entry["tokens"], entry["forced_indices"], closes


def _sorted(choices_by_id):
    return {name: sorted(choices) for name, choices in choices_by_id.items()}
