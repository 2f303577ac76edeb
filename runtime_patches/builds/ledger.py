"""The two notes that markertrace leaves inside `vllm/`: what was patched, and which functions were accepted."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from markertrace.errors import Refused
from markertrace.files import indented_json
from markertrace.runtime_patches.builds.files import Reader, hash_of, is_inside

LEDGER = "vllm/markertrace-patches.json"
LEDGER_SCHEMA = "markertrace-ledger/1"
ACCEPTED = "vllm/markertrace-accepted.json"
ACCEPTED_SCHEMA = "markertrace-accepted/1"
START_OVER = f"Reinstall vLLM, delete {LEDGER}, and apply the patches again."


@dataclass(frozen=True)
class Change:
    """A file's SHA-256 on each side of a patch. None stands for no file."""

    before: str | None
    after: str | None


def decode_changes(files: Mapping[str, Any]) -> dict[str, Change]:
    return {path: Change(**change) for path, change in files.items()}


@dataclass(frozen=True)
class AppliedPatch:
    name: str
    digest: str
    files: Mapping[str, Change]


@dataclass(frozen=True)
class Ledger:
    """The patches that were applied to a vLLM, in order."""

    patches: tuple[AppliedPatch, ...] = ()
    #: The digest of the image under the layer. None once anything has been patched in place.
    base: str | None = None
    #: Files that the layer relies on and leaves alone.
    stock: Mapping[str, str] = field(default_factory=dict)

    def expected(self) -> dict[str, str | None]:
        """The SHA-256 that each file must have now."""
        hashes: dict[str, str | None] = dict(self.stock)
        for patch in self.patches:
            hashes.update({path: change.after for path, change in patch.files.items()})
        return hashes

    def encode(self) -> bytes:
        return indented_json({"schema": LEDGER_SCHEMA, **asdict(self)})


def read_ledger(read: Reader) -> Ledger:
    document = _document(read, LEDGER, LEDGER_SCHEMA)
    if document is None:
        return Ledger()
    try:
        patches = tuple(
            AppliedPatch(str(patch["name"]), str(patch["digest"]), decode_changes(patch["files"]))
            for patch in document["patches"]
        )
        ledger = Ledger(patches, document["base"], dict(document["stock"]))
    except (KeyError, TypeError, ValueError, AttributeError):
        raise _damaged(LEDGER, LEDGER_SCHEMA) from None
    if not all(map(is_inside, ledger.expected())):
        raise _damaged(LEDGER, LEDGER_SCHEMA)
    return ledger


def verify(ledger: Ledger, read: Reader) -> None:
    """Raises Refused unless each file is as the ledger says."""
    for path, expected in ledger.expected().items():
        if (found := hash_of(read, path)) != expected:
            way_out = (
                "Start from the image as it was built, with nothing mounted or installed over it."
                if ledger.base
                else START_OVER
            )
            raise Refused(
                f"{path} has changed since markertrace patched this vLLM: expected {expected or 'no file'}, "
                f"found {found or 'no file'}. {way_out}"
            )


def read_accepted(read: Reader) -> dict[str, str]:
    """The fingerprints that `--accept` pinned, by function."""
    document = _document(read, ACCEPTED, ACCEPTED_SCHEMA) or {"functions": {}}
    if not isinstance(document.get("functions"), dict):
        raise _damaged(ACCEPTED, ACCEPTED_SCHEMA)
    return dict(document["functions"])


def encode_accepted(fingerprints: Mapping[str, str]) -> bytes:
    return indented_json({"schema": ACCEPTED_SCHEMA, "functions": dict(fingerprints)})


def _document(read: Reader, path: str, schema: str) -> dict[str, Any] | None:
    content = read(path)
    if content is None:
        return None
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        raise _damaged(path, schema) from None
    if not isinstance(document, dict) or document.get("schema") != schema:
        raise _damaged(path, schema)
    return document


def _damaged(path: str, schema: str) -> Refused:
    return Refused(f"{path} is not a {schema} document. Delete it, and run the command that wrote it again.")
