"""The type of each document that we write into a bundle.

The tracer and the analyzer cannot import msgspec, so for their documents the marked fields are listed here.
"""

from __future__ import annotations

from msgspec import Struct

from markertrace.bundles.layout import Role
from markertrace.plans.promotion.record import PromotionRecord
from markertrace.plans.run.outcome import RunOutcome
from markertrace.plans.servers.restoration import Restoration
from markertrace.plans.spec.lock import Lock
from markertrace.privacy import GpuUuid, Place, Prose, ResponseId
from markertrace.runtime_patches.image.build_record import Attestation, BuildReceipt


class _Device(Struct):
    uuid: GpuUuid


class _Case(Struct):
    problem: Prose


class _Gate(Struct):
    cases: list[_Case]


class _Cupy(Struct):
    reason: Prose


class ProcessRecord(Struct):
    """A header, a selftest's receipt, or a request that the tracer gave up."""

    model: Place
    base: Place
    device: _Device
    failure: Prose
    summary: Prose
    cause: Prose
    cupy: _Cupy
    marker: _Gate
    sampling: _Gate


class _Remark(Struct):
    message: Prose
    advice: Prose


class _Entry(Struct):
    id: ResponseId
    reasons: list[_Remark]
    findings: list[_Remark]


class _AddedReceipt(Struct):
    reasons: list[_Remark]
    notes: list[Prose]
    servers: list[ProcessRecord]
    requests: list[_Entry]


DOCUMENT_TYPES: dict[str, type] = {
    Role.LOCK: Lock,
    Role.BUILD: BuildReceipt,
    Role.ATTESTATION: Attestation,
    Role.OUTCOME: RunOutcome,
    Role.RESTORATION: Restoration,
    Role.PROMOTION: PromotionRecord,
    Role.RECEIPT: _AddedReceipt,
    Role.PUBLIC_LEDGER: Struct,
}
