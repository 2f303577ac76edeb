"""How a run gets its candidate, and puts things back afterwards. The third way, a swap, is in swapping.py."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from markertrace.bundles.layout import SERVER_LOG
from markertrace.errors import Refused
from markertrace.plans.capture.follower import LogFollower
from markertrace.plans.recording.commands import start_ticks
from markertrace.plans.recording.events import Phase, ProcessStarted
from markertrace.plans.recording.halt import Halt
from markertrace.plans.recording.journal import Journal
from markertrace.rehearsal.model import Chain, write_model
from markertrace.rehearsal.server import CpuServer

CPU_SERVER = "the CPU server"
MAX_SERVER_LOG_BYTES = 1 << 20


class ServerLifecycle(Protocol):
    async def set_up(self, follower: LogFollower) -> None:
        """Return once the candidate answers."""

    async def put_back(self) -> None:
        """Called however far `set_up` got, and safe to call again. It needs no free disk."""


class AttachedLifecycle:
    """A server that is running already, and is left so."""

    async def set_up(self, follower: LogFollower) -> None:
        return

    async def put_back(self) -> None:
        return


@dataclass
class CpuLifecycle:
    """Real vLLM with the tiny model."""

    server: CpuServer
    journal: Journal
    #: Called often while it starts. It may raise to give up.
    on_wait: Callable[[], None]
    chain: Chain | None = None
    _process_is_recorded: bool = field(default=False, init=False)

    async def set_up(self, follower: LogFollower) -> None:
        self.journal.record_before(Phase("start-candidate"))
        write_model(Path(self.server.model), self.chain)
        try:
            self.server.start(self._while_starting)
        except Refused as error:
            # The log is about to go with its folder, and nobody else's requests are in it.
            self.journal.write_or_defer(SERVER_LOG, self.server.log.read_bytes()[-MAX_SERVER_LOG_BYTES:])
            message = str(error).replace(str(self.server.log), str(self.journal.folder / SERVER_LOG))
            raise Halt("candidate_failed", message) from None

    async def put_back(self) -> None:
        self.server.stop()

    def _while_starting(self) -> None:
        process = self.server.process
        if process and not self._process_is_recorded:
            self.journal.record_after(ProcessStarted(CPU_SERVER, process.pid, start_ticks(process.pid)))
            self._process_is_recorded = True
        self.on_wait()
