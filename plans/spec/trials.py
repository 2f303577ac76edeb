"""The requests that a plan's cases make, in the order of sending."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from markertrace.plans.spec.plan import Plan, PlanCase
from markertrace.plans.spec.settings import Sweep, members_of

#: A response is judged by its token ids, and vLLM leaves them out unless it includes the reasoning.
_SET_BY_THE_RUNNER = {"return_token_ids": True, "include_reasoning": True}
#: How the note of that begins. It is shown with the result, as the request is then not quite the user's.
REPLACED_MEMBERS = "The plan or the runner replaced these in the request of"


@dataclass(frozen=True)
class Trial:
    """One request: a case, with one setting and one seed of the sweep if there is one."""

    #: Such as `product.2.seed-7`, for the second setting. No case has a dot in its name, so no two are alike.
    name: str
    case: PlanCase
    #: What the sweep sets, by the keys of its table.
    settings: dict[str, Any]


def trials_of(plan: Plan) -> Iterator[Trial]:
    """Seed by seed, so that a sweep that ends early has tried all of its settings about equally often."""
    sweep = plan.sweep or Sweep()
    settings = sweep.settings()
    seeds: list[int | None] = [*sweep.all_seeds()] or [None]
    for seed in seeds:
        for case in plan.cases:
            for number, setting in enumerate(settings, start=1):
                name = f"{case.name}.{number}" if setting else case.name
                if seed is None:
                    yield Trial(name, case, setting)
                else:
                    yield Trial(f"{name}.seed-{seed}", case, setting | {"seed": seed})


def body_of(plan: Plan, trial: Trial, model: str | None = None) -> dict[str, Any]:
    """The case's own body, under the plan's settings, under what the runner must set."""
    own = trial.case.own_body()
    planned = plan.constants.members() | trial.case.settings.members() | members_of(trial.settings)
    if "max_tokens" in planned:
        own.pop("max_completion_tokens", None)  # vLLM would prefer it
    served = {"model": model} if model else {}
    body = served | own | served | planned  # the model comes first, and prevails
    body.setdefault("stream", False)
    return body | _SET_BY_THE_RUNNER


def changes_to_saved_request(plan: Plan, trial: Trial, model: str | None) -> list[str]:
    """The members of its saved body that are not sent as they were saved."""
    sent = body_of(plan, trial, model)
    return [key for key, value in trial.case.own_body().items() if sent.get(key) != value]
