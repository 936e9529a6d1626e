"""The simulated machines, their names and ports, and the wires between them."""

import dataclasses
import ipaddress
import itertools
import math
import os
import random
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Protocol

import trio

from ..._util.address import is_loopback
from .._trace import Recorder
from .waiting import Timers

ANY_IPV4, ANY_IPV6 = "0.0.0.0", "::"
LOOPBACK_IPV4, LOOPBACK_IPV6 = "127.0.0.1", "::1"
EPHEMERAL_PORTS = range(32768, 61000)
_FIRST_IP = ipaddress.IPv4Address("10.0.0.1")

# A turn is one Ethernet packet on a very thin link. On a faster one it is several, since
# simulating each packet of a megabyte would be slow and would show nothing more.
_SMALLEST_TURN = 1448
_LARGEST_TURN = 16 * 1024
_TURN_SECONDS = 0.01


def os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


@dataclasses.dataclass(eq=False)
class Binding:
    """A socket's claim on a port. The connections that the socket accepts share the claim."""

    ip: str
    port: int
    options: Mapping[str, int]
    listener: Any = None  # the `Socket`, while it listens
    users: int = 1
    held_until: float = 0.0  # the end of TIME_WAIT

    def covers(self, ip: str) -> bool:
        if self.ip == ANY_IPV6:
            return ":" in ip or not self.options["IPV6_V6ONLY"]
        return self.ip == ip or (self.ip == ANY_IPV4 and ":" not in ip)

    def conflicts_with(self, holder: "Binding") -> bool:
        if holder is self or not (self.covers(holder.ip) or holder.covers(self.ip)):
            return False
        if self.options["SO_REUSEPORT"] and holder.options["SO_REUSEPORT"]:
            return False
        both_reuse = self.options["SO_REUSEADDR"] and holder.options["SO_REUSEADDR"]
        return holder.listener is not None or not both_reuse


@dataclasses.dataclass(eq=False, repr=False)
class Host:
    """One machine."""

    cluster: "Cluster"
    name: str
    ip: str
    powered: bool = True
    power_cuts: int = 0
    on_power_cut: dict[Callable[[], None], None] = dataclasses.field(default_factory=dict)
    bindings: dict[int, list[Binding]] = dataclasses.field(default_factory=dict)  # by port

    def holders(self, port: int) -> list[Binding]:
        """The claims on this port. Those that have lapsed are forgotten here."""
        now = self.cluster.timers.now()
        held = [each for each in self.bindings.pop(port, ()) if each.users or now < each.held_until]
        if held:
            self.bindings[port] = held
        return held

    def end_processes(self) -> None:
        """Call each of `on_power_cut`, latest first, so that children go before parents."""
        while self.on_power_cut:
            next(reversed(self.on_power_cut))()


Path = tuple[Host, Host]  # from, to
Latency = tuple[float, float]  # the least, the most


class Sender(Protocol):
    """What a bottleneck needs of a `Pipe`."""

    def sendable(self) -> int:
        """How many bytes it would put on the wire now."""

    def put_on_wire(self, most: int) -> None:
        """Send up to so many bytes."""

    def pump(self) -> None:
        """Send the rest, or queue for whichever bottleneck is now in the way."""


class Bottleneck:
    """One direction of a thin link, which the connections that cross it take turns to use."""

    def __init__(self, timers: Timers, bytes_per_second: float) -> None:
        self._timers = timers
        self._rate = bytes_per_second
        self._turn = int(min(max(self._rate * _TURN_SECONDS, _SMALLEST_TURN), _LARGEST_TURN))
        self._queue: dict[Sender, None] = {}
        self._busy = False

    def join(self, sender: Sender) -> None:
        self._queue[sender] = None
        if not self._busy:
            self._begin_turn()

    def reroute(self) -> None:
        """The links have changed, so each sender must look again at what is in its way."""
        waiting, self._queue = self._queue, {}
        for sender in waiting:
            sender.pump()

    def _begin_turn(self) -> None:
        while self._queue:
            sender = next(iter(self._queue))
            size = min(sender.sendable(), self._turn)
            if size:
                self._busy = True
                self._timers.call_later(size / self._rate, partial(self._end_turn, sender, size))
                return
            del self._queue[sender]
        self._busy = False

    def _end_turn(self, sender: Sender, size: int) -> None:
        if sender in self._queue:
            del self._queue[sender]
            sender.put_on_wire(size)
            sender.pump()
        self._begin_turn()


def _key(name: str) -> str:
    return name.lower().removesuffix(".")


class Cluster:
    """All the machines of one simulation.

    Dicts stand in for sets wherever they are iterated, since order must follow the seed.
    """

    def __init__(self, seed: int, latency: Latency) -> None:
        self.random = random.Random(f"network {seed}")
        self.timers = Timers()
        self.recorder = Recorder()
        self.closed = False
        self._mended_at = -math.inf
        self.opened_at = time.time()
        # What `time.time()` shows when trio's clock shows 0. It is whole seconds, so that a time
        # has as many digits in every run, and a message that holds one is as long.
        self.epoch = math.ceil(self.opened_at - self.timers.now())
        # The virtual times at which files were written.
        self.write_times: dict[str, float] = {}  # by path, until a node has looked at the file
        self.file_times: dict[object, float] = {}  # from then on, by version of the file
        self.pids = itertools.count(1000)
        self.hosts: dict[str, Host] = {}
        self.bottlenecks: dict[Path, Bottleneck] = {}
        # Called whenever a path opens or closes: for held bytes, and then for keepalives.
        self.retransmitters: dict[Callable[[], None], None] = {}
        self.keepalives: dict[Callable[[], None], None] = {}
        # The machines share these, so that two do not agree on a port by luck.
        self.ephemeral_ports = itertools.cycle(EPHEMERAL_PORTS)
        self._by_ip: dict[str, Host] = {}
        self._answers: dict[str, Host | None] = {}
        self._lookup_delays: dict[str, float] = {}
        self._cuts: set[Path] = set()
        self._usual_latency = latency
        self._latencies: dict[Path, Latency] = {}

    def wall_time(self) -> float:
        return self.epoch + self.timers.now()

    # Machines and names

    def host(self, name: str) -> Host:
        """Return the machine of this name, which exists from its first mention."""
        if name not in self.hosts:
            ip = str(_FIRST_IP + len(self.hosts))
            self.hosts[name] = self._by_ip[ip] = Host(self, name, ip)
        return self.hosts[name]

    def host_at(self, ip: str) -> Host:
        """An address that nobody has is like a machine that is off: nothing answers there."""
        return self._by_ip.get(ip) or Host(self, ip, ip, powered=False)

    def set_power(self, host: Host, powered: bool) -> None:
        if host.powered != powered:
            host.powered = powered
            host.power_cuts += not powered
            self._mended_at = self.timers.now()
            self._paths_changed()
            if not powered:
                host.end_processes()
                host.bindings.clear()

    def set_name(self, name: str, host: Host | None, delay: float) -> None:
        self._answers[_key(name)] = host
        self._lookup_delays[_key(name)] = delay

    def knows(self, name: str) -> bool:
        """Whether this name or address means something in the simulation."""
        return _key(name) in self._answers or self._named(name) is not None

    def lookup_delay(self, name: str) -> float:
        return self._lookup_delays.get(_key(name), 0)

    def answer(self, name: str, asker: Host) -> Host:
        """What a lookup that ends now finds."""
        key = _key(name)
        if key in self._answers:
            host = self._answers[key]
            error = socket.EAI_AGAIN, "Temporary failure in name resolution"
        else:
            host = asker if is_loopback(key) else self._named(name)
            error = socket.EAI_NONAME, "Name or service not known (the simulated leader is node0)"
        if host is None:
            raise socket.gaierror(*error)
        return host

    async def look_up(self, name: str, asker: Host) -> Host:
        # Our own timers stop with the simulation, which a task of the test may outlive.
        delay = self.lookup_delay(name)
        if delay:
            await trio.sleep(delay)
        try:
            return self.answer(name, asker)
        except socket.gaierror:
            if not delay:  # Even a prompt refusal has to come from the name server.
                await trio.sleep(self.round_trip(asker, asker))
            raise

    def _named(self, name: str) -> Host | None:
        return self.hosts.get(name) or self.hosts.get(_key(name)) or self._by_ip.get(name)

    # Wires

    def latency(self, path: Path) -> float:
        least, most = self._latencies.get(path, self._usual_latency)
        return least + (most - least) * self.random.random()

    def round_trip(self, one: Host, other: Host) -> float:
        return self.latency((one, other)) + self.latency((other, one))

    def reaches(self, path: Path) -> bool:
        return path[1].powered and path not in self._cuts

    def connects(self, one: Host, other: Host) -> bool:
        return self.reaches((one, other)) and self.reaches((other, one))

    def cut(self, paths: Iterable[Path]) -> None:
        self._cuts.update(paths)
        self._paths_changed()

    def delay(self, paths: Iterable[Path], latency: Latency) -> None:
        self._latencies.update(dict.fromkeys(paths, latency))

    def throttle(self, paths: Iterable[Path], bytes_per_second: float) -> None:
        """Lead all these paths through one new bottleneck, in place of any earlier one."""
        bottleneck = Bottleneck(self.timers, bytes_per_second)
        self._set_bottlenecks(self.bottlenecks | dict.fromkeys(paths, bottleneck))

    def broken_until(self) -> float:
        """When the last bad link or power cut ended. Infinity while one lasts."""
        if self._has_bad_links() or not all(host.powered for host in self.hosts.values()):
            return math.inf
        return self._mended_at

    def _has_bad_links(self) -> bool:
        return bool(self._cuts or self._latencies or self.bottlenecks)

    def heal(self) -> None:
        if self._has_bad_links():
            self._mended_at = self.timers.now()
        self._cuts.clear()
        self._latencies.clear()
        self._paths_changed()
        self._set_bottlenecks({})

    def _set_bottlenecks(self, bottlenecks: dict[Path, Bottleneck]) -> None:
        old, self.bottlenecks = self.bottlenecks, bottlenecks
        for bottleneck in dict.fromkeys(old.values()):
            bottleneck.reroute()

    def _paths_changed(self) -> None:
        for callback in [*self.retransmitters, *self.keepalives]:
            callback()
