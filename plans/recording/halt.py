"""The exception that ends a run early."""

from __future__ import annotations

from markertrace.errors import Refused


class Halt(Refused):
    """The run cannot go on. It still restores and seals, and the bundle gives `code` and the message as the cause."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
