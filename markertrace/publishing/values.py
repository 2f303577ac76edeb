"""Makes JSON values public: our own by the marks on their types, and other people's text by its known values."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import Any

from msgspec import inspect

from markertrace import strict_json
from markertrace.bundles.layout import FOLDERS_NAMED_BY_PEOPLE, RESPONSES
from markertrace.bundles.seal import plain_name
from markertrace.privacy import MARK_KEY, Mark
from markertrace.publishing.labels import Labels
from markertrace.publishing.prompts import Filler, without_prompts
from markertrace.publishing.suspects import Suspects

#: Members of the API whose whole value is private, and the kind of each one's label.
_PRIVATE_MEMBERS = {"user": "user", "safety_identifier": "user", "cache_salt": "secret"}
_PRIVATE_MEMBERS |= dict.fromkeys(("id", "request_id"), "request")
_PRIVATE_MEMBERS |= dict.fromkeys(("system_fingerprint", "call_id", "tool_call_id", "item_id"), "id")
_PRIVATE_MEMBERS |= dict.fromkeys(("remote_engine_id", "remote_request_id", "prompt_cache_key"), "id")
_PRIVATE_MEMBERS |= {"remote_host": "host"}
#: Members whose value is a word of the API, or of a plan.
_FIXED_WORDS = {"role", "finish_reason", "object", "expect", "rules"}
_PROMPT_IN_A_REPLY = ("prompt_token_ids", "prompt_text", "prompt_logprobs", "instructions", "tools")

_type_info = functools.cache(inspect.type_info)


class PublicValues:
    """Give it each file twice: once to learn from, and again, after `labels.finish_learning`, for the result."""

    def __init__(self, drop_prompts: bool) -> None:
        self.labels = Labels()
        self.suspects = Suspects()
        self.filler = Filler() if drop_prompts else None
        #: The file that the values are from.
        self.file = ""

    def text(self, text: str, key: str = "") -> str:
        public = self.labels.in_text(text)
        if not self.labels.is_learning:
            self.suspects.add_text(self.file, f'{key}: "{public}"' if key and " " not in public else public)
        return public

    def file_name(self, name: str) -> str:
        folder, _, base_name = name.rpartition("/")
        stem, dot, suffix = base_name.rpartition(".") if "." in base_name else (base_name, "", "")
        public = self.text(stem) if folder in FOLDERS_NAMED_BY_PEOPLE else stem
        return name if public == stem else f"{folder}/{plain_name(public + dot + suffix)}"

    def own(self, value: Any, kind: object) -> Any:
        """A document that we wrote from the type `kind`. It stays JSON, so an older one gains and loses no field."""
        return self._by_type(value, _type_info(kind))

    def foreign(self, value: Any, key: str = "") -> Any:
        """A request, a reply or a plan."""
        if isinstance(value, dict):
            return {self._key(name): self.foreign(member, name) for name, member in value.items()}
        is_a_list_of_ids = isinstance(value, list) and set(map(type, value)) == {int}
        if self.filler and value and key in _PROMPT_IN_A_REPLY and self.file.startswith(f"{RESPONSES}/"):
            self.labels.used["prompt"] += 1
            return self.filler.ids_for(value) if is_a_list_of_ids else None
        if isinstance(value, list):
            return value if is_a_list_of_ids else [self.foreign(member, key) for member in value]
        if not isinstance(value, str) or key in _FIXED_WORDS:
            return value
        if key in _PRIVATE_MEMBERS:
            return self.labels.learn(_PRIVATE_MEMBERS[key], value)
        return self._place(value) if key in ("model", "image", "revision") else self.text(value, key)

    def request(self, value: Any) -> Any:
        """A request, some of its members, or a plan."""
        if self.filler and (emptied := without_prompts(value)) != value:
            self.labels.used["prompt"] += 1
            value = emptied
        return self.foreign(value)

    def json(self, text: str, convert: Callable[[Any], Any]) -> str:
        """The text of what `convert` makes of this JSON. Text that is no JSON is taken as prose."""
        try:
            value = strict_json.loads(text.encode())
        except strict_json.Malformed:
            return "anon-prompt-0" if self.filler and "prompt_token_ids" in text else self.text(text)
        return self.json_text(text, value, convert(value))

    def json_text(self, original: str, value: Any, public: Any) -> str:
        if self.labels.is_learning or public == value:
            return original
        is_indented = "\n" in original.strip()
        return json.dumps(public, indent=2) + "\n" if is_indented else json.dumps(public, separators=(",", ":"))

    def _key(self, name: str) -> str:
        public = self.labels.in_text(name, plain_words=False)
        if not self.labels.is_learning:
            self.suspects.add_text(self.file, public)
        return public

    def _place(self, name: str) -> str:
        for part in name.removesuffix(")").split(" ("):  # a served model may be `name (weights)`
            first, slash, _ = part.partition("/")
            if part.startswith("/") or "://" in part:
                self.labels.learn("path", part)
            elif slash and first.strip(".") and ("." in first or ":" in first):
                self.labels.learn("host", first)
        self.suspects.trust_hashes(name)
        self.suspects.trust_name(name)
        return self.text(name)

    def _by_type(self, value: Any, info: inspect.Type | None) -> Any:
        if isinstance(info, inspect.UnionType):
            info = next((each for each in info.types if _may_be(value, each)), None)
        if isinstance(info, inspect.Metadata):
            mark = (info.extra or {}).get(MARK_KEY)
            return self._marked(value, mark) if mark else self._by_type(value, info.type)
        if isinstance(value, list):
            return [self._by_type(member, getattr(info, "item_type", None)) for member in value]
        if isinstance(value, dict) and isinstance(info, inspect.DictType):
            members = value.items()
            return {self._by_type(name, info.key_type): self._by_type(each, info.value_type) for name, each in members}
        if isinstance(value, dict):
            types = {field.encode_name: field.type for field in getattr(info, "fields", ())}
            return {name: self._by_type(member, types.get(name)) for name, member in value.items()}
        if isinstance(value, str):
            self.suspects.trust_hashes(value)
        return value

    def _marked(self, value: Any, mark: Mark) -> Any:
        if mark == Mark.REQUEST_MEMBERS:
            return self.request(value)
        if type(value) not in (str, int):
            return value
        match mark:
            case Mark.PROSE:
                return self.text(str(value))
            case Mark.PLACE:
                return self._place(str(value))
            case Mark.FILE_NAME:
                return self.file_name(str(value))
            case Mark.COMMAND_OUTPUT:  # it can be anything, such as "passed", so it is not looked for elsewhere
                return self.labels.label(mark, str(value))
        return self.labels.learn(mark, str(value))


def _may_be(value: Any, info: inspect.Type) -> bool:
    """Our unions are of tagged structs, or of one type and None."""
    if isinstance(info, inspect.StructType) and info.tag_field and isinstance(value, dict):
        return bool(value.get(info.tag_field) == info.tag)
    return not isinstance(info, inspect.NoneType)
