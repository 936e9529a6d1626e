"""The simulated machines, their names, and the wires between them."""

import ipaddress
import itertools
import math
import random
import socket
import time
from collections.abc import Callable, Iterable

import trio

from ..._util.address import is_loopback
from .._trace import Recorder
from .bottleneck import Bottleneck
from .ports import Ports, ephemeral_ports
from .waiting import Timers

_FIRST_IP = ipaddress.IPv4Address("10.0.0.1")


class Host:
    def __init__(self, name: str, ip: str, ports: Ports) -> None:
        self.name = name
        self.ip = ip
        self.ports = ports
        self.powered = True
        self.power_cuts = 0
        self.on_power_cut: dict[Callable[[], None], None] = {}

    def end_processes(self) -> None:
        """Call each of `on_power_cut`, latest first, so that children go before parents."""
        while self.on_power_cut:
            next(reversed(self.on_power_cut))()


Path = tuple[Host, Host]  # from, to
Latency = tuple[float, float]  # the least, the most


def _key(name: str) -> str:
    return name.lower().removesuffix(".")


class Cluster:
    """Dicts stand in for sets wherever they are iterated, since order must follow the seed."""

    def __init__(self, seed: int, latency: Latency) -> None:
        self.random = random.Random(f"network {seed}")
        self.timers = Timers()
        self.recorder = Recorder()
        self.closed = False
        # What `time.time()` shows when trio's clock shows 0. It is whole seconds, so that a time
        # has as many digits in every run, and a message that holds one is as long.
        self.epoch = math.ceil(time.time() - self.timers.now())
        # When nodes wrote files, by path, and whether the file itself has been given that time.
        self.file_times: dict[str, tuple[float, bool]] = {}
        self.pids = itertools.count(1000)
        self.hosts: dict[str, Host] = {}
        self.bottlenecks: dict[Path, Bottleneck] = {}
        # Called whenever a path opens or closes: for held bytes, and then for keepalives.
        self.retransmitters: dict[Callable[[], None], None] = {}
        self.keepalives: dict[Callable[[], None], None] = {}
        self._ephemeral_ports = ephemeral_ports()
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
            self.hosts[name] = self._by_ip[ip] = self._new_host(name, ip)
        return self.hosts[name]

    def host_at(self, ip: str) -> Host:
        """An address that nobody has is like a machine that is off: nothing answers there."""
        if (host := self._by_ip.get(ip)) is None:
            host = self._new_host(ip, ip)
            host.powered = False
        return host

    def _new_host(self, name: str, ip: str) -> Host:
        return Host(name, ip, Ports(self.timers.now, self._ephemeral_ports))

    def set_power(self, host: Host, powered: bool) -> None:
        if host.powered != powered:
            host.powered = powered
            host.power_cuts += not powered
            self._paths_changed()
            if not powered:
                host.end_processes()
                host.ports.forget()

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
        if (key := _key(name)) in self._answers:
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
        if delay := self.lookup_delay(name):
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
        least, most = self._usual_latency
        if self._latencies:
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

    def heal(self) -> None:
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
