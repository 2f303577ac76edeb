"""The real command line, which is signalled, or finds the disk full, as it reaches a given event.

python sabotage.py EVENT SIGKILL|SIGTERM|SIGINT|SIGHUP|SIGQUIT|FULL|FULL_FOR_GOOD run ...
"""

import errno
import os
import signal
import sys

from markertrace.cli import main
from markertrace.plans.recording import progress
from markertrace.plans.recording.journal import RESERVE

when, what, *sys.argv[1:] = sys.argv[1:]
report, fsync = progress.Progress.show_event, os.fsync
reserve = os.path.join(sys.argv[sys.argv.index("--out") + 1], RESERVE)


def fsync_on_a_full_disk(descriptor):
    if what == "FULL_FOR_GOOD" or os.path.exists(reserve):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    fsync(descriptor)


def sabotage(self, event):
    report(self, event)
    if when in (type(event).__name__, getattr(event, "name", None)):
        if what.startswith("FULL"):
            os.fsync = fsync_on_a_full_disk
        else:
            os.kill(os.getpid(), getattr(signal, what))


signal.signal(signal.SIGINT, signal.default_int_handler)  # a test run in the background inherits "ignore"
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)
progress.Progress.show_event = sabotage
main()
