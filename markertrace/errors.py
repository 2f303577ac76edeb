"""The errors that people are meant to read. A message gives the cause, then the way out."""


class MarkertraceError(Exception):
    """The call itself cannot run: a missing file, an output that exists, no CUDA device."""

    exit_code = 2


class Refused(MarkertraceError):
    """The call ran, and its answer is no."""

    exit_code = 1
