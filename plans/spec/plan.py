"""What a plan may say. docs/plans.md describes each key."""

from __future__ import annotations

import difflib
import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from markertrace.analyzers.verdicts import sets
from markertrace.errors import MarkertraceError
from markertrace.plans.qualification.settings import CheckSettings
from markertrace.plans.spec import tomlfiles
from markertrace.text import shorten

DIGEST = re.compile(r"sha256:[0-9a-f]{64}")

Name = Annotated[
    str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9_-]{0,47}\Z", extra={"form": "up to 48 of a-z, A-Z, 0-9, - and _"})
]
ImageDigest = Annotated[
    str, Meta(pattern=rf"\A(\S+@)?{DIGEST.pattern}\Z", extra={"form": "a sha256: digest, not a tag"})
]
Text = Annotated[str, Meta(min_length=1)]
Count = Annotated[int, Meta(ge=1, le=1_000_000)]
Seconds = Annotated[float, Meta(gt=0, le=7 * 86400)]

#: For keys that people will try, and that no table has.
_AT_RUN_TIME = "That is no part of a plan: give it to `markertrace run`"
_ADVICE = {
    **dict.fromkeys(("endpoint", "url", "base_url"), f"{_AT_RUN_TIME} as --endpoint"),
    **dict.fromkeys(("api_key", "key"), f"{_AT_RUN_TIME} in MARKERTRACE_API_KEY"),
    "model": f"{_AT_RUN_TIME} as --model",
    "logs": f"{_AT_RUN_TIME} as --logs",
    "swap": "A site's commands go in a file of their own: give it to `markertrace run` as --swap",
    "retries": "A request is never retried. Remove it",
}

#: Members of a request that the checks set themselves, and the keys of [checks.thinking] that decide them.
_SET_BY_CHECKS = {
    "max_tokens": "answer_tokens and headroom_tokens",
    "thinking_token_budget": "budget",
    "reasoning_effort": "reasoning_effort",
    "enable_thinking": "enable_thinking",
}


class RequestSettings(Struct, frozen=True, omit_defaults=True):
    """Members of the request. They are named, because vLLM ignores a misspelt one without a word."""

    thinking_token_budget: Annotated[int, Meta(ge=0)] | None = None
    max_tokens: Count | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: int | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: int | None = None
    stop: list[str] | None = None
    stop_token_ids: list[int] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    return_token_ids: Literal[True] | None = None
    include_reasoning: Literal[True] | None = None
    #: Any other member, sent as it is.
    extra: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if "thinking_token_budget" in (self.chat_template_kwargs or {}):
            raise ValueError("vLLM ignores thinking_token_budget in chat_template_kwargs. Move it up one level")
        reserved = {"model", "messages", "stream", "n", *self.__struct_fields__}
        if taken := reserved.intersection(self.extra or {}):
            raise ValueError(f"`{min(taken)}` cannot go under extra: the plan or the runner sets it. Take it out")
        try:
            json.dumps([self.extra, self.chat_template_kwargs], allow_nan=False)
        except (TypeError, ValueError):
            raise ValueError("a date, nan or inf cannot be sent as JSON. Put it in quotes") from None

    def members(self) -> dict[str, Any]:
        """What was set, as it goes into the request's JSON."""
        named: dict[str, Any] = msgspec.to_builtins(self)
        extra: dict[str, Any] = named.pop("extra", {})
        return named | extra


class CandidateSpec(Struct, frozen=True):
    """What the plan fixes about the server. What it leaves out is recorded, and not checked."""

    image: ImageDigest | None = None
    patches: list[str] = []
    revision: Text | None = None
    tp: Count | None = None
    dcp: Count | None = None
    drafts: Annotated[int, Meta(ge=0, le=1000)] | None = None

    @property
    def digest(self) -> str | None:
        return self.image.rpartition("@")[2] if self.image else None


class Preconditions(Struct, frozen=True):
    """The `[gates]` table: what must hold before anything is sent."""

    #: "none" lets the plan run on a server that is not traced.
    selftest: Literal["cuda", "any", "none"] = "cuda"
    idle: bool = True


class Limits(Struct, frozen=True):
    requests: Count
    concurrency: Count = 1
    request_s: Seconds = 120
    window_s: Seconds = 300
    trace_s: Seconds = 15
    startup_s: Seconds = 900
    restore_s: Seconds = 1200


class PlanCase(Struct, frozen=True):
    """One request of a diagnostic plan."""

    name: Name
    prompt: Text
    answer: Text | None = None
    only_if: Literal["previous_closed_itself"] | None = None
    expect: Literal["forced", "sampled"] | None = None
    settings: RequestSettings = RequestSettings()


class Plan(Struct, frozen=True, kw_only=True):
    schema: Literal["markertrace-plan/1"] = "markertrace-plan/1"
    name: Name
    question: Text
    #: Which close of each response the question is about: 2 for the second. Without it, all of them.
    close: Count | None = None
    purpose: Literal["diagnostic", "qualification"] = "diagnostic"
    rules: str = "stop-aware/1"
    constants: RequestSettings = RequestSettings()
    candidate: CandidateSpec = CandidateSpec()
    gates: Preconditions = Preconditions()
    limits: Limits
    cases: list[PlanCase] = []
    #: In place of cases. docs/qualify.md describes them.
    checks: CheckSettings | None = None

    def __post_init__(self) -> None:
        if self.checks:
            self._validate_checks(self.checks)
        else:
            self._validate_cases()
        _validate_rules(self.rules)

    def _validate_cases(self) -> None:
        names = [case.name for case in self.cases]
        if not names:
            raise ValueError("the plan has nothing to send. Add a [[cases]] table with a name and a prompt")
        if repeated := [name for index, name in enumerate(names) if name in names[:index]]:
            raise ValueError(f"two cases are named `{repeated[0]}`. Rename one")
        if len(names) > self.limits.requests:
            raise ValueError(f"limits.requests is {self.limits.requests}, and there are {len(names)} cases. Raise it")
        if self.cases[0].only_if:
            raise ValueError("cases[0].only_if: the first case has no previous one. Remove it")
        if self.gates.selftest == "none":
            raise ValueError('gates.selftest: cases are judged from a trace. Set it to "cuda" or "any"')

    def _validate_checks(self, checks: CheckSettings) -> None:
        if self.cases:
            raise ValueError("a plan has cases or checks, not both. A check of your own is [[checks.quality.cases]]")
        for key, limit, needed in (
            ("requests", self.limits.requests, checks.requests),
            ("concurrency", self.limits.concurrency, checks.concurrency),
        ):
            if limit < needed:
                raise ValueError(f"limits.{key} is {limit}, and these checks need {needed}. Raise it")
        given = self.constants.members() | (self.constants.chat_template_kwargs or {})
        for key, instead in _SET_BY_CHECKS.items():
            if key in given:
                raise ValueError(f"constants: the checks set {key} themselves. Give {instead} under [checks.thinking]")


def _validate_rules(name: str) -> None:
    try:
        versioned = sets.resolve(name).name
    except MarkertraceError as error:
        nearest = difflib.get_close_matches(name, [sets.STOP_AWARE_1.name, sets.EXACT_1.name], n=1)
        hint = f" Did you mean `{nearest[0]}`?" if nearest else ""
        raise ValueError(f"rules: {error}{hint}") from None
    if versioned != name:
        raise ValueError(f"rules: `{name}` could mean another version later. Did you mean `{versioned}`?")


@dataclass(frozen=True)
class PlanFile:
    plan: Plan
    path: Path
    content: bytes
    shipped: bool

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    @property
    def lock_path(self) -> Path:
        """Beside the plan; for a shipped one, in the current folder."""
        return Path(self.path.name if self.shipped else self.path).with_suffix(".lock")


def shipped_plans() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parents[1].glob("*.toml"))}


def load_plan(name_or_path: str | Path) -> PlanFile:
    shipped = shipped_plans()
    path = Path(name_or_path)
    is_shipped = str(name_or_path) in shipped
    if is_shipped:
        path = shipped[str(name_or_path)]
    elif not path.exists():
        advice = tomlfiles.suggestion(path.stem, shipped)
        raise MarkertraceError(f"There is no file or shipped plan named {shorten(str(name_or_path))}. {advice}")
    content = tomlfiles.read_bytes(path)
    return PlanFile(parse_plan(content, path), path, content, is_shipped)


def load_chosen_plan(name_or_path: str) -> PlanFile:
    """As `load_plan`, for a name that someone typed, who may have meant their edited copy."""
    file = load_plan(name_or_path)
    copy = Path(file.path.name)
    if file.shipped and copy.is_file() and tomlfiles.read_bytes(copy) != file.content:
        raise MarkertraceError(
            f"./{copy} differs from the shipped plan {name_or_path}. Give {copy} to use it, or rename it."
        )
    return file


def parse_plan(content: bytes, source: object) -> Plan:
    return tomlfiles.parse(content, Plan, source, _ADVICE)
