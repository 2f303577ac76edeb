"""What publishing is told before any pattern is tried: the values that are surely private, and the hashes."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from markertrace.bundles.layout import (
    JOURNAL_CHOICES,
    JOURNAL_REQUEST_ID,
    JOURNAL_RESPONSE_ID,
    SITE_PRIVATE_VALUES,
    Role,
)
from markertrace.bundles.manifest import read_document
from markertrace.bundles.publishing.redact import AnonLabels
from markertrace.bundles.publishing.rewrite import Rewriter, whole_records
from markertrace.bundles.verify import Bundle
from markertrace.format.names import MIN_CHOICES
from markertrace.format.pieces import body_of

#: We wrote these files, so a quoted run of hex digits in one is a hash, and must stay.
_ROLES_WITH_HASHES = (Role.LOCK, Role.BUILD, Role.ATTESTATION, Role.TRACE_LOG, Role.STARTUP_LOG, Role.RECEIPT)
_QUOTED_HASH = re.compile(rb'"([0-9a-f]{64}|[0-9a-f]{32})"')
_SECRET_VARIABLE = re.compile(r"(?:KEY|TOKEN|SECRET|PASSWORD)$")
_MIN_SECRET_VARIABLE_LENGTH = 8
_MAX_CHOICES = 1024


class _SitePrivateValues(msgspec.Struct):
    """The part of site.json that lists what the run knew to be private."""

    by_kind: dict[str, list[str]] = msgspec.field(default={}, name=SITE_PRIVATE_VALUES)


def learn_from(bundle: Bundle, secrets: Sequence[str], rewriter: Rewriter) -> None:
    labels = rewriter.labels
    _learn_secrets(labels, secrets)
    labels.hashes.update(file.sha256 for file in bundle.files)
    for file in bundle.files:
        if file.role in _ROLES_WITH_HASHES:
            labels.hashes.update(_hashes_in(bundle.read(file.path)))
        elif file.role == Role.SITE:
            _learn_site(labels, read_document(bundle.folder, file.path, _SitePrivateValues))
        elif file.role == Role.JOURNAL:
            _learn_request_ids(rewriter, bundle.read(file.path))


def _learn_secrets(labels: AnonLabels, secrets: Sequence[str]) -> None:
    for secret in secrets:
        labels.label("secret", secret, everywhere=True)
    for name, value in sorted(os.environ.items()):
        if _SECRET_VARIABLE.search(name) and len(value) >= _MIN_SECRET_VARIABLE_LENGTH:
            labels.learn("secret", value)


def _hashes_in(content: bytes) -> list[str]:
    """A trace is searched record by record, as a hash may be cut between two lines."""
    texts = [body_of(group) for group in whole_records(content)] or [content]
    return [found.decode() for text in texts for found in _QUOTED_HASH.findall(text)]


def _learn_site(labels: AnonLabels, site: _SitePrivateValues) -> None:
    for kind, values in site.by_kind.items():
        for value in values:
            labels.learn(kind if kind in ("host", "path", "user") else "id", value)


def _learn_request_ids(rewriter: Rewriter, journal: bytes) -> None:
    for event in _events(journal):
        response_id = event.get(JOURNAL_RESPONSE_ID)
        if response_id and isinstance(response_id, str):
            rewriter.learn_response_id(response_id, _choices_of(event))
        request_id = event.get(JOURNAL_REQUEST_ID)
        if isinstance(request_id, str):
            rewriter.labels.learn("sent-id", request_id)


def _choices_of(replied: dict[str, Any]) -> int:
    """A release counted one for any stream, and a reply that failed may not show them all."""
    choices = replied.get(JOURNAL_CHOICES)
    return min(max(choices, MIN_CHOICES), _MAX_CHOICES) if isinstance(choices, int) else MIN_CHOICES


def _events(journal: bytes) -> Iterator[dict[str, Any]]:
    for line in journal.splitlines():
        try:
            event = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(event, dict):
            yield event
