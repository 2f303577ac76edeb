"""The JSON of each kind of record about a process, as one type for the writer and the reader.

`from_json` checks the fields that rules and findings rely on, and raises Malformed. The others are only shown.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Required, TypedDict

from markertrace.strict_json import field, optional, require, strings, token_ids

MAX_RANKS = 4096
PASSED, FAILED, WAIVED = "passed", "failed", "waived"
#: Types of device. A CPU runs the kernels in Triton's interpreter.
CUDA, ROCM, CPU = "cuda", "rocm", "cpu"
#: How the tracer launches its kernels: straight to the compiled ones, or through Triton's ordinary dispatch.
DIRECT, PLAIN = "direct", "plain"
#: How slabs reach the host: by a copy, or by the device writing into pinned memory.
COPIED, MAPPED = "copied", "mapped"
#: vLLM's two model runners.
V1, V2 = "v1", "v2"
#: Which token ids a log holds.
ALL_TOKENS, MARKERS_ONLY = "all", "markers"
#: A selftest's receipt begins with its status, so that a failure shows even where its later lines are lost.
FAILED_SELFTEST_PREFIX = b'{"status":"failed"'


def sources_digest(sources: Mapping[str, str]) -> str:
    listing = "".join(f"{sources[name]}  {name}\n" for name in sorted(sources))
    return hashlib.sha256(listing.encode(errors="replace")).hexdigest()


class Markers(NamedTuple):
    """Token ids. The budget forces `forced_end`; a close is `natural_end`, whoever wrote it."""

    start: tuple[int, ...]
    forced_end: tuple[int, ...]
    natural_end: tuple[int, ...]

    def to_json(self) -> dict[str, list[int]]:
        return {name: list(ids) for name, ids in self._asdict().items()}

    @classmethod
    def from_json(cls, value: Any) -> Markers:
        for name in cls._fields:
            require(token_ids(value, name), f"the marker {name} is empty")
        return cls(*(tuple(value[name]) for name in cls._fields))


# These two stay JSON objects: ranks must agree on all their keys, those of a later tracer too.
class Topology(TypedDict, total=False):
    tp: int
    dcp: int
    pp: int
    dp: int
    dp_rank: int
    drafts: int
    sharded: Required[bool]


class Device(TypedDict, total=False):
    type: Required[str]
    index: int
    name: str
    uuid: str | None
    capability: str
    hip: str  # on ROCm, its version
    confidential_compute: bool | None  # on CUDA; None if the driver does not say
    cupy_failed: bool


@dataclass(frozen=True, kw_only=True)
class Build:
    """The code that a process runs."""

    markertrace: str | None = None
    vllm: str
    torch: str | None = None
    triton: str | None = None
    releases: Sequence[str]
    unlisted: bool
    overlay: bool | None = None
    base: str | None = None
    patches: Sequence[str]
    sources: Mapping[str, str]  # the SHA-256 of each file

    @property
    def sources_sha256(self) -> str:
        """Binds a selftest's result to these files."""
        return sources_digest(self.sources)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, value: Any) -> Build:
        sources = field(value, "sources", dict)
        require(all(type(digest) is str for digest in sources.values()), "sources holds no hashes")
        return cls(
            markertrace=value.get("markertrace"),
            vllm=field(value, "vllm", str),
            torch=value.get("torch"),
            triton=value.get("triton"),
            releases=strings(value, "releases"),
            unlisted=field(value, "unlisted", bool),
            overlay=value.get("overlay"),
            base=value.get("base"),
            patches=strings(value, "patches"),
            sources=sources,
        )


@dataclass(frozen=True, kw_only=True)
class SelftestSummary:
    """The gates' result and what it is bound to. Each header repeats it, so that a rotated log still holds it."""

    status: str | None
    device: str | None  # its type
    gates: Mapping[str, str]
    sources_sha256: str | None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, value: Any) -> SelftestSummary:
        return cls(
            status=value.get("status"),
            device=value.get("device"),
            gates=optional(value, "gates", dict) or {},
            sources_sha256=value.get("sources_sha256"),
        )


@dataclass(frozen=True, kw_only=True)
class Header:
    """Describes a rank: all that the analyzer needs besides a request's own records."""

    build: Build
    model: str | None = None
    revision: str | None = None
    ranks: int
    topology: Topology
    markers: Markers
    shaping: Sequence[str]
    roles: Mapping[str, Sequence[int]]
    device: Device
    detail: str | None = None
    launches: str = PLAIN  # the first release knew no other path, and its headers have neither key
    ring: str = COPIED
    tokens: str = ALL_TOKENS
    runner: str = V2
    selftest: SelftestSummary

    def to_json(self) -> dict[str, Any]:
        return self.build.to_json() | {
            "model": self.model,
            "revision": self.revision,
            "ranks": self.ranks,
            "topology": self.topology,
            "markers": self.markers.to_json(),
            "shaping": self.shaping,
            "roles": self.roles,
            "device": self.device,
            "detail": self.detail,
            "launches": self.launches,
            "ring": self.ring,
            "tokens": self.tokens,
            "runner": self.runner,
            "selftest": self.selftest.to_json(),
        }

    @classmethod
    def from_json(cls, value: Any) -> Header:
        ranks = field(value, "ranks", int)
        require(0 < ranks <= MAX_RANKS, "ranks is out of range")
        topology = field(value, "topology", dict)
        field(topology, "sharded", bool)
        device = field(value, "device", dict)
        field(device, "type", str)
        roles = field(value, "roles", dict)
        return cls(
            build=Build.from_json(value),
            model=value.get("model"),
            revision=value.get("revision"),
            ranks=ranks,
            topology=topology,
            markers=Markers.from_json(field(value, "markers", dict)),
            shaping=strings(value, "shaping"),
            roles={role: token_ids(roles, role) for role in roles},
            device=device,
            detail=value.get("detail"),
            launches=value.get("launches", PLAIN),
            ring=value.get("ring", COPIED),
            tokens=value.get("tokens", ALL_TOKENS),
            runner=value.get("runner", V2),
            selftest=SelftestSummary.from_json(optional(value, "selftest", dict) or {}),
        )


class LoggedSelftest(NamedTuple):
    """The part of a selftest's receipt that the rules read. docs/reference/selftest.md describes the whole."""

    status: str
    failure: str | None = None
    device: Device | None = None
    sources_sha256: str | None = None

    @classmethod
    def from_json(cls, value: Any) -> LoggedSelftest:
        status = field(value, "status", str)
        failure = None if status == PASSED else optional(value, "failure", str)
        return cls(status, failure, value.get("device"), value.get("sources_sha256"))


class Dropped(NamedTuple):
    """Running counts of the requests that the tracer gave up, and of the lines that it could not write."""

    requests: int
    lines: int

    def to_json(self) -> dict[str, int]:
        return self._asdict()

    @classmethod
    def from_json(cls, value: Any) -> Dropped:
        return cls(field(value, "requests", int), field(value, "lines", int))
