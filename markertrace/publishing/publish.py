"""Writes a public copy of a bundle, or nothing.

1. Each file is made public by its role (`files.py`). Only private values change.
2. The receipts and the README are written again from the public files, and must state the same results.
3. No known value may be left, and the text of people and servers must hold nothing like a secret (`suspects.py`).
"""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from markertrace.bundles.layout import OUTCOME, PUBLIC_LEDGER, README, REPRODUCTION, SUMS, Label, Role
from markertrace.bundles.manifest import Analysis, SealedFile, encode, read_document
from markertrace.bundles.replay import Replay, Verdicts, receipt_of, sealed_verdicts, verdicts_in
from markertrace.bundles.seal import seal
from markertrace.bundles.verify import Bundle
from markertrace.errors import MarkertraceError, Refused
from markertrace.files import new_folder, require_new, sha256_of
from markertrace.plans.run.outcome import RunOutcome
from markertrace.plans.run.readme import readme
from markertrace.publishing.files import PublicFiles
from markertrace.publishing.messages import SHOWN_CHARACTERS, place_of, refusal, warnings
from markertrace.publishing.suspects import Suspect
from markertrace.text import shorten

TOKEN_WARNING = (
    "Token ids still spell the text: with the tokenizer, anyone can read each prompt and reply, redacted words too. "
    "So do any logprobs. --drop-prompts takes the prompts out."
)
QUOTE_WARNING = (
    "The prompts are dropped: their text is labels, and their token ids are filler. "
    "A reply, an error message or a review may still quote one, and a reply's token ids still spell it."
)
_WHY_WITHHELD: dict[str, str] = {
    Role.SITE: "it says where the run took place",
    Role.SWAP: "it holds the site's own commands",
    Role.SERVER_LOG: "a server can print anything",
}
_NOTICE = f"""
## This is a public copy

Labels such as `anon-host-1` stand for private values. `{PUBLIC_LEDGER}` ties each file to its original's hash, and says
what changed or was withheld. The receipts were written again from these files, and have the original's results.
A file that the ledger does not list was added afterwards, as it was.

"""


class PublishedFile(msgspec.Struct):
    path: str
    original_sha256: str
    sha256: str | None  # None if it was withheld
    changes: list[str]


class PublicLedger(msgspec.Struct, tag_field="schema", tag="markertrace-publication/1"):
    """ledger.json, which ties a public copy to its original."""

    original_sums_sha256: str
    warning: str
    files: list[PublishedFile]
    prompts_dropped: bool = False


class Publication(NamedTuple):
    ledger: PublicLedger
    #: Lines about what may still be private in the copy.
    warnings: list[str]


def publish(
    bundle: Bundle,
    out: Path,
    *,
    secrets: Sequence[str] = (),
    withhold: Collection[str] = (),
    allowed: Sequence[str] = (),
    drop_prompts: bool = False,
) -> Publication:
    """`allowed` has the beginnings of words that look like secrets, and are none."""
    _check_call(bundle, out, withhold, allowed)
    public = PublicFiles(bundle, secrets, drop_prompts)
    warning = QUOTE_WARNING if drop_prompts else TOKEN_WARNING
    ledger = PublicLedger(sha256_of(bundle.folder / SUMS), warning, [], drop_prompts)
    with new_folder(out) as draft:
        ledger.files = [_write_file(bundle, file, public, withhold, draft) for file in bundle.files]
        suspects = public.values.suspects.secrets(draft.parent)
        if hits := [suspect for suspect in suspects if not suspect.value.startswith(tuple(allowed))]:
            raise refusal(bundle, hits, _needed_files(bundle))
        analyses = [_repeat(bundle, analysis, public, draft) for analysis in bundle.analyses]
        if bundle.with_role(Role.README):
            text = readme(read_document(draft, OUTCOME, RunOutcome), analyses, (draft / REPRODUCTION).exists())
            (draft / README).write_bytes(f"{text}{_NOTICE}{warning}\n".encode())
        roles: dict[str, str] = {PUBLIC_LEDGER: Role.PUBLIC_LEDGER}
        for original, published in zip(bundle.files, ledger.files, strict=True):
            if (draft / published.path).exists():
                published.sha256 = sha256_of(draft / published.path)
                roles[published.path] = original.role
        (draft / PUBLIC_LEDGER).write_bytes(encode(ledger))
        seal(draft, roles, [*bundle.labels, Label.PUBLIC], analyses)
    return Publication(ledger, list(warnings(bundle, public.values, secrets)))


def require_no_secret(bundle: Bundle, file: Path, role: str, content: bytes) -> None:
    """For a file that is to be added to a public copy as it is."""
    public = PublicFiles(bundle)
    public.content(str(file), role, content)
    with tempfile.TemporaryDirectory(prefix="markertrace-") as scratch:
        found = public.values.suspects.secrets(Path(scratch))
    if public.values.labels.survivor(content.decode(errors="replace")):
        found.append(Suspect(str(file), "", "a key from your environment"))
    if found:
        raise Refused(
            f"{bundle.folder} is a public copy, and {place_of(content, found[0])} seems to hold {found[0].kind}. "
            "Take it out, or add the file to the original and publish again with --redact."
        )


def _check_call(bundle: Bundle, out: Path, withhold: Collection[str], allowed: Sequence[str]) -> None:
    require_new(out)
    if any(len(beginning) < SHOWN_CHARACTERS for beginning in allowed):
        raise MarkertraceError(
            f"--allow needs at least the first {SHOWN_CHARACTERS} characters of the word. Give more."
        )
    if Label.PUBLIC in bundle.labels:
        raise Refused(f"{bundle.folder} is a public copy already. Publish the original again instead.")
    if out.resolve().is_relative_to(bundle.folder.resolve()):
        raise MarkertraceError(f"{out} is inside the bundle, which would no longer verify. Choose a place outside it.")
    if absent := set(withhold).difference(file.path for file in bundle.files):
        raise MarkertraceError(f"{bundle.folder} has no file {min(absent)} to withhold. Name it as {SUMS} does.")
    if needed := _needed_files(bundle).intersection(withhold):
        raise MarkertraceError(f"{min(needed)} cannot be withheld: the results rest on it. Use --redact instead.")


def _needed_files(bundle: Bundle) -> set[str]:
    return {README, OUTCOME}.union(*(analysis.files for analysis in bundle.analyses))


def _write_file(
    bundle: Bundle, file: SealedFile, public: PublicFiles, withhold: Collection[str], draft: Path
) -> PublishedFile:
    values = public.values
    values.file = file.path
    published = PublishedFile(values.file_name(file.path), file.sha256, None, [])
    if file.role == Role.README or any(file.path == analysis.receipt for analysis in bundle.analyses):
        return replace(published, changes=["written again from the public files, with the same results"])
    content = bundle.read(file.path)
    if why := _why_withheld(file, content, withhold, drops_prompts=values.filler is not None):
        return replace(published, changes=[f"withheld: {why}"])
    values.labels.used.clear()
    public_content = public.content(file.path, file.role, content)
    if public_content != content:
        published.changes = [f"{kind} labels: {count}" for kind, count in sorted(values.labels.used.items())]
        published.changes = published.changes or ["written again, with the same values"]
    if value := values.labels.survivor(f"{published.path}\n{public_content.decode(errors='replace')}"):
        raise Refused(
            f"{place_of(content, Suspect(file.path, value, ''))} has `{shorten(value, 40)}` in a field that states a "
            "result or holds the file together, so no label can replace it. Nothing was published. "
            "If it is a --redact text, give a longer one."
        )
    (draft / published.path).parent.mkdir(parents=True, exist_ok=True)
    (draft / published.path).write_bytes(public_content)
    return published


def _why_withheld(file: SealedFile, content: bytes, withhold: Collection[str], drops_prompts: bool) -> str | None:
    if file.path in withhold:
        return "the publisher chose to, and only its name and hash are kept"
    if drops_prompts and file.role == Role.REPRODUCTION:
        return "it is of no use without its prompt"
    if b"\0" in content or (file.role == Role.REVIEW and content.decode(errors="replace").encode() != content):
        return "it is not UTF-8 text, so it cannot be searched"
    return _WHY_WITHHELD.get(file.role)


def _repeat(bundle: Bundle, original: Analysis, public: PublicFiles, draft: Path) -> Analysis:
    """Writes the public receipt, and returns the analysis under the files' public names."""
    rename = public.values.file_name
    analysis = replace(
        original, responses=list(map(rename, original.responses)), requests=list(map(rename, original.requests))
    )
    receipt = receipt_of(draft, analysis)
    replay = Replay(analysis, sealed_verdicts(bundle, original), verdicts_in(receipt))
    if not replay.matches:
        raise Refused(
            f"The public copy does not replay: {analysis.receipt} was {replay.difference}. Nothing was published. "
            "Check the original with `bundle replay`, and that the analyzer needs no --redact text."
        )
    # Findings are not frozen, so an older analyzer may have sealed others.
    findings = _findings(replay.repeated)
    if findings != _findings(replay.sealed) and findings != _findings(verdicts_in(receipt_of(bundle.folder, original))):
        raise Refused(
            f"The public copy would have other findings than {analysis.receipt}, as they rest on text that it hides. "
            "Nothing was published. Try it with fewer --redact texts, or without --drop-prompts."
        )
    (draft / analysis.receipt).parent.mkdir(exist_ok=True)
    (draft / analysis.receipt).write_bytes(receipt)
    return analysis


def _findings(verdicts: Verdicts) -> list[list[tuple[str, int | None]]]:
    return [[(finding.code, finding.index) for finding in entry.findings] for entry in verdicts.requests]
