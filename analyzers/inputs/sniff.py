"""Says what a file holds, when it is not what was asked for."""

from __future__ import annotations

_MAGIC = {
    b"PK\x03\x04": "a zip archive; unpack it first",
    b"\x28\xb5\x2f\xfd": "zstd data; unpack it first",
    b"\xfd7zXZ": "xz data; unpack it first",
    b"BZh": "bzip2 data; unpack it first",
    b"LPKSHHRH": "a binary journal; export it with journalctl --all",
}
_SIGNS = (
    (
        (b"MARKERTRACE/", b"MARKERTRACE-API/", b"ANVIL_MARKER_TRACE"),
        "trace lines, which belong after --logs as the workers wrote them",
    ),
    ((b'"choices"',), "an API response, which belongs after --response"),
    ((b'"messages"', b'"prompt"'), "an API request, which belongs after --request"),
    ((b'"analyzer_sha256"',), "a receipt"),
    ((b"(APIServer", b"(EngineCore", b"(Worker", b"vLLM", b"vllm"), "vLLM's own log lines"),
    ((b"<html", b"<!DOCTYPE", b"<!doctype"), "an HTML page"),
)


def describe(head: bytes) -> str:
    """`head` is the start of the file."""
    if not head.strip():
        return "nothing"
    for magic, description in _MAGIC.items():
        if head.startswith(magic):
            return description
    if head[:200].count(b"\0") * 3 > len(head[:200]) and head[:200].replace(b"\0", b"").isascii():
        return "UTF-16 or UTF-32 text that cannot be read; save it as UTF-8"
    for signs, description in _SIGNS:
        if any(sign in head for sign in signs):
            return description
    if b"\0" in head:
        return "binary data"
    first_line = head.strip().split(b"\n", 1)[0].decode(errors="replace").strip()
    return f"text that begins {first_line[:50]!r}"
