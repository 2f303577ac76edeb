"""Writes a public copy of a bundle, and only if that copy replays to the same verdicts."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from markertrace.bundles.layout import PUBLIC_LEDGER, README, SUMS, Label, Role
from markertrace.bundles.manifest import Analysis, SealedFile, encode, sha256_of
from markertrace.bundles.publishing.learn import learn_from
from markertrace.bundles.publishing.redact import AnonLabels
from markertrace.bundles.publishing.rewrite import Rewriter
from markertrace.bundles.replay import Replay, receipt_of, sealed_verdicts, verdicts_in
from markertrace.bundles.seal import plain_name, seal
from markertrace.bundles.verify import Bundle
from markertrace.errors import MarkertraceError, Refused
from markertrace.files import require_new, write_new

TOKEN_WARNING = "Token ids still spell the text: with the tokenizer, anyone can read each prompt and reply unlabelled."
_WHY_WITHHELD: dict[str, str] = {
    Role.SITE: "it says where the run took place",
    Role.SWAP: "it holds the site's own commands",
    Role.SERVER_LOG: "a server can print anything",
}
_NOTICE = f"""
## This is a public copy

GPU UUIDs, hosts, addresses, paths, secrets, and process, container and request ids are stable labels here.
The site's commands and their output are withheld. `{PUBLIC_LEDGER}` ties each file to its original's hash and says
what changed. The receipts were written again from these files, and have the original's verdicts.
A file that the ledger does not list was added afterwards, as it was.

{TOKEN_WARNING}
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


@dataclass
class _PublicCopy:
    """One file, as it will be published."""

    original: SealedFile
    name: str
    text: str | None  # None if it is withheld
    changes: list[str]


def publish(bundle: Bundle, out: Path, secrets: Sequence[str] = ()) -> PublicLedger:
    require_new(out)
    if Label.PUBLIC in bundle.labels:
        raise Refused(f"{bundle.folder} is a public copy already. Publish the original again instead.")
    if out.resolve().is_relative_to(bundle.folder.resolve()):
        raise MarkertraceError(f"{out} is inside the bundle, which would no longer verify. Choose a place outside it.")

    rewriter = Rewriter(AnonLabels())
    learn_from(bundle, secrets, rewriter)
    # This first pass only learns: what a later file shows to be private must also go from an earlier one.
    for file in bundle.files:
        _public_copy(rewriter, bundle, file)
    copies = [_public_copy(rewriter, bundle, file) for file in bundle.files]

    with tempfile.TemporaryDirectory(prefix=".publishing-", dir=out.parent) as scratch:
        draft = Path(scratch, "copy")
        _write_files(bundle, copies, draft)
        ledger = _seal_with_ledger(bundle, copies, draft)
        _require_no_survivor(rewriter.labels, draft, copies)
        require_new(out)
        draft.rename(out)
    return ledger


def holds_a_secret(content: bytes) -> bool:
    rewriter = Rewriter(AnonLabels())
    rewriter.file(content.decode(errors="replace"))
    return bool(rewriter.labels.used["secret"])


def _public_copy(rewriter: Rewriter, bundle: Bundle, file: SealedFile) -> _PublicCopy:
    labels = rewriter.labels
    was_added = any(file in later.files for later in bundle.manifests[1:])
    name = _public_name(labels, file.path) if was_added else file.path
    if file.role in _WHY_WITHHELD:
        return _PublicCopy(file, name, None, [f"withheld: {_WHY_WITHHELD[file.role]}"])
    content = bundle.read(file.path)
    text = content.decode(errors="replace")
    if "\0" in text or (file.role == Role.REVIEW and text.encode() != content):
        return _PublicCopy(file, name, None, ["withheld: it is not UTF-8 text, so it cannot be searched"])

    labels.used.clear()
    if file.role in (Role.TRACE_LOG, Role.STARTUP_LOG):
        public = rewriter.log(content)
    else:
        public = rewriter.reproduction(text) if file.role == Role.REPRODUCTION else rewriter.file(text)
    changes = []
    if public.encode() != content:
        changes = [f"{kind} labels: {count}" for kind, count in sorted(labels.used.items())]
    if name == README:
        public += _NOTICE
        changes.append("a notice added")
    return _PublicCopy(file, name, public, changes)


def _public_name(labels: AnonLabels, name: str) -> str:
    """The name of an added file was chosen by a person, so it may be private too."""
    folder, slash, base_name = name.rpartition("/")
    stem, dot, suffix = base_name.rpartition(".")
    return folder + slash + plain_name(labels.text(stem) + dot + labels.text(suffix))


def _write_files(bundle: Bundle, copies: list[_PublicCopy], draft: Path) -> None:
    """The run's receipts come last, as they are made afresh from the public files."""
    analyses = {analysis.receipt: analysis for analysis in bundle.analyses}
    receipts = []
    for copy in copies:
        if copy.text is None:
            continue
        (draft / copy.name).parent.mkdir(parents=True, exist_ok=True)
        if copy.name in analyses:
            receipts.append(copy)
        else:
            write_new(draft / copy.name, copy.text.encode())
    for copy in receipts:
        write_new(draft / copy.name, _public_receipt(bundle, analyses[copy.name], draft))
        copy.changes = ["written again from the public files, with the same verdicts"]


def _public_receipt(bundle: Bundle, analysis: Analysis, draft: Path) -> bytes:
    receipt = receipt_of(draft, analysis)
    replay = Replay(analysis, sealed_verdicts(bundle, analysis), verdicts_in(receipt))
    if not replay.matches:
        raise Refused(
            f"The public copy does not replay: {analysis.receipt} was {replay.difference}. Nothing was published. "
            "Check the original with `bundle replay`, and that the analyzer needs no --redact text."
        )
    return receipt


def _seal_with_ledger(bundle: Bundle, copies: list[_PublicCopy], draft: Path) -> PublicLedger:
    ledger = PublicLedger(sha256_of(bundle.folder / SUMS), TOKEN_WARNING, files=[])
    roles: dict[str, str] = {}
    for copy in copies:
        sha256 = None
        if copy.text is not None:
            sha256 = sha256_of(draft / copy.name)
            roles[copy.name] = copy.original.role
        ledger.files.append(PublishedFile(copy.name, copy.original.sha256, sha256, copy.changes))
    write_new(draft / PUBLIC_LEDGER, encode(ledger))
    roles[PUBLIC_LEDGER] = Role.PUBLIC_LEDGER
    seal(draft, roles, [*bundle.labels, Label.PUBLIC], bundle.analyses)
    return ledger


def _require_no_survivor(labels: AnonLabels, draft: Path, copies: list[_PublicCopy]) -> None:
    for copy in copies:
        text = "" if copy.text is None else (draft / copy.name).read_text(encoding="utf-8")
        if label := labels.survivor(f"{copy.name}\n{text}"):
            raise Refused(
                f"The value of {label} is still in {copy.name}, where it cannot be replaced. Nothing was published. "
                "If it is a --redact text, give a longer one."
            )
