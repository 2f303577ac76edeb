"""What the built-in checks ask."""

from __future__ import annotations

import random

from markertrace.plans.qualification.cases import EarlierMessage, ExpectedEdit, GateCase, Tool

# Common words of one length, so that every sentence has about the same number of tokens under any tokenizer.
_ADJECTIVES = ("dark", "cold", "warm", "blue", "pale", "soft", "wide", "tall", "thin", "calm", "wild", "slow")
_NOUNS = ("bird", "boat", "door", "farm", "hill", "lake", "lamp", "road", "rock", "ship", "tree", "wall", "wind")
_VERBS = ("fell", "grew", "sank", "rose", "went", "came", "hung", "blew")
SENTENCE_BYTES = len("The dark bird fell near the lake. ")
NEEDLE_DEPTHS = (0.5, 0.1, 0.9)

CODING = "Write a Python function add(a, b) that returns the sum of a and b. Reply with the code only."
JSON = GateCase(
    "json",
    'Reply with this JSON object and nothing else: language is "python", and ok is true.',
    json={"language": "python", "ok": True},
)
ECHO = GateCase("echo", "Reply with exactly these words: harbour lights ahead", contains="harbour lights ahead")
# It takes most reasoning models well over a small budget, and is still easy to answer when cut short.
THINKING = GateCase(
    "thinking",
    "A tank holds 240 litres and starts empty. A pump adds 17 litres a minute, and a leak drains 5 litres a minute. "
    "Work out after how many minutes it is full, and check that in a second way. Reply with the number only.",
    contains="20",
)
REGRESSION = GateCase(
    "regression",
    "Find out why the build fails. Begin by reading the file /srv/app/build.log with the read_file tool.",
    tool=Tool("read_file", {"path": "/srv/app/build.log"}, "Returns the text of a file."),
)
TRACKING_CODE = "ZX-90417"
RECALL = GateCase(
    "recall",
    "Which room is the meeting in now? Reply with the room's number only.",
    earlier=[
        EarlierMessage("user", "Please remember that the meeting is in room 412."),
        EarlierMessage("assistant", "Noted."),
        EarlierMessage("user", "Lunch is in room 108. And the meeting has moved to room 735."),
        EarlierMessage("assistant", "Noted."),
        EarlierMessage("user", "What colour is a ripe banana?"),
        EarlierMessage("assistant", "Yellow."),
    ],
    pattern=r"\W*(?:[Rr]oom )?735\W*",
)
TOOL = GateCase(
    "tool",
    "Use the scale_service tool to run 3 replicas of the service named billing.",
    tool=Tool("scale_service", {"service": "billing", "replicas": 3}, "Sets how many replicas a service runs."),
)
_SETTINGS = 'HOST = "localhost"\nPORT = 8080\nTIMEOUT = 30\nRETRIES = 2\nDEBUG = False\n'
DIFF = GateCase(
    "diff",
    "Change TIMEOUT to 60 in the file below. Reply with only a unified diff that `git apply` accepts, "
    "with the headers --- a/settings.py and +++ b/settings.py, and with lines of context.",
    diff=ExpectedEdit("settings.py", _SETTINGS, _SETTINGS.replace("30", "60")),
)
TRIAGE = GateCase(
    "triage",
    "A request failed. The settings are client_timeout=300s, proxy_connect_timeout=5s, proxy_read_timeout=60s and "
    "engine_timeout=600s. The log says:\n"
    "10:00:00 proxy: connected to the engine\n"
    "10:00:00 engine: request started\n"
    "10:01:00 client: got HTTP 504\n"
    "10:01:14 engine: request finished, but its connection was gone\n"
    "Which one setting must be raised? Reply with its name only.",
    equals="proxy_read_timeout",
)


def filler(sentences: int, seed: str) -> list[str]:
    pick = random.Random(seed).choice
    return [f"The {pick(_ADJECTIVES)} {pick(_NOUNS)} {pick(_VERBS)} near the {pick(_NOUNS)}." for _ in range(sentences)]


def order(number: int, prefix_sentences: int = 0) -> GateCase:
    """A call for a tool. Each number asks for another order, so a reply that reaches the wrong request is seen."""
    order_id = f"A{1000 + number}"
    system = " ".join(["You work at a help desk. Use tools to answer.", *filler(prefix_sentences, "prefix")])
    return GateCase(
        "order",
        f"Use the get_order tool to look up order {order_id}, then tell me its tracking code.",
        earlier=[EarlierMessage("system", system)],
        tool=Tool("get_order", {"order_id": order_id}, "Returns an order's status and tracking code."),
    )


def needle(tokens: int, attempt: int, sentences: int) -> GateCase:
    """A code hidden in filler. Each attempt has its own code, at its own depth."""
    seed = f"needle {tokens} {attempt}"
    code = str(random.Random(seed).randrange(100_000, 1_000_000))
    text = filler(sentences, seed)
    depth = NEEDLE_DEPTHS[attempt % len(NEEDLE_DEPTHS)]
    text.insert(round(sentences * depth), f"The vault code is {code}.")
    return GateCase("needle", " ".join(text) + "\n\nWhat is the vault code? Reply with the code only.", contains=code)


def load(seed: str, sentences: int) -> str:
    """A prompt for load. It is unique from its first token, so a prefix cache has only the chat template to reuse."""
    label = random.Random(seed).randrange(10**11, 10**12)
    return f"{label}. {' '.join(filler(sentences, seed))}\n\nDescribe this landscape at length."
