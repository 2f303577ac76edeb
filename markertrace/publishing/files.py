"""Makes each of a bundle's files public, in the way that its role calls for."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import tomli_w

from markertrace import strict_json
from markertrace.bundles.layout import SUMS, Role
from markertrace.bundles.manifest import read_document
from markertrace.bundles.verify import Bundle
from markertrace.plans.recording.events import Event
from markertrace.plans.spec.plan import parse_plan
from markertrace.plans.spec.site import Site
from markertrace.publishing.logs import PublicLogs
from markertrace.publishing.shapes import DOCUMENT_TYPES
from markertrace.publishing.values import PublicValues

_SECRET_VARIABLE = re.compile(r"(?:KEY|TOKEN|SECRET|PASSWORD)$")
#: It is not short, and it is no model's token, such as </think>.
_SECRET_VALUE = re.compile(r"[^<\[].{7}")
_EVENT_DATA = re.compile(r"(?m)^(data: ?)(.*?)(?=\r?$)")
#: A stream spreads each of these over its events.
_STREAMED_MEMBERS = {"content", "reasoning", "reasoning_content", "refusal", "arguments", "text", "delta"}


class PublicFiles:
    def __init__(self, bundle: Bundle, secrets: Sequence[str] = (), drop_prompts: bool = False) -> None:
        """Reads the whole bundle first, as what a later file shows to be private must also go from an earlier one."""
        self.values = PublicValues(drop_prompts)
        self._logs = PublicLogs(self.values)
        labels = self.values.labels
        for secret in secrets:
            labels.redact(secret)
        for name, value in sorted(os.environ.items()):
            if _SECRET_VARIABLE.search(name) and _SECRET_VALUE.match(value):
                labels.learn("secret", value)
        self._trust_the_seal(bundle.read(SUMS))
        receipts = {analysis.receipt for analysis in bundle.analyses}
        # The journal names the responses, and the logs name the markers.
        for file in sorted(bundle.files, key=lambda file: (file.role != Role.JOURNAL, file.role != Role.TRACE_LOG)):
            if file.role == Role.SITE:
                self._learn_site(read_document(bundle.folder, file.path, Site))
            elif file.role not in (Role.REVIEW, Role.SERVER_LOG, Role.SWAP) and file.path not in receipts:
                self.content(file.path, file.role, bundle.read(file.path))
        labels.finish_learning()

    def content(self, name: str, role: str, content: bytes) -> bytes:
        values = self.values
        values.file = name
        if role in (Role.TRACE_LOG, Role.STARTUP_LOG):
            return self._logs.log(content)
        text = content.decode(errors="replace")
        if role in DOCUMENT_TYPES:
            public = values.json(text, functools.partial(values.own, kind=DOCUMENT_TYPES[role]))
        elif role == Role.JOURNAL:
            public = "\n".join(values.json(line, self._event) for line in text.split("\n"))
        elif role in (Role.PLAN, Role.REPRODUCTION):
            parse_plan(content, name)  # raises if it is not one
            public = self._plan(content.decode("utf-8-sig"))
        elif role in (Role.REQUEST, Role.SAVED_REQUEST) or name.endswith(".request.json"):
            public = values.json(text, values.request)
        elif role in (Role.RESPONSE, Role.SMOKE):
            public = self._stream(text) if _EVENT_DATA.search(text) else values.json(text, values.foreign)
        else:
            public = values.text(text)
        return public.encode()

    def _trust_the_seal(self, sums: bytes) -> None:
        """A review may quote the hash that SHA256SUMS had before the review was added."""
        so_far = hashlib.sha256()
        for line in sums.splitlines(keepends=True):
            so_far.update(line)
            self.values.suspects.trust_hashes(f"{line[:64].decode()} {so_far.hexdigest()}")

    def _learn_site(self, site: Site) -> None:
        for kind, values in site.private.items():
            for value in values:
                known_kind = kind if kind in ("host", "path", "user") else "id"
                self.values.labels.learn(known_kind, value, even_a_plain_word=True)

    def _event(self, event: Any) -> Any:
        with contextlib.suppress(LookupError, TypeError):
            if event["response_id"]:
                self._logs.learn_response_id(event["response_id"], event["choices"])
        return self.values.own(event, Event)

    def _plan(self, text: str) -> str:
        """It keeps its layout and its comments, unless a value cannot be changed where it is written."""
        public = self.values.request(_read_plan(text))
        for case in public.get("cases", ()):
            if isinstance(case.get("request"), dict):
                case["request"] = json.dumps(case["request"])
        rewritten = tomli_w.dumps(public)
        with contextlib.suppress(ValueError):
            if not self.values.filler and _read_plan(self.values.labels.in_text(text)) == _read_plan(rewritten):
                return self.values.text(text)
        return rewritten

    def _stream(self, text: str) -> str:
        parts = _EVENT_DATA.split(text)  # other text, `data: ` and an event's JSON, by turns
        events = {}
        for index, part in enumerate(parts):
            if index % 3 == 2 and strict_json.is_json(part):
                events[index] = json.loads(part)
            else:
                parts[index] = self.values.json(part, self.values.foreign) if index % 3 == 2 else self.values.text(part)
        self._rejoin_private_values(list(events.values()))
        for index, event in events.items():
            parts[index] = self.values.json_text(parts[index], json.loads(parts[index]), self.values.foreign(event))
        return "".join(parts)

    def _rejoin_private_values(self, events: list[Any]) -> None:
        """Where a private value is spread over several events, the first of them gets that member's whole text."""
        holders = defaultdict(list)
        for event in events:
            for path, holder in _streamed_members(event, ()):
                holders[path].append(holder)
        for (*_, key), group in holders.items():
            pieces = [holder[key] for holder in group]
            if self.values.text("".join(pieces)) != "".join(map(self.values.labels.in_text, pieces)):
                for holder in group:
                    holder[key] = "".join(pieces) if holder is group[0] else ""


def _read_plan(text: str) -> dict[str, Any]:
    """A case's `request` is parsed too, where it is JSON and not the name of a file."""
    plan = tomllib.loads(text)
    for case in plan.get("cases", ()):
        if case.get("request", "").lstrip().startswith("{"):
            case["request"] = json.loads(case["request"])
    return plan


def _streamed_members(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """Each object that holds a piece of text, with a path that is the same for every piece of that text."""
    if isinstance(value, list) and value and not isinstance(value[0], int):
        for member in value:
            yield from _streamed_members(member, path)
    elif isinstance(value, dict):
        here = (*path, str(value.get("index")), str(value.get("item_id")))
        for key, member in value.items():
            if key in _STREAMED_MEMBERS and isinstance(member, str):
                yield (*here, key), value
            else:
                yield from _streamed_members(member, (*here, key))
