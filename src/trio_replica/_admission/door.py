"""The leader's side of admission: accepting connections, and bounding what strangers can cost.

Anything can dial the leader, and each connection costs a descriptor and a buffer. When the room
is full, turning the newcomer away would be the obvious rule. But then a few hundred idle
connections could keep the real workers out for good. So an old connection has to go, and it is
taken from the host that has the most, which is unlikely to be a worker's.

An observer that is being sent a report costs more, up to megabytes, so those are also limited in
total size.

Each connection without a seat can make us hold a handshake's longest line and one more read, until
its time is up. That comes to 40 MiB in all while the replica runs, and to 2.5 GiB while 16,384
seats are empty.
"""

from typing import Protocol

import trio

from .._config.settings import Settings, interface_for
from .._errors import bind_error
from .._events import RefusalReason, Refused
from .._log import Log
from .._net.seam import Connection, Listener
from .._net.transport import Transport
from .._wire import messages as wire
from .._wire.limits import MAX_REPORT_LINE
from .._wire.losses import PeerLost, Refusal, Silent
from .._wire.timers import HANDSHAKE_SECONDS
from .handshake import Conversation, Request, take_request

ROOM_FOR_STRANGERS = 256  # Beyond one connection for each empty seat.
_ROOM_FOR_REPORTS = 8 * MAX_REPORT_LINE
_FEWEST_ACCEPTS, _MOST_ACCEPTS = 64, 1024
_ACCEPT_PAUSE_SECONDS = 0.1


def bind(settings: Settings) -> Listener:
    """Raises `BindError`."""
    address, nnodes = settings.bind, settings.me.nnodes
    try:
        return settings.network.listen(interface_for(address.host), address.port, nnodes)
    except OSError as error:
        raise bind_error(address, error) from error


class Host(Protocol):
    """Whoever is behind the door, and decides on each request."""

    @property
    def empty_seats(self) -> int: ...

    async def answer(self, request: Request, conversation: Conversation) -> wire.Join | None:
        """Return the `join` to let in, or send a last answer, or raise `Refusal`."""

    def turned_away(self, refused: Refused) -> None: ...


class Door:
    def __init__(self, settings: Settings, host: Host, log: Log) -> None:
        self._settings = settings
        self._host = host
        self._log = log
        self._pending = PendingConnections()

    async def accept(self, listener: Listener) -> list[Connection]:
        """Wait for new connections. The caller must close them."""
        await listener.wait_acceptable()
        # A flood of strangers must not starve the workers. But on an overloaded leader each pass of
        # the event loop is slow. If it accepted only a few in each, the others would time out.
        most = min(max(self._host.empty_seats, _FEWEST_ACCEPTS), _MOST_ACCEPTS)
        connections: list[Connection] = []
        try:
            while len(connections) < most and (connection := listener.accept_nowait()):
                connections.append(connection)
        except OSError as error:
            # Out of descriptors, most likely. That must not end a healthy replica.
            self._log.accept_failed(error)
            if not connections and not self._pending.evict_one():
                await trio.sleep(_ACCEPT_PAUSE_SECONDS)
        return connections

    async def admit(self, transport: Transport) -> wire.Join | None:
        """Take one connection through the handshake. Return its `join`, if it may come in."""
        settings, request = self._settings, None
        if len(self._pending) >= self._host.empty_seats + ROOM_FOR_STRANGERS:
            self._pending.evict_one()
        later = max(HANDSHAKE_SECONDS, settings.me.silence_timeout)
        conversation = Conversation(transport, "leader", HANDSHAKE_SECONDS, later)
        self._pending.add(transport)
        try:
            try:
                request = await take_request(
                    conversation, settings.credentials.secret, settings.network
                )
                join = await self._host.answer(request, conversation)
                if join is not None:
                    conversation.hand_over()
                    return join
            except Refusal as refusal:
                conversation.send(refusal.message)
                self._host.turned_away(_refused(refusal.message, request, transport))
            except PeerLost as loss:
                self._log.stranger(transport.connection.peer_host, str(loss))
                return None
            patience = 0.0
            if isinstance(request, wire.Query):
                self._pending.note_report(transport)
                patience = HANDSHAKE_SECONDS  # An observer delays no rank, so it gets longer.
            await conversation.say_goodbye(patience, settings.me.silence_timeout)
            return None
        finally:
            self._pending.remove(transport)
            if (ending := conversation.loss) is not None:
                # Its tracebacks lead back to the conversation. That cycle would keep a stranger's
                # buffer until the next full collection, which is rare in a large process.
                ending.__traceback__ = ending.__context__ = None


def _refused(refusal: wire.Refused, request: Request | None, transport: Transport) -> Refused:
    rank, host = None, transport.connection.peer_host
    if isinstance(request, wire.Join | wire.CallOff):
        rank, host = request.rank, request.host
    if isinstance(request, wire.Join) and request.automatic:
        rank = request.previous.rank if request.previous else None
    return Refused(rank, host, RefusalReason(refusal.reason), refusal.detail)


class PendingConnections:
    """The connections that are at the door."""

    def __init__(self) -> None:
        self._by_host: dict[str, dict[Transport, None]] = {}  # Oldest first.
        self._reports: dict[Transport, int] = {}  # The size of each, also oldest first.
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, transport: Transport) -> None:
        self._by_host.setdefault(transport.connection.peer_host, {})[transport] = None
        self._count += 1

    def remove(self, transport: Transport) -> None:
        host = transport.connection.peer_host
        if transport in self._by_host.get(host, ()):
            self._count -= 1
            self._reports.pop(transport, None)
            del self._by_host[host][transport]
            if not self._by_host[host]:
                del self._by_host[host]

    def evict_one(self) -> bool:
        """Returns whether there was one."""
        if not self._by_host:
            return False
        busiest = max(self._by_host.values(), key=len)
        self._evict(next(iter(busiest)))
        return True

    def note_report(self, transport: Transport) -> None:
        if not transport.closed:
            self._reports[transport] = transport.unsent()
        while sum(self._reports.values()) > _ROOM_FOR_REPORTS:
            self._evict(next(iter(self._reports)))

    def _evict(self, transport: Transport) -> None:
        self.remove(transport)
        transport.abort(Silent("its place was needed for a newer connection"))
