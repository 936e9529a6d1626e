"""Everything that a rank asks of its machine: the seam that `testing` replaces.

Reads and writes are synchronous and never block; only waiting is async. So a verdict can go
out to every peer without a task switch, and no cancellation can cut a message in half.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Protocol

import trio

from .._events import Event


class Connection(Protocol):
    """One TCP connection. Its failures are `OSError`s."""

    local_host: str
    peer_host: str

    def send_nowait(self, data: bytes | bytearray) -> int:
        """Take what fits, which may be nothing, and return how many bytes that was."""

    def receive_nowait(self) -> bytes | None:
        """Return bytes that have arrived, `None` if there are none yet, or `b""` at the end."""

    async def wait_writable(self) -> None:
        """A checkpoint. Raises `trio.ClosedResourceError` if closed before or meanwhile."""

    async def wait_readable(self) -> None:
        """The same, for bytes, the end of the stream or an error."""

    def unacknowledged(self) -> int:
        """How many of the bytes taken have yet to reach the peer's kernel. 0 if unknown."""

    def enlarge_send_buffer(self, nbytes: int) -> None:
        """Ask the kernel to take so many bytes more. It may grant fewer. Never raises."""

    def watch_host(self, seconds: float | None) -> None:
        """Fail with `ETIMEDOUT` once the peer's kernel has not answered for this long."""

    def send_eof(self) -> None:
        """Stop sending. Never raises."""

    def close(self) -> None:
        """Close at once. Never raises, and may be repeated."""


class Listener(Protocol):
    host: str
    port: int

    async def wait_acceptable(self) -> None:
        """A checkpoint. Raises `trio.ClosedResourceError` if closed before or meanwhile."""

    def accept_nowait(self) -> Connection | None:
        """Return the next connection, or `None` if none waits."""

    def close(self) -> None:
        """Free the port. May be repeated."""


class Network(Protocol):
    hostname: str
    pid: int
    environ: Mapping[str, str]
    has_files: bool  # A simulated machine has none, and so no default secret.

    def listen(self, host: str, port: int, connections: int) -> Listener:
        """Bind an IP literal, or all interfaces for `""`, with room for so many connections."""

    async def dial(self, host: str, port: int) -> Connection:
        """Resolve `host` afresh and connect. An `OSError` names the real cause."""

    async def is_own(self, host: str) -> bool:
        """Whether `host` resolves to one of this machine's addresses. Raises `OSError`."""

    async def other_hosts(self, host: str) -> list[str]:
        """The IP addresses of `host` that seem to be other machines'. Raises `OSError`."""

    def random_hex(self, nbytes: int) -> str:
        """Return unguessable text, for ids and nonces."""

    def observe(self, event: Event) -> None:
        """See every event of every replica on this machine, just before `on_event` does."""


simulated_network: ContextVar[Network | None] = ContextVar("simulated_network", default=None)

# For code that runs beside a simulation, as a test's body does. Given a host, this returns the
# network from which to dial it, or `None` if the host is not a simulated one.
simulated_route = trio.lowlevel.RunVar[Callable[[str], Network | None] | None](
    "simulated_route", default=None
)
