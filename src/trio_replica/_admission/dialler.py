"""A worker's side of admission: dialling until a leader answers.

Ranks start in any order, so a worker dials again and again until its deadline. The hard part is
an attempt that neither succeeds nor fails. Perhaps the packets are being dropped, and a fresh
attempt would do better. Or perhaps the name server, the network or the leader is just slow, and
then a worker that always gave up after the same few seconds would never get in. Thousands of
them, all coming back at once, would also keep an overloaded leader overloaded.

So slowness is never answered by simply starting again:

- A dial that has had no answer is left running, and another is started beside it.
- A handshake that has had no answer cannot be doubled in that way, as the two would claim the
  same seat. It is given up, but only after a long wait, and the next may take twice as long.
- Both waits are a little longer for higher ranks, so that workers do not come back together.
"""

import errno
import zlib

import trio

from .._config.settings import Settings
from .._core.link import Link
from .._errors import BindError
from .._net.seam import Listener
from .._net.transport import StartSoon, Transport
from .._seats.worker import SeatingWorker
from .._util.unwinding import HeldError
from .._wire import messages as wire
from .._wire import timers
from .._wire.losses import PeerLost, ProtocolError, Refusal
from .door import bind
from .handshake import Conversation, TooSlow, make_request

_DIALS_AT_ONCE = 3
_NOT_CONNECTED = "looking up the name or connecting got no answer"
_NOT_ANSWERED = "it accepted the connection but did not answer"
# After this long without an answer, the error names the attempt under way and not an earlier one.
_STUCK_AFTER_SECONDS = 1.0


class Dialler:
    def __init__(self, settings: Settings, start_soon: StartSoon) -> None:
        self._found_port_taken = False  # Whether we would lead, had another not been first.
        self._last_failure: str | Exception = ""
        self._settings = settings
        self._start_soon = start_soon
        self._waiting_for = ""  # What the attempt under way is held up by, and since when.
        self._began = 0.0
        self._has_dialled = False
        self._may_lead = settings.may_lead
        self._pause = timers.FIRST_PAUSE_SECONDS
        me = settings.me
        place = zlib.crc32(me.ticket.encode()) % me.nnodes if me.automatic else me.rank - 1
        self._stagger = 1 + place / me.nnodes / 2
        self._answer_seconds = max(timers.ANSWER_SECONDS, me.silence_timeout) * self._stagger

    @property
    def obstacle(self) -> str | Exception:
        """Why there is no leader yet, for the log and for `LeaderUnreachable`."""
        is_stuck = trio.current_time() - self._began > _STUCK_AFTER_SECONDS
        if self._waiting_for and (is_stuck or not self._last_failure):
            return self._waiting_for
        return self._last_failure

    def failed(self, why: str | Exception) -> None:
        if why:
            self._last_failure, self._waiting_for = why, ""

    async def connect(self) -> Transport | Listener:
        """Dial until something accepts. The caller must close what is returned.

        A process that may lead first tries, each time, to bind the leader's port. If it can, that
        is what it gets.
        """
        if self._has_dialled:
            await self._wait_a_little()
        self._has_dialled = True
        found: list[Transport | Listener] = []
        try:
            async with trio.open_nursery() as nursery:
                race = _Race(nursery, found)
                with race.held.catch(cancellation=False):
                    await self._keep_dialling(race)
                nursery.cancel_scope.cancel()
            race.held.raise_if(BaseException)
            return found.pop(0)
        finally:
            for unwanted in found:  # Two succeeded at once, or we were cancelled as one did.
                unwanted.close()

    async def _keep_dialling(self, race: "_Race") -> None:
        """Start one dial after another. The first that succeeds cancels this and the others."""
        while True:
            if len(race.dials) >= _DIALS_AT_ONCE:
                race.dials[1].cancel()  # Keep the oldest, which may just be slow.
            race.dials.append(trio.CancelScope())
            race.nursery.start_soon(self._run_dial, race, race.dials[-1])
            self._waiting_for, self._began = _NOT_CONNECTED, trio.current_time()
            race.a_dial_failed = trio.Event()
            with trio.move_on_after(timers.DIAL_SECONDS * self._stagger):
                await race.a_dial_failed.wait()
            if race.a_dial_failed.is_set():
                await self._wait_a_little()
            else:
                self.failed(_NOT_CONNECTED)

    @trio.lowlevel.enable_ki_protection
    async def _run_dial(self, race: "_Race", scope: trio.CancelScope) -> None:
        try:
            # The scope is inside, because a dial's cancellation comes in an exception group.
            with scope:
                race.found.append(await self._dial())
                race.nursery.cancel_scope.cancel()
        except OSError as error:
            self.failed(error.with_traceback(None))
            race.a_dial_failed.set()
        except Exception as error:
            race.held.keep(error)
            race.nursery.cancel_scope.cancel()
        race.dials.remove(scope)

    async def _wait_a_little(self) -> None:
        pause = self._pause
        self._pause = min(pause * timers.PAUSE_GROWTH, timers.LONGEST_PAUSE_SECONDS)
        await trio.sleep(pause)

    async def _dial(self) -> Transport | Listener:
        settings = self._settings
        name = settings.leader.host_to_dial
        if self._may_lead and await settings.network.is_own(name):
            try:
                return bind(settings)
            except BindError as error:
                if getattr(error.__cause__, "errno", None) != errno.EADDRINUSE:
                    raise
                self._found_port_taken = True
        connection = await settings.network.dial(name, settings.leader.port)
        return Transport(connection, self._start_soon, settings.credentials.client_tls, name)

    async def join(self, transport: Transport, worker: SeatingWorker) -> Link | None:
        """Ask the leader to let `worker` in, and tell that the answer."""
        ours, theirs = transport.connection.local_host, transport.connection.peer_host
        request = worker.join(ours, self._found_port_taken, trio.current_time())
        answer = await self.ask(transport, request)
        if isinstance(answer, wire.Welcome):
            return worker.welcomed(transport, answer, ours, theirs, trio.current_time())
        if answer is not None:
            worker.hear_leader(answer, trio.current_time())
        return None

    async def ask(
        self, transport: Transport, request: wire.Join | wire.CallOff
    ) -> wire.Welcome | wire.Refused | None:
        """Go through the handshake. `None` means that we should dial again."""
        settings = self._settings
        self._waiting_for = _NOT_ANSWERED
        leader = Conversation(transport, "dialler", self._answer_seconds, self._answer_seconds)
        try:
            answer = await make_request(leader, request, settings.credentials, settings.network)
            if isinstance(answer, wire.Retry):
                self.failed(answer.detail or "it said to try again")
                return None
            if not isinstance(answer, wire.Welcome):
                raise ProtocolError(f"an unexpected {wire.tag(answer)!r} while dialling")
        except Refusal as refusal:
            return refusal.message
        except ProtocolError as violation:
            self.failed(f"what answers there is no leader: {violation}")
        except TooSlow:
            self._answer_seconds *= 2
            self.failed(_NOT_ANSWERED)
        except PeerLost as loss:
            self.failed(str(loss))
        else:
            # One that has met a leader may not lead, or a failure could split the replica in two.
            self._may_lead = False
            self._waiting_for = ""
            if isinstance(answer, wire.Wait):
                holder = f"the holder of seat {request.rank}"
                self._waiting_for = f"it is still finding out whether {holder} lives"
            leader.hand_over()
            return answer
        return None


class _Race:
    """The dials of one `connect`."""

    def __init__(self, nursery: trio.Nursery, found: list[Transport | Listener]) -> None:
        self.nursery = nursery
        self.found = found
        self.dials: list[trio.CancelScope] = []  # Under way, oldest first.
        self.a_dial_failed = trio.Event()
        self.held = HeldError()  # So that the nursery wraps no `BindError` or Ctrl-C in a group.
