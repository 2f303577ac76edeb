"""Says what a file holds, when it is not what was asked for."""

from __future__ import annotations

_MAGIC = {
    b"PK\x03\x04": "a zip archive; unpack it with `unzip`",
    b"7z\xbc\xaf\x27\x1c": "a 7z archive; unpack it with `7z x`",
    b"\x28\xb5\x2f\xfd": "zstd data; unpack it with `zstd -d`",
    b"\x50\x2a\x4d\x18": "zstd data; unpack it with `zstd -d`",  # pzstd begins with a skippable frame
    b"\x04\x22\x4d\x18": "lz4 data; unpack it with `lz4 -d`",
    b"LPKSHHRH": "a binary journal; export it with journalctl --all",
}
_BINARY = "binary data; if it is compressed, unpack it first"
_SIGNS = (
    (
        (b"MARKERTRACE/", b"MARKERTRACE-API/", b"ANVIL_MARKER_TRACE"),
        "trace lines, which belong after --logs as the workers wrote them",
    ),
    ((b'"marker-trace/v1"',), "marker-trace/v1 records as JSON; pass the .log file that they were taken from"),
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
    if form := _known_unreadable_form(head):
        return form
    for signs, description in _SIGNS:
        if any(sign in head for sign in signs):
            return description
    if b"\0" in head:
        return _BINARY
    first_line = head.strip().split(b"\n", 1)[0].decode(errors="replace").strip()
    return f"text that begins {first_line[:50]!r}"


def unreadable_form(head: bytes, has_trace_lines: bool) -> str | None:
    """What a log is and how to make it readable, if it is no text. Compressed data can show a few lines as they are."""
    if form := _known_unreadable_form(head):
        return form
    return _BINARY if b"\0" in head and not has_trace_lines else None


def _known_unreadable_form(head: bytes) -> str | None:
    for magic, description in _MAGIC.items():
        if head.startswith(magic):
            return description
    text = head[:200].replace(b"\0", b"")
    if text and text.isascii() and head[:200].count(b"\0") * 3 > len(head[:200]):
        return "UTF-16 or UTF-32 text that cannot be read; save it as UTF-8"
    return None
