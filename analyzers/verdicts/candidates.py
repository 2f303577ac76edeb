"""The requests that share a name, and what rules one of them out for a response."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import NamedTuple

from markertrace.analyzers.facts.client import Choice
from markertrace.analyzers.facts.native import RequestKey
from markertrace.format.bodies import Settings
from markertrace.format.records import digest_of
from markertrace.format.served import ServedOutput

#: Fields of Known that a request's settings have too, and those that the server's record has.
_PROMPT_TRAITS = ("prompt_length", "prompt_digest")
_OUTPUT_TRAITS = ("length", "digest")


class Known(NamedTuple):
    """What a response shows of its request. None is for what it does not show."""

    prompt_length: int | None
    prompt_digest: str | None
    length: int | None
    least_length: int
    digest: str | None

    @classmethod
    def of(cls, choice: Choice, *, has_failed: bool) -> Known:
        tokens = choice.tokens if choice.has_token_ids and not has_failed and choice.finish_reason else None
        length = None if has_failed else choice.stated.output_tokens
        if tokens is not None:
            length = len(tokens)
        return cls(
            prompt_length=len(choice.prompt) if choice.has_prompt else choice.stated.prompt_tokens,
            prompt_digest=digest_of(choice.prompt) if choice.has_prompt else None,
            length=length,
            least_length=length or len(choice.tokens),
            digest=None if tokens is None else digest_of(tokens),
        )


class Candidate(NamedTuple):
    """A request that the workers traced, or that the server recorded, or both."""

    key: RequestKey | None  # None if only the server recorded it
    settings: Settings | None  # None unless every rank's records are sound
    served: ServedOutput | None

    def may_have_the_prompt(self, known: Known) -> bool:
        if self.settings is None:
            return True
        if known.prompt_digest and self.settings.prompt_digest:
            return known.prompt_digest == self.settings.prompt_digest
        return known.prompt_length in (None, self.settings.prompt_length)

    def is_only_the_prefill(self, known: Known) -> bool:
        """Under disaggregated prefill, two engines get one id, and the first makes one token that nobody sees."""
        return self.settings is not None and self.settings.prefill_only and known.length != 1

    def may_have_the_output(self, known: Known) -> bool:
        if self.settings and self.settings.max_tokens is not None and self.settings.max_tokens < known.least_length:
            return False
        if self.served is None:
            return True
        if known.length not in (None, self.served.length):
            return False
        return known.digest is None or self.served.digest in (None, known.digest)

    def may_be(self, known: Known) -> bool:
        return (
            self.may_have_the_prompt(known) and not self.is_only_the_prefill(known) and self.may_have_the_output(known)
        )


class Crowd:
    """The many candidates under an id that a client sends with every request, filed so that few are looked at."""

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        self._all = candidates
        #: By each trait and its value, which is None where the logs do not show it.
        self._by_trait: dict[tuple[str, object], list[Candidate]] = defaultdict(list)
        for candidate in candidates:
            for trait in _PROMPT_TRAITS:
                self._by_trait[trait, candidate.settings and getattr(candidate.settings, trait)].append(candidate)
            for trait in _OUTPUT_TRAITS:
                self._by_trait[trait, candidate.served and getattr(candidate.served, trait)].append(candidate)

    def few(self, known: Known) -> list[Candidate]:
        """Two that may be this response's are enough to show an ambiguity. Failing those, any two."""
        possible = (candidate for candidate in self._with_the_rarest_trait(known) if candidate.may_be(known))
        return list(islice(possible, 2)) or list(self._all[:2])

    def _with_the_rarest_trait(self, known: Known) -> Iterable[Candidate]:
        options: list[list[Sequence[Candidate]]] = [[self._all]]
        for trait in (*_PROMPT_TRAITS, *_OUTPUT_TRAITS):
            if (value := getattr(known, trait)) is not None:
                options.append([self._by_trait.get((trait, value), ()), self._by_trait.get((trait, None), ())])
        return chain.from_iterable(min(options, key=lambda groups: sum(map(len, groups))))
