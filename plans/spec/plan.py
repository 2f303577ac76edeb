"""What a plan may say. docs/reference/plans.md describes each key."""

from __future__ import annotations

import difflib
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from markertrace.analyzers.verdicts import sets
from markertrace.bundles import layout
from markertrace.errors import MarkertraceError
from markertrace.plans.qualification.settings import CheckSettings
from markertrace.plans.spec import saved_request, tomlfiles
from markertrace.plans.spec.settings import MAX_SWEEP_REQUESTS, MAX_SWEEP_ROWS, Count, RequestSettings, Sweep
from markertrace.text import shorten

DIGEST = re.compile(r"sha256:[0-9a-f]{64}")

Name = Annotated[
    str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9_-]{0,47}\Z", extra={"form": "up to 48 of a-z, A-Z, 0-9, - and _"})
]
ImageDigest = Annotated[
    str, Meta(pattern=rf"\A(\S+@)?{DIGEST.pattern}\Z", extra={"form": "a sha256: digest, not a tag"})
]
Text = Annotated[str, Meta(min_length=1)]
Seconds = Annotated[float, Meta(gt=0, le=7 * 86400)]

#: For keys that people will try, and that no table has.
_AT_RUN_TIME = "That is no part of a plan: give it to `markertrace run`"
_ADVICE = {
    **dict.fromkeys(("endpoint", "url", "base_url"), f"{_AT_RUN_TIME} as --endpoint"),
    **dict.fromkeys(("api_key", "key"), f"{_AT_RUN_TIME} in MARKERTRACE_API_KEY"),
    "model": f"{_AT_RUN_TIME} as --model",
    "logs": f"{_AT_RUN_TIME} as --logs",
    "swap": "A site's commands go in a file of their own: give it to `markertrace run` as --swap",
    **dict.fromkeys(("n", "stream", "tools"), 'It goes in a saved body, which a case names: request = "ticket.json"'),
    tomlfiles.A_LIST: "A list of a request's settings goes under [sweep]",
    "sweep.budget": "Its name is `thinking_token_budget`",
    "constants.budget": "Its name is `thinking_token_budget`",
    "sweep.seeds": "It counts the seeds. To list them, write seed = [4, 17]",
    "sweep.seed": "To count the seeds, write seeds = 20",
    "retries": "A request is never retried. Remove it",
}

#: Members of a request that the checks set themselves, and the keys of [checks.thinking] that decide them.
_SET_BY_CHECKS = {
    "max_tokens": "answer_tokens and headroom_tokens",
    "thinking_token_budget": "budget",
    "reasoning_effort": "reasoning_effort",
    "enable_thinking": "enable_thinking",
}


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
    """One request of a diagnostic plan. It has one of `prompt`, `messages` and `request`."""

    name: Name
    prompt: Text | None = None
    messages: list[dict[str, Any]] | None = None
    #: A saved body: its JSON, or the path of its file. `load_plan` puts the file's JSON in place of a path.
    request: Text | None = None
    answer: Text | None = None
    only_if: Literal["previous_closed_itself"] | None = None
    expect: Literal["forced", "sampled"] | None = None
    settings: RequestSettings = RequestSettings()

    def __post_init__(self) -> None:
        given = [key for key in ("prompt", "messages", "request") if getattr(self, key) is not None]
        if not given:
            raise ValueError("`prompt` is missing. Add it, or else `messages` or `request`")
        if len(given) > 1:
            raise ValueError(f"it has both `{given[0]}` and `{given[1]}`. Keep one")
        if not self.request_path:
            saved_request.validate(self.own_body())

    @property
    def request_path(self) -> str | None:
        return self.request if self.request and not self.request.lstrip().startswith("{") else None

    def own_body(self) -> dict[str, Any]:
        """Its request, before any of the plan's settings."""
        if self.request:
            return saved_request.parse(self.request)
        if self.messages is not None:
            return {"messages": self.messages}
        return {"messages": [{"role": "user", "content": self.prompt}]}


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
    sweep: Sweep | None = None
    #: In place of cases. docs/reference/qualify.md describes them.
    checks: CheckSettings | None = None

    def __post_init__(self) -> None:
        if self.checks:
            self._validate_checks(self.checks)
        else:
            self._validate_cases()
        if self.sweep:
            self._validate_sweep_size(self.sweep)
            self._validate_swept_cases(self.sweep)
        _validate_rules(self.rules)

    @property
    def request_count(self) -> int:
        """How many requests its cases make, if none is skipped."""
        sweep = self.sweep or Sweep()
        return len(self.cases) * sweep.setting_count * sweep.seed_count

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

    def _validate_sweep_size(self, sweep: Sweep) -> None:
        factors = f"{len(self.cases):,} x {sweep.setting_count:,} x {sweep.seed_count:,}"
        size = f"the sweep has {self.request_count:,} requests (cases x settings x seeds: {factors})"
        if self.request_count > MAX_SWEEP_REQUESTS:
            raise ValueError(f"{size}, and one run takes at most {MAX_SWEEP_REQUESTS:,}. Sweep less, or split the plan")
        if len(self.cases) * sweep.setting_count > MAX_SWEEP_ROWS:
            raise ValueError(f"{size}, and cases x settings may be at most {MAX_SWEEP_ROWS}. Shorten its lists")
        if self.request_count > self.limits.requests:
            raise ValueError(f"limits.requests is {self.limits.requests}, and {size}. Raise it, or sweep less")

    def _validate_swept_cases(self, sweep: Sweep) -> None:
        varied = sweep.varied_members()
        for index, case in enumerate(self.cases):
            if case.only_if:
                raise ValueError(f"cases[{index}].only_if: in a sweep, no case waits for another. Remove it")
            if both := varied.intersection(case.settings.members()):
                raise ValueError(f"cases[{index}].settings has `{min(both)}`, which the sweep varies. Remove one")

    def _validate_checks(self, checks: CheckSettings) -> None:
        if self.sweep:
            raise ValueError("a sweep runs cases, and this plan has checks. Remove [sweep]")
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
    #: The files that its cases name, as a lock hashes them and a bundle holds them, by the case's name.
    saved_requests: Mapping[str, bytes] = field(default_factory=dict)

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
    plan = parse_plan(content, path)
    saved = {
        case.name: saved_request.read(_file_of(case.name, case.request_path, path), path.parent)
        for case in plan.cases
        if case.request_path
    }
    cases = [replace(case, request=saved[case.name].decode()) if case.name in saved else case for case in plan.cases]
    plan = replace(plan, cases=cases)
    _require_few_enough_choices(plan, path)
    return PlanFile(plan, path, content, is_shipped, saved)


def _require_few_enough_choices(plan: Plan, path: Path) -> None:
    """A receipt has an entry for each choice, and `n` is known only once the saved requests are read."""
    if plan.sweep is None:
        return
    per_case = (case.own_body().get("n") or 1 for case in plan.cases)
    choices = sum(per_case) * plan.sweep.setting_count * plan.sweep.seed_count
    if choices > MAX_SWEEP_REQUESTS:
        raise MarkertraceError(
            f"{path}: with each request's `n`, the sweep has {choices:,} choices, and one run takes at most "
            f"{MAX_SWEEP_REQUESTS:,}. Sweep less, or split the plan."
        )


def _file_of(case_name: str, request_path: str, plan_path: Path) -> str:
    """A bundle's own plan.toml reads the copy that is enclosed with it."""
    is_in_a_bundle = plan_path.name == layout.PLAN and plan_path.with_name(layout.JOURNAL).exists()
    return layout.saved_request_name(case_name) if is_in_a_bundle else request_path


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
    """It reads no other file, so a case's `request` may still be a path."""
    return tomlfiles.parse(content, Plan, source, _ADVICE)
