"""Asks a real server, and reconciles what it says."""

import json
import random
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import httpx

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.logs import trace_lines
from markertrace.format import records
from tests.server.seeded_findings import assert_findings_are_implied, faults_of

OPEN, CLOSE, END = 258, 259, 257
#: Makes `logprobs` show each token's logit after the budget: vLLM's own account of a store.
WITNESS = ["--logprobs-mode", "processed_logits"]
#: On such a server a Client asks for live verdicts, and `assert_vllm_agrees` checks them too.
LIVE = {"MARKERTRACE_LIVE": "1"}


@dataclass
class Reply:
    request: dict
    text: str

    @property
    def bodies(self):
        events = [line[6:] for line in self.text.splitlines() if line.startswith("data: {")]
        return [json.loads(text) for text in events or [self.text]]

    @property
    def id(self):
        return self.bodies[0]["id"]

    def _pieces(self, number):
        return [choice for body in self.bodies for choice in body["choices"] if choice["index"] == number]

    def tokens(self, number=0):
        return [token for piece in self._pieces(number) for token in piece.get("token_ids") or ()]

    def witnessed(self, number=0):
        """The indices at which vLLM itself reports a huge logit."""
        logits = []
        for logprobs in filter(None, (piece.get("logprobs") for piece in self._pieces(number))):
            logits += logprobs.get("token_logprobs") or [entry["logprob"] for entry in logprobs.get("content", ())]
        assert len(logits) == len(self.tokens(number))
        return [index for index, logit in enumerate(logits) if logit > 1e8]

    def live_verdict(self, number=0):
        return self._pieces(number)[-1]["markertrace"]

    def finish_reason(self, number=0):
        return self._pieces(number)[-1]["finish_reason"]


class Client:
    def __init__(self, server, trace=None):
        self.server, self.trace = server, trace or server.log
        self.is_live = server.env.get("MARKERTRACE_LIVE") == "1"
        self.http = httpx.Client(base_url=server.url, trust_env=False, timeout=900)

    def ask(self, budget=None, text="hi", headers=None, path="/v1/chat/completions", **fields):
        body = {"model": "tiny", "max_tokens": 60, "temperature": 0, "return_token_ids": True}
        body |= {} if "prompt" in fields else {"messages": [{"role": "user", "content": text}]}
        body |= {"vllm_xargs": {"markertrace": 1}} if self.is_live else {}
        body |= {"thinking_token_budget": budget} | fields
        response = self.http.post(path, json=body, headers=headers)
        assert response.is_success, response.text
        return Reply(body, response.text)

    def ask_all(self, requests, at_once=4):
        with ThreadPoolExecutor(at_once) as pool:
            return list(pool.map(lambda fields: self.ask(**fields), requests))

    def records(self, name=""):
        found = map(records.parse, trace_lines(self.trace))
        return [record for record in found if record and name in record.request]

    def paths(self):
        """The launches and the ring that the headers name."""
        headers = re.findall(rb'"launches":"(\w+)","ring":"(\w+)"', b"".join(self._first_headers()))
        return [(launches.decode(), ring.decode()) for launches, ring in headers]

    def _first_headers(self):
        pieces = {(r.process, r.piece): r.body for r in self.records() if r.kind.startswith("header")}
        return [body for _, body in sorted(pieces.items())]

    def wait_for(self, condition):
        for _ in range(1200):
            if condition():
                return
            time.sleep(0.1)
        raise AssertionError("the trace did not come")

    def settle(self):
        def every_request_has_ended():
            kinds = [record.kind for record in self.records()]
            return kinds.count("request") == kinds.count("end") + kinds.count("lost") > 0

        time.sleep(0.6)  # a round of the writer
        self.wait_for(every_request_has_ended)

    def receipt(self, *replies, **options):
        self.settle()
        with tempfile.TemporaryDirectory() as name:
            responses, requests = Path(name, "responses"), Path(name, "requests")
            responses.write_text("\n".join(reply.text for reply in replies))
            requests.write_text("\n".join(json.dumps(reply.request) for reply in replies))
            return analyze(logs=[self.trace], responses=[responses], requests=[requests], **options).document()

    def entry(self, reply, **options):
        (entry,) = self.receipt(reply, **options)["requests"]
        return entry

    def preempt(self):
        self.http.post("/reset_prefix_cache", params={"reset_running_requests": "true"}).raise_for_status()


def seeded_requests(count, seed):
    """Every combination of sampling, budget and ending comes up once in each 24."""
    chance = random.Random(seed)
    requests = []
    for number in range(count):
        budget = [0, chance.randint(1, 7), 26, None][number % 4]
        ending = [{}, {"stop": [chance.choice("BCD")]}, {"max_tokens": chance.randint(3, 12)}][number // 4 % 3]
        sampling = [{}, {"temperature": 0.6, "top_p": 0.95}][number // 12 % 2]
        shape = chance.choice([{}, {}, {"stream": True}] + [{"n": 2}, {"n": 2, "stream": True}] * bool(sampling))
        text = chance.choice(["hi", "a longer question, " * 4, "a prefix that others share. " * 6 + str(number)])
        requests.append(
            {"budget": budget, "text": text, "seed": chance.randrange(1 << 30), "logprobs": True}
            | ending
            | sampling
            | shape
        )
    chance.shuffle(requests)
    return requests


def assert_vllm_agrees(client, replies):
    """Every request reconciles, each token's origin is what vLLM's own logits say, and no finding is false."""
    receipt = client.receipt(*replies, tokenizer=str(client.server.model))
    choices = [(reply, number) for reply in replies for number in range(reply.request.get("n", 1))]
    for (reply, number), entry in zip(choices, receipt["requests"], strict=True):
        assert (entry["id"], entry["status"]) == (reply.id, "reconciled"), (reply.request, entry["reasons"])
        forced = reply.witnessed(number)
        assert entry["forced_indices"] == forced
        closes = [index for index, token in enumerate(reply.tokens(number)) if token == CLOSE]
        expected = [(index, "forced" if index in forced else "sampled") for index in closes]
        assert [(close["index"], close["verdict"]) for close in entry["closes"]] == expected
        assert_findings_are_implied(entry, reply, number)
        if client.is_live:
            assert reply.live_verdict(number) == as_live_verdict(entry), reply.request
    return receipt


def as_live_verdict(entry):
    """What the response should have said, by the analyzer's entry."""
    return {
        "status": "observed",
        "closes": [{key: close.get(key) for key in ("index", "verdict", "probability")} for close in entry["closes"]],
        "forced_indices": entry["forced_indices"],
        "reasoning_tokens": entry["reasoning_tokens"],
        "findings": faults_of(entry),
        "reasons": [],
    }


def ask_while_preempting(client, requests):
    def resumed():
        return sum(record.kind == "resume" for record in client.records())

    before = resumed()
    with ThreadPoolExecutor(1) as pool:
        replies = pool.submit(client.ask_all, requests)
        for _ in range(3):
            time.sleep(1.5)
            client.preempt()
    client.settle()
    assert resumed() > before
    return replies.result()
