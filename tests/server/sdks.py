"""Plain requests from the official SDKs, which ask for no token ids, and their verdicts from the log alone."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import anthropic
import openai

from markertrace.analyzers.analysis import analyze
from markertrace.format import records
from tests.server.client import CLOSE

MESSAGES = [{"role": "user", "content": "hi"}]
TWO = {"n": 2, "temperature": 0.6, "seed": 1}


class Ask(NamedTuple):
    route: str
    budget: int | None
    forced: list[int]  # in each choice
    stream: bool = False
    fields: dict = {}  # noqa: RUF012
    request_id: str | None = None

    @property
    def settings(self):
        prompt = {"prompt": "<think>xyz"} if self.route == "completions" else {"messages": MESSAGES}
        return {"model": "tiny", "temperature": 0, "max_tokens": 6} | prompt | self.fields


ASKS = [
    *(Ask("chat", 2, [3], stream) for stream in (False, True)),
    *(Ask("chat", 0, [1], stream, TWO) for stream in (False, True)),
    Ask("chat", 4, [], fields={"stop": ["c"]}),  # the workers go on to commit a forced close
    *(Ask("completions", 0, [0], stream) for stream in (False, True)),
    Ask("completions", 0, [0], fields=TWO),
    Ask("completions", 0, [0], True, {"stop": ["B"]}),
    # One id and the same tokens, once forced and once sampled.
    Ask("completions", 3, [0], request_id="repeated"),
    Ask("completions", 9, [], request_id="repeated"),
    *(Ask("responses", 1, [2], stream) for stream in (False, True)),
    # This route takes no budget that fits the model's length, so its close is sampled.
    Ask("messages", None, [], fields={"max_tokens": 29}),
    Ask("messages", None, [], True, {"max_tokens": 40, "stop": ["B"]}),
]


class Sdks:
    def __init__(self, url):
        self.openai = openai.OpenAI(base_url=f"{url}/v1", **self._options(openai))
        self.anthropic = anthropic.Anthropic(base_url=url, **self._options(anthropic))

    @staticmethod
    def _options(sdk):
        return {"api_key": "none", "max_retries": 0, "http_client": sdk.DefaultHttpxClient(trust_env=False)}

    def send(self, ask):
        """The response's id, which is all that a user would put in a ticket."""
        reply = self._create(ask)
        if not ask.stream:
            return reply.id
        first, *_ = reply
        if ask.route == "responses":
            return first.response.id
        return first.message.id if ask.route == "messages" else first.id

    def _create(self, ask):
        settings = ask.settings | {"stream": ask.stream}
        if ask.route == "messages":
            settings["stop_sequences"] = settings.pop("stop", [])
            extra_body = {"temperature": settings.pop("temperature")}
            return self.anthropic.messages.create(**settings, extra_body=extra_body)
        settings["extra_body"] = {"thinking_token_budget": ask.budget}
        settings["extra_headers"] = {"X-Request-Id": ask.request_id} if ask.request_id else {}
        if ask.route == "responses":
            settings["input"], settings["max_output_tokens"] = settings.pop("messages"), settings.pop("max_tokens")
        apis = {"chat": self.openai.chat.completions, "completions": self.openai.completions}
        return apis.get(ask.route, self.openai.responses).create(**settings)

    def disconnect_after_the_close(self):
        body = {"thinking_token_budget": 1, "ignore_eos": True}
        settings = {"model": "tiny", "messages": MESSAGES, "temperature": 0, "max_tokens": 400, "extra_body": body}
        with self.openai.chat.completions.create(**settings, stream=True) as stream:
            return next(chunk.id for chunk in stream if chunk.choices[0].delta.content)


def verdicts(entry):
    return entry["forced_indices"], [(close["index"], close["verdict"]) for close in entry["closes"]]


def server_records(client):
    lines = client.trace.read_bytes().splitlines()
    found = (records.parse(line[max(line.find(records.SERVER_PREFIX), 0) :], records.SERVER_PREFIX) for line in lines)
    return [record for record in found if record]


def from_the_log_alone(client, response_id):
    """The entries of one id, each of which must rest on the server's record."""
    entries = list(analyze(logs=[client.trace], ids=[response_id]).entries())
    statuses = {(entry["status"], entry["response_from"]) for entry in entries}
    assert statuses == {("reconciled", "server")}, (response_id, [entry["reasons"] for entry in entries])
    return entries


def _with_token_ids(client, ask):
    """The same request from a client that saves its token ids, and with them vLLM's own logits."""
    settings = ask.settings | {"stream": ask.stream}
    if ask.route == "completions":
        return client.ask(ask.budget, path="/v1/completions", logprobs=0, **settings)
    return client.ask(ask.budget, logprobs=True, **settings)


def _witnessed(reply, number):
    forced = reply.witnessed(number)
    closes = [index for index, token in enumerate(reply.tokens(number)) if token == CLOSE]
    return forced, [(index, "forced" if index in forced else "sampled") for index in closes]


def assert_the_log_alone_answers(client):
    """Every verdict from the log is the one from saved token ids, and the one that vLLM's own logits give."""
    sdks = Sdks(client.server.url)
    with ThreadPoolExecutor(8) as pool:
        sent, saved = pool.map(sdks.send, ASKS), pool.map(lambda ask: _with_token_ids(client, ask), ASKS)
        cut_off = sdks.disconnect_after_the_close()
        ids, replies = list(sent), list(saved)
    from_saved_ids = iter(client.receipt(*replies)["requests"])

    expected = {}
    for ask, response_id, reply in zip(ASKS, ids, replies, strict=True):
        for number in range(ask.fields.get("n", 1)):
            entry = next(from_saved_ids)
            assert (verdicts(entry), entry["forced_indices"]) == (_witnessed(reply, number), ask.forced), ask
            expected.setdefault(response_id, []).append((entry["tokens"], verdicts(entry)))
    for response_id, choices in expected.items():
        found = [(entry["tokens"], verdicts(entry)) for entry in from_the_log_alone(client, response_id)]
        assert sorted(found) == sorted(choices), response_id

    (entry,) = from_the_log_alone(client, cut_off)
    assert (verdicts(entry), entry["ended"]["by"]) == (([2], [(2, "forced")]), "abort")
