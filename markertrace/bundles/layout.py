"""What a bundle holds: the names of its files, their roles, and its labels.

All of these are stored in bundles, so none may change. docs/reference/bundles.md describes each.
"""

from __future__ import annotations

from enum import StrEnum

# The seal.
MANIFEST = "manifest.json"
SUMS = "SHA256SUMS"

# What a run was given.
PLAN = "plan.toml"
LOCK = "plan.lock"
SITE = "site.json"
SWAP = "swap.toml"
BUILD = "build.json"
ATTESTATION = "attestation.json"

# What it recorded.
JOURNAL = "journal.jsonl"
TRACE_LOG = "logs/trace.log"
STARTUP_LOG = "logs/startup.log"
SERVER_LOG = "logs/server.log"

# What was worked out from that.
README = "README.md"
OUTCOME = "run.json"
RESTORATION = "restoration.json"
REPRODUCTION = "reproduce.toml"
RECEIPT = "receipts/receipt.json"
EXACT_RECEIPT = "receipts/receipt-exact-1.json"

# What later commands write.
FIRST_PROMOTION = "promotions/promotion.json"
PUBLIC_LEDGER = "ledger.json"

#: A file while it is being written. It is never sealed.
PARTIAL = ".partial"

# Folders of files that share a role.
CASES = "cases"
REQUESTS = "requests"
RESPONSES = "responses"
RECEIPTS = "receipts"
SMOKES = "smokes"
SWAPS = "swaps"
REVIEWS = "reviews"
PROMOTIONS = "promotions"
FOLDERS_OF_ADDITIONS = (REVIEWS, RECEIPTS, PROMOTIONS)
#: Their files are named after a case, or as whoever added them chose.
FOLDERS_NAMED_BY_PEOPLE = (CASES, REQUESTS, RESPONSES, REVIEWS, RECEIPTS)


class Role(StrEnum):
    """What a file is, as the manifest says. A newer markertrace may write roles that are not here."""

    PLAN = "plan"
    LOCK = "lock"
    SAVED_REQUEST = "saved-request"
    SITE = "site"
    SWAP = "swap"
    BUILD = "build"
    ATTESTATION = "attestation"
    JOURNAL = "journal"
    TRACE_LOG = "log"
    STARTUP_LOG = "startup-log"
    SERVER_LOG = "server-log"
    REQUEST = "request"
    RESPONSE = "response"
    SMOKE = "smoke"
    README = "readme"
    OUTCOME = "outcome"
    RESTORATION = "restoration"
    REPRODUCTION = "reproduction"
    RECEIPT = "receipt"
    PROMOTION = "promotion"
    REVIEW = "review"
    PUBLIC_LEDGER = "ledger"
    OTHER = "other"


class Label(StrEnum):
    """What limits a bundle as evidence. The first label of every bundle is its plan's purpose."""

    REHEARSAL = "rehearsal"
    NO_PROMOTION = "no-promotion"
    DIRTY_SOURCE = "dirty-source"
    PUBLIC = "public"


_FILE_ROLES = {
    PLAN: Role.PLAN,
    LOCK: Role.LOCK,
    SITE: Role.SITE,
    SWAP: Role.SWAP,
    BUILD: Role.BUILD,
    ATTESTATION: Role.ATTESTATION,
    JOURNAL: Role.JOURNAL,
    TRACE_LOG: Role.TRACE_LOG,
    STARTUP_LOG: Role.STARTUP_LOG,
    SERVER_LOG: Role.SERVER_LOG,
    README: Role.README,
    OUTCOME: Role.OUTCOME,
    RESTORATION: Role.RESTORATION,
    REPRODUCTION: Role.REPRODUCTION,
}
_FOLDER_ROLES = {
    CASES: Role.SAVED_REQUEST,
    REQUESTS: Role.REQUEST,
    RESPONSES: Role.RESPONSE,
    RECEIPTS: Role.RECEIPT,
    SMOKES: Role.SMOKE,
    SWAPS: Role.SWAP,
}


def role_of(name: str) -> Role:
    """The role of a file that a run wrote."""
    folder, _, _ = name.partition("/")
    return _FILE_ROLES.get(name) or _FOLDER_ROLES.get(folder, Role.OTHER)


def saved_request_name(case: str) -> str:
    """Where a bundle has the file that this case of its plan names."""
    return f"{CASES}/{case}.json"


def manifest_name(number: int) -> str:
    """Each addition to a sealed bundle has a manifest of its own, counted from 2."""
    return MANIFEST if number == 1 else f"manifest.{number}.json"
