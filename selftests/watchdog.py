"""Times a gate from another thread. Compiling has a clock of its own, as it says nothing about the device."""

from __future__ import annotations

import faulthandler
import sys
import threading
import time
import traceback
from collections.abc import Callable

from markertrace.selftests.results import GateResult

_LOOK_EVERY_S = 0.1
#: Past both limits together, the process ends with a dump of its stacks.
LAST_RESORT_AFTER_S = 30.0
#: The functions that compile, by module: Triton's kernels, Triton's launchers (with gcc), and CuPy's kernel.
#: Triton's own hooks cover only the first, and each has room for one caller.
_COMPILERS = {
    ("triton.compiler.compiler", "compile"),
    ("triton.runtime.build", "_build"),
    ("cupy.cuda.compiler", "_compile_module_with_cache"),
}


class Watchdog:
    """For the length of a `with` block, adds the calling thread's time to the gate's two clocks.

    If either passes its limit, `expire` is called on the watchdog's thread, with whether it was the compiler's.
    """

    def __init__(self, gate: GateResult, expire: Callable[[bool], None]) -> None:
        self._gate, self._expire = gate, expire
        self._watched = threading.get_ident()
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="markertrace-gate-watchdog", daemon=True)

    def __enter__(self) -> None:
        self._last_look = time.monotonic()
        self._thread.start()
        # Native code that hangs with the GIL stops our thread too. This one needs no GIL.
        both_limits = self._gate.limit_s + self._gate.compile_limit_s
        faulthandler.dump_traceback_later(both_limits + LAST_RESORT_AFTER_S, exit=True, file=2)

    def __exit__(self, *exception: object) -> None:
        self._finished.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()
        self._charge(compiling=False)

    def _watch(self) -> None:
        gate = self._gate
        while not self._finished.wait(_LOOK_EVERY_S):
            compiling = self._is_compiling()
            self._charge(compiling)
            if gate.running_seconds > gate.limit_s or gate.compile_seconds > gate.compile_limit_s:
                self._expire(compiling)
                return

    def _charge(self, compiling: bool) -> None:
        now = time.monotonic()
        if compiling:
            self._gate.compile_seconds += now - self._last_look
        else:
            self._gate.running_seconds += now - self._last_look
        self._last_look = now

    def _is_compiling(self) -> bool:
        stack = traceback.walk_stack(sys._current_frames()[self._watched])
        return any((frame.f_globals.get("__name__"), frame.f_code.co_name) in _COMPILERS for frame, _ in stack)
