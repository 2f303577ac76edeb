"""Writes a public copy of a bundle, and only if that copy replays to the same verdicts."""

from __future__ import annotations

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from markertrace.bundles.manifest import README, SUMS, Entry, encode, read_document, sha256_of
from markertrace.bundles.publishing.redact import Labels
from markertrace.bundles.publishing.rewrite import Relabeller
from markertrace.bundles.replay import Replay, Verdicts, receipt_of, verdicts_in
from markertrace.bundles.seal import plain_name, seal
from markertrace.bundles.verify import Bundle
from markertrace.errors import MarkertraceError, Refused
from markertrace.files import require_new, write_new

LEDGER, PUBLIC = "ledger.json", "public"
TOKEN_WARNING = "Token ids still spell the text: with the tokenizer, anyone can read each prompt and reply unlabelled."
_WITHHELD = {
    "site": "it says where the run took place",
    "swap": "it holds the site's own commands",
    "server-log": "a server can print anything",
}
_HASH_ROLES = ("lock", "build", "attestation", "log", "startup-log", "receipt")
_SECRET_VARIABLE = re.compile(r"(?:KEY|TOKEN|SECRET|PASSWORD)$")
_NOTICE = f"""
## This is a public copy

GPU UUIDs, hosts, addresses, paths, secrets, and process, container and request ids are stable labels here.
The site's commands and their output are withheld. `{LEDGER}` ties each file to its original's hash and says what
changed. The receipts were written again from these files, and have the original's verdicts.
A file that the ledger does not list was added afterwards, as it was.

{TOKEN_WARNING}
"""


class Change(msgspec.Struct):
    path: str
    original_sha256: str
    sha256: str | None
    changes: list[str]


class Ledger(msgspec.Struct, tag_field="schema", tag="markertrace-publication/1"):
    original_sums_sha256: str
    warning: str
    files: list[Change]


class _Private(msgspec.Struct):
    """Of site.json: what the run knew to be private, by kind."""

    private: dict[str, list[str]] = {}


@dataclass
class _Copy:
    original: Entry
    name: str
    text: str | None
    changes: list[str]


def publish(bundle: Bundle, out: Path, secrets: Sequence[str] = ()) -> Ledger:
    require_new(out)
    if PUBLIC in bundle.labels:
        raise Refused(f"{bundle.folder} is a public copy already. Publish the original again instead.")
    if out.resolve().is_relative_to(bundle.folder.resolve()):
        raise MarkertraceError(f"{out} is inside the bundle, which would no longer verify. Choose a place outside it.")
    relabeller = Relabeller(Labels())
    _learn(relabeller, bundle, secrets)
    for _ in ("to learn", "to apply"):
        copies = [_copy(relabeller, bundle, entry) for entry in bundle.files]
    with tempfile.TemporaryDirectory(prefix=".publishing-", dir=out.parent) as scratch:
        draft = Path(scratch, "copy")
        ledger = _write(bundle, copies, draft)
        _require_no_survivor(relabeller.labels, draft, copies)
        require_new(out)
        draft.rename(out)
    return ledger


def holds_a_secret(content: bytes) -> bool:
    relabeller = Relabeller(Labels())
    relabeller.file(content.decode(errors="replace"))
    return bool(relabeller.labels.used["secret"])


def _learn(relabeller: Relabeller, bundle: Bundle, secrets: Sequence[str]) -> None:
    labels = relabeller.labels
    for secret in secrets:
        labels.label("secret", secret, everywhere=True)
    for name, value in sorted(os.environ.items()):
        if _SECRET_VARIABLE.search(name) and len(value) >= 8:
            labels.learn("secret", value)
    labels.hashes |= {entry.sha256 for entry in bundle.files}
    for entry in bundle.files:
        if entry.role in _HASH_ROLES:
            labels.hashes.update(re.findall(r'"([0-9a-f]{64}|[0-9a-f]{32})"', _unbroken(bundle.read(entry.path))))
        elif entry.role == "site":
            for kind, values in read_document(bundle.folder, entry.path, _Private).private.items():
                for value in values:
                    labels.learn(kind if kind in ("host", "path", "user") else "id", value)
        elif entry.role == "journal":
            _learn_requests(relabeller, bundle.read(entry.path))


def _unbroken(content: bytes) -> str:
    """With continued records joined, so that a hash which was cut between two lines is whole."""
    by_process: dict[bytes, bytes] = {}
    for line in content.splitlines():
        if line.startswith(b"MARKERTRACE/") and len(fields := line.rpartition(b" ")[0].split(b" ", 7)) == 8:
            by_process[fields[1]] = by_process.get(fields[1], b"") + fields[7]
    return b"\n".join(by_process.values() or [content]).decode(errors="replace")


def _learn_requests(relabeller: Relabeller, journal: bytes) -> None:
    for line in journal.splitlines():
        with contextlib.suppress(ValueError, AttributeError, RecursionError):
            event = json.loads(line)
            if isinstance(name := event.get("response_id"), str) and name:
                relabeller.learn_request(name)
            if isinstance(name := event.get("request_id"), str):
                relabeller.labels.learn("sent-id", name)


def _copy(relabeller: Relabeller, bundle: Bundle, entry: Entry) -> _Copy:
    labels, name = relabeller.labels, entry.path
    if entry not in bundle.manifests[0].files:  # somebody chose this name
        folder, slash, last = name.rpartition("/")
        stem, dot, suffix = last.rpartition(".")
        name = folder + slash + plain_name(labels.text(stem) + dot + labels.text(suffix))
    if entry.role in _WITHHELD:
        return _Copy(entry, name, None, [f"withheld: {_WITHHELD[entry.role]}"])
    content = bundle.read(entry.path)
    text = content.decode(errors="replace")
    if "\0" in text or (entry.role == "review" and text.encode() != content):
        return _Copy(entry, name, None, ["withheld: it is not UTF-8 text, so it cannot be searched"])
    labels.used.clear()
    public = relabeller.log(content) if entry.role in ("log", "startup-log") else relabeller.file(text)
    changes = [f"{kind} labels: {count}" for kind, count in sorted(labels.used.items()) if count]
    if public.encode() == content:
        changes = []
    if name == README:
        public, changes = public + _NOTICE, [*changes, "a notice added"]
    return _Copy(entry, name, public, changes)


def _write(bundle: Bundle, copies: list[_Copy], draft: Path) -> Ledger:
    receipts = {analysis.receipt: analysis for analysis in bundle.analyses}
    kept = [copy for copy in copies if copy.text is not None]
    for copy in kept:
        (draft / copy.name).parent.mkdir(parents=True, exist_ok=True)
        if copy.name not in receipts:
            write_new(draft / copy.name, (copy.text or "").encode())
    for copy in kept:
        if analysis := receipts.get(copy.name):
            receipt = receipt_of(draft, analysis)
            replay = Replay(analysis, read_document(bundle.folder, copy.name, Verdicts), verdicts_in(receipt))
            if not replay.matches:
                raise Refused(
                    f"The public copy does not replay: {copy.name} was {replay.difference}. Nothing was published. "
                    "Check the original with `bundle replay`, and that the analyzer needs no --redact text."
                )
            write_new(draft / copy.name, receipt)
            copy.changes = ["written again from the public files, with the same verdicts"]
    files = [
        Change(
            copy.name, copy.original.sha256, None if copy.text is None else sha256_of(draft / copy.name), copy.changes
        )
        for copy in copies
    ]
    ledger = Ledger(sha256_of(bundle.folder / SUMS), TOKEN_WARNING, files)
    write_new(draft / LEDGER, encode(ledger))
    roles = {copy.name: copy.original.role for copy in kept} | {LEDGER: "ledger"}
    seal(draft, roles, [*bundle.labels, PUBLIC], bundle.analyses)
    return ledger


def _require_no_survivor(labels: Labels, draft: Path, copies: list[_Copy]) -> None:
    for copy in copies:
        text = "" if copy.text is None else (draft / copy.name).read_text(encoding="utf-8")
        if label := labels.survivor(f"{copy.name}\n{text}"):
            raise Refused(
                f"The value of {label} is still in {copy.name}, where it cannot be replaced. Nothing was published. "
                "If it is a --redact text, give a longer one."
            )
