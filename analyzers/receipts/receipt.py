"""The receipt: a short head, then one line for each request. The same inputs give the same bytes."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from markertrace.analyzers.model import ServerStart
from markertrace.analyzers.receipts.entries import RECONCILED, UNKNOWN, Entry

SCHEMA = "markertrace-receipt/1"
NOT_RECONCILED = "not_reconciled"
_HELD_BYTES = 16 << 20
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Encoded(NamedTuple):
    """An entry as text, with what the summary counts of it."""

    text: bytes
    tally: tuple[str, ...]


def encode(entry: Entry) -> Encoded:
    tally = [f"requests {entry['status']}", *(f"closes {close['verdict']}" for close in entry["closes"])]
    for group in ("reasons", "findings"):
        tally += {f"{group} {item['code']}": None for item in entry[group]}
    return Encoded(_encode(entry).encode(), tuple(tally))


class Receipt:
    def __init__(self) -> None:
        self.head: dict[str, Any] = {}
        self._texts: list[bytes | int] = []
        self._tallies: list[tuple[str, ...]] = []
        self._shared: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._spooled = self._held = 0
        self._spool: Any = None

    @property
    def status(self) -> str:
        return str(self.head["status"])

    def __len__(self) -> int:
        return len(self._texts)

    def add(self, entry: Encoded) -> None:
        self._texts.append(entry.text)
        self._tallies.append(self._shared.setdefault(entry.tally, entry.tally))
        self._held += len(entry.text)
        if self._held > _HELD_BYTES:
            from markertrace.analyzers.inputs import spool

            self._spool = self._spool or spool.Spool()
            self._texts[self._spooled :] = spool.append(self._spool.descriptor, self._texts[self._spooled :])
            self._spooled, self._held = len(self._texts), 0

    def replace(self, number: int, entry: Encoded) -> None:
        self._texts[number], self._tallies[number] = entry

    def entry(self, number: int) -> Entry:
        return dict(json.loads(self._text(number)))

    def entries(self) -> Iterator[Entry]:
        return map(self.entry, range(len(self)))

    def tallies(self) -> Sequence[tuple[str, ...]]:
        return self._tallies

    def summary(self) -> dict[str, dict[str, int]]:
        """Reasons and findings count the requests that have them."""
        summary = {
            "requests": {RECONCILED: 0, UNKNOWN: 0},
            "closes": {"forced": 0, "sampled": 0, "unknown": 0},
            "reasons": {},
            "findings": {},
        }
        for key, count in sorted(Counter(key for tally in self._tallies for key in tally).items()):
            group, name = key.split()
            summary[group][name] = count
        return summary

    def document(self) -> dict[str, Any]:
        return self.head | {"requests": list(self.entries())}

    def chunks(self) -> Iterator[bytes]:
        yield json.dumps(self.head, indent=2).removesuffix("\n}").encode() + b',\n  "requests": ['
        for number in range(len(self)):
            yield (b",\n    " if number else b"\n    ") + self._text(number)
        yield b"\n  ]\n}\n"

    def rows(self) -> Iterator[bytes]:
        """JSON Lines with the same flat columns in every row, for DuckDB or pandas."""
        for entry in self.entries():
            row = {
                key: entry[key] for key in ("id", "choice", "status", "tokens", "budget", "reasoning_tokens", "tail")
            }
            row |= {
                "ended_by": entry["ended"] and entry["ended"]["by"],
                "close_indices": [close["index"] for close in entry["closes"]],
                "verdicts": [close["verdict"] for close in entry["closes"]],
                "forced_indices": entry["forced_indices"],
                "reasons": [reason["code"] for reason in entry["reasons"]],
                "findings": [finding["code"] for finding in entry["findings"]],
                "rules": self.head["rules"],
            }
            yield _encode(row).encode() + b"\n"

    def _text(self, number: int) -> bytes:
        text = self._texts[number]
        if isinstance(text, bytes):
            return text
        from markertrace.analyzers.inputs import spool

        return bytes(spool.read(text))


def describe_server(start: ServerStart) -> dict[str, Any]:
    header = start.header
    return {
        "engine": start.engine,
        "format": start.format,
        "ranks": list(start.ranks),
        "selftest_device": start.selftest_device,
        "gates": header.get("selftest", {}).get("gates"),
        **{key: header.get(key) for key in ("vllm", "patches", "unlisted", "overlay", "topology", "detail")},
        "markers": start.markers and start.markers._asdict(),
    }


def caveats(starts: Sequence[ServerStart]) -> list[str]:
    """What a reader must know before quoting the verdicts."""
    headers = [header for start in starts for header in start.headers.values()]
    applies = {
        "The selftest ran on a CPU, in Triton's interpreter. This is not a CUDA run.": any(
            start.selftest_device == "cpu" for start in starts
        ),
        "The sampling gate was waived.": any(h["selftest"]["gates"]["sampling"] == "waived" for h in headers),
        "This vLLM is an unlisted build, traced because its marker gate passed.": any(h["unlisted"] for h in headers),
    }
    return [text for text, wanted in applies.items() if wanted]
