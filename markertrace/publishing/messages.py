"""Tells the publisher where something suspect is, and what to do about it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence

from markertrace.bundles.verify import Bundle
from markertrace.errors import Refused
from markertrace.publishing.suspects import Suspect
from markertrace.publishing.values import PublicValues
from markertrace.text import shorten

MAX_LISTED = 20
#: Of what may be a secret, only so much is shown, as a terminal's text may end up in a public log.
SHOWN_CHARACTERS = 4


def refusal(bundle: Bundle, hits: list[Suspect], needed_files: Collection[str]) -> Refused:
    def describe(hit: Suspect) -> str:
        return f"{hit.kind}, `{hit.value[:SHOWN_CHARACTERS]}...` ({len(hit.value):,} characters)"

    lines = [
        f"Nothing was published, as {bundle.folder} may hold secrets. Each is listed where it first stands:",
        *_listing(bundle, hits, describe),
        "For each one, publish again with one of these:",
        "  --redact TEXT     puts a label in its place",
        "  --allow START     lets it stay, if it is no secret; its first characters are enough",
        "  --drop-prompts    if it is in a prompt",
    ]
    if any(hit.file not in needed_files for hit in hits):
        lines.append("  --withhold FILE   leaves out a file that no result rests on, such as a review")
    return Refused("\n".join(lines))


def warnings(bundle: Bundle, values: PublicValues, redacted: Sequence[str]) -> Iterator[str]:
    for number, text in enumerate(redacted, start=1):
        if not values.labels.has_found(text):
            yield f"The --redact text number {number} stands nowhere in the copy as it was given. Check its spelling."
        if others := values.suspects.other_spellings(text):
            yield f"The copy still has other spellings of the --redact text number {number}:"
            yield from _listing(bundle, others, _its_value)
    if addresses := values.suspects.addresses():
        yield "The copy has these addresses and paths. If one is private, publish again with --redact:"
        yield from _listing(bundle, addresses, _its_value)


def place_of(original: bytes, suspect: Suspect) -> str:
    """As `file:line`. A value that is spread over a stream's events has no one line."""
    index = original.find(suspect.value.partition("\n")[0].encode(errors="replace")) if suspect.value else -1
    line = original.count(b"\n", 0, index) + 1
    return suspect.file if index < 0 else f"{suspect.file}:{line}"


def _its_value(suspect: Suspect) -> str:
    return shorten(suspect.value)


def _listing(bundle: Bundle, suspects: list[Suspect], describe: Callable[[Suspect], str]) -> Iterator[str]:
    for suspect in suspects[:MAX_LISTED]:
        yield f"  {place_of(bundle.read(suspect.file), suspect)}: {describe(suspect)}"
    if len(suspects) > MAX_LISTED:
        yield f"  and {len(suspects) - MAX_LISTED} more"
