"""Marks for the fields of stored documents that `bundle publish` must change. It leaves every other field alone."""

from __future__ import annotations

from enum import StrEnum
from typing import Annotated, Any

from msgspec import Meta


class Mark(StrEnum):
    # These keep their text, less the private values in it.
    PROSE = "prose"
    PLACE = "place"
    FILE_NAME = "file name"
    REQUEST_MEMBERS = "request members"
    # These become a label as a whole. The value is the label's middle, as in anon-gpu-1.
    COMMAND_OUTPUT = "output"
    FINGERPRINT = "id"
    GPU = "gpu"
    PROCESS = "process"
    RESPONSE_ID = "request"
    SENT_ID = "sent-id"


MARK_KEY = "publish"


def _marked(mark: Mark) -> Meta:
    return Meta(extra={MARK_KEY: mark})


#: Text that a person or a server wrote, or a message that may quote one.
Prose = Annotated[str, _marked(Mark.PROSE)]
#: The name of a model, an image or a file. A path in it is private, and so is a registry's host.
Place = Annotated[str, _marked(Mark.PLACE)]
#: Of a file in the bundle.
FileName = Annotated[str, _marked(Mark.FILE_NAME)]
RequestMembers = Annotated[dict[str, Any], _marked(Mark.REQUEST_MEMBERS)]

CommandOutput = Annotated[str, _marked(Mark.COMMAND_OUTPUT)]
Fingerprint = Annotated[str, _marked(Mark.FINGERPRINT)]
GpuUuid = Annotated[str, _marked(Mark.GPU)]
ProcessId = Annotated[int, _marked(Mark.PROCESS)]
ResponseId = Annotated[str, _marked(Mark.RESPONSE_ID)]
SentId = Annotated[str, _marked(Mark.SENT_ID)]
