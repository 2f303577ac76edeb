"""How a command ends when it cannot finish: with a message and an exit code, and with its drafts removed.

The analyzer uses this too, so it needs only the standard library.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator

from markertrace.errors import MarkertraceError
from markertrace.text import printable

#: As a shell reports SIGINT and SIGPIPE.
INTERRUPTED, READER_GONE = 130, 141
_OUT_OF_MEMORY = "There is not enough memory for this input. Give the command more, or split the input."


class _Terminated(BaseException):
    """SIGTERM came."""


def exit_code_of(command: Callable[[], int]) -> int:
    """Runs a command, and turns each failure that is no bug of ours into a message."""
    _reopen_closed_streams()
    try:
        code = command()
        sys.stdout.flush()
    except MarkertraceError as error:
        return _failure(str(error), error.exit_code)
    except BrokenPipeError:  # as in `| head`
        _discard_stdout()
        return READER_GONE
    except OSError as error:
        return _failure(f"{error}. Check the path, its permissions, the disk and TMPDIR.")
    except MemoryError:
        pass  # the message waits until the traceback has let go of all that it holds
    except KeyboardInterrupt:
        return INTERRUPTED
    else:
        return code
    return _failure(_OUT_OF_MEMORY)


def _reopen_closed_streams() -> None:
    """After `>&-`, Python has no stdout, and the next file to be opened would take its number."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115


def _discard_stdout() -> None:
    """Otherwise Python tries to write the rest as it exits, and complains."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _failure(message: str, code: int = MarkertraceError.exit_code) -> int:
    try:
        sys.stdout.flush()
    except OSError:
        _discard_stdout()
    with contextlib.suppress(OSError):
        print(f"markertrace: {printable(message, lines=True)}", file=sys.stderr)
    return code


@contextlib.contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Lets the block's `finally` clauses run before SIGTERM ends the process. A caller's own handler is left alone."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _raise_terminated)
    try:
        yield
    except _Terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _raise_terminated(*_: object) -> None:
    raise _Terminated
