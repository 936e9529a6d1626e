"""Test hosts in network namespaces, on a switch in another. No packet or lookup can leave them."""

import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

HANG_SECONDS = 60

# `ip netns exec` has already made the mounts private.
_BOOT = """
for file in hosts resolv.conf nsswitch.conf; do mount --bind "$1/$file" "/etc/$file"; done
basename "$1" > /proc/sys/kernel/hostname
shift
exec "$@"
"""


def _run(*argv, **options):
    done = subprocess.run(argv, text=True, capture_output=True, timeout=HANG_SECONDS, **options)
    assert done.returncode == 0, f"{argv}: {done.stderr}"
    return done.stdout


@contextmanager
def open_network():
    with ExitStack() as cleanup:
        yield Network(cleanup)


class Namespace:
    def __init__(self, cleanup):
        self._cleanup = cleanup
        self.id = f"trio-replica-{uuid.uuid4().hex[:12]}"
        _run("ip", "netns", "add", self.id)
        cleanup.callback(_run, "ip", "netns", "delete", self.id)
        self.ip_commands("link set lo up")

    def ip_commands(self, *commands):
        return _run("ip", "-n", self.id, "-batch", "-", input="\n".join(commands))

    def run(self, *argv, **options):
        return _run("ip", "netns", "exec", self.id, *argv, **options)

    def spawn(self, *argv):
        process = Process(["ip", "netns", "exec", self.id, *map(str, argv)])
        self._cleanup.callback(process.close)
        return process


class Network:
    def __init__(self, cleanup):
        self._cleanup = cleanup
        self._folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        self._hosts = []
        self._names = {}
        self._switch = Namespace(cleanup)
        self._switch.ip_commands("link add switch up type bridge mcast_snooping 0")

    def add_host(self, name, *, ip=None, ipv6=False):
        """Plug in a host. Every host learns its name."""
        number = len(self._hosts) + 1
        ip = ip or (f"2001:db8::{number}" if ipv6 else f"192.0.2.{number}")  # for examples only
        host = Host(self._cleanup, self._folder / name, ip)
        self._switch.ip_commands(
            f"link add to-{name} type veth peer eth0 netns {host.id}",
            f"link set to-{name} master switch up",
        )
        if ipv6:
            host.ip_commands("address delete 127.0.0.1/8 dev lo")
        address = f"{ip}/64 nodad" if ipv6 else f"{ip}/24"
        host.ip_commands(f"address add {address} dev eth0", "link set eth0 up")
        self._hosts.append(host)
        self.add_name(name, host)
        return host

    def add_name(self, name, host):
        """Every host learns this name, which follows `host` if it moves."""
        self._names[name] = host
        self._publish_names()

    def _publish_names(self):
        for host in self._hosts:
            host.set_names({name: known.ip for name, known in self._names.items()})

    def add_hosts(self, count, **options):
        return [self.add_host(f"node{number}", **options) for number in range(count)]

    def unplug(self, host):
        self._switch.ip_commands(f"link set to-{host.name} down")

    def plug_in(self, host):
        self._switch.ip_commands(f"link set to-{host.name} up")

    def vanish(self, host):
        """Unplug it so that no sender is told, as if it were behind a router.

        After a plain `unplug`, ARP fails, and within seconds a dial ends with "No route to host".
        """
        (link,) = json.loads(host.run("ip", "-json", "link", "show", "eth0"))
        entry = f"{host.ip} lladdr {link['address']} dev eth0 nud permanent"
        for other in self._hosts:
            if other is not host:
                other.ip_commands(f"neighbour replace {entry}")
        self.unplug(host)

    def cut_power(self, host):
        """Its cable goes first, so that nobody hears its connections close."""
        self.vanish(host)
        for pid in _run("ip", "netns", "pids", host.id).split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)

    def move(self, host, ip):
        """Give it another IPv4 address, and point its names there."""
        host.ip_commands(f"address delete {host.ip}/24 dev eth0", f"address add {ip}/24 dev eth0")
        host.ip = ip
        self._publish_names()

    def delay(self, host, milliseconds, jitter):
        """Delay both directions of one host's cable. Not every kernel has netem, so use VDE."""
        near, far, hub = f"a-{host.name}", f"b-{host.name}", self._folder / f"hub-{host.name}"
        self._switch.ip_commands(
            f"link add via-{host.name} up type bridge mcast_snooping 0",
            f"link set to-{host.name} master via-{host.name}",
            f"tuntap add {near} mode tap",
            f"tuntap add {far} mode tap",
            f"link set {near} master via-{host.name} up",
            f"link set {far} master switch up",
        )
        self._switch.spawn("vde_switch", "--hub", "--tap", near, "--sock", hub)
        _wait_until((hub / "ctl").exists)
        self._switch.spawn(
            "wirefilter", "-v", f"{hub}:tap://{far}", "-d", f"{milliseconds}+{jitter}"
        )
        _wait_until(lambda: "LOWER_UP" in self._switch.ip_commands(f"link show {far}"))


class Host(Namespace):
    def __init__(self, cleanup, folder, ip):
        super().__init__(cleanup)
        self.name, self.ip, self._folder = folder.name, ip, folder
        self._boot = ["unshare", "--uts", "sh", "-ec", _BOOT, "boot", folder]
        folder.mkdir()
        (folder / "nsswitch.conf").write_text("hosts: files dns\n")
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")  # its own, where none runs

    def set_names(self, addresses):
        lines = [f"{ip} {name}\n" for name, ip in addresses.items()]
        (self._folder / "hosts").write_text("".join(lines))

    def python(self, *args):
        return self.spawn(*self._boot, sys.executable, *args)

    def command(self, *argv):
        """The command line that runs `argv` on this host, for `lab.spawn`."""
        return ["ip", "netns", "exec", self.id, *self._boot, *argv]

    def launcher(self, *args):
        return self.command(sys.executable, "-m", "trio_replica", "run", *args)

    def rank(self, rank, nnodes, addr="node0", **options):
        """Start `network_rank`, with these arguments for `open_replica`."""
        arguments = {"addr": addr, "rank": rank, "nnodes": nnodes, **options}
        return self.python(Path(__file__).with_name("network_rank.py"), json.dumps(arguments))

    def drop_incoming(self, match):
        """On arrival, so that the sender's kernel is told nothing."""
        chain = f"type filter hook input priority 0; iifname eth0 {match} counter drop;"
        self.run("nft", "-f", "-", input=f"table inet faults {{\nchain input {{ {chain} }}\n}}\n")

    def stop_dropping(self):
        self.run("nft", "delete", "table", "inet", "faults")

    def unanswered_dials(self, ip, port):
        """The local address of each connection that this host is still trying to make there."""
        table = self.run("ss", "-Htn", "state", "syn-sent", "dst", f"{ip}:{port}")
        return {line.split()[-2] for line in table.splitlines()}

    def limit_sending(self, rate):
        self.run("tc", *f"qdisc add dev eth0 root tbf rate {rate} burst 32k latency 50ms".split())

    def ask_a_dead_name_server_first(self):
        """Each lookup then waits for the resolver's own 5 s, before it reads the hosts file."""
        (self._folder / "nsswitch.conf").write_text("hosts: dns files\n")
        (self._folder / "resolv.conf").write_text("nameserver 127.0.0.1\noptions attempts:1\n")
        chain = "type filter hook input priority 0; udp dport 53 drop;"
        self.run("nft", "-f", "-", input=f"table inet dns {{\nchain input {{ {chain} }}\n}}\n")

    def dropped_packets(self):
        return sum(map(int, re.findall(r"packets (\d+)", self.run("nft", "list", "ruleset"))))


class Process:
    """A process that takes and prints lines of JSON."""

    def __init__(self, argv):
        self.seen = []
        self._popen = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env={key: value for key, value in os.environ.items() if "TRIO_REPLICA" not in key},
            start_new_session=True,
        )
        self.pid = self._popen.pid

    def tell(self, *command):
        self._popen.stdin.write(json.dumps(command).encode() + b"\n")

    def expect(self, what):
        """Skip to the next report of `what`, and return it."""
        deadline, output = time.monotonic() + HANG_SECONDS, self._popen.stdout
        while select.select([output], [], [], max(deadline - time.monotonic(), 0))[0]:
            line = output.readline()
            assert line, f"it exited before {what}, having said {self.seen}"
            self.seen.append(report := json.loads(line))
            if report["what"] == what:
                return report
        raise AssertionError(f"no {what} in {HANG_SECONDS} s, only {self.seen}")

    def wait(self):
        return self._popen.wait(HANG_SECONDS)

    def kill(self):
        if self._popen.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self.wait()

    def close(self):
        self.kill()
        self._popen.stdin.close()
        self._popen.stdout.close()


def entered(ranks):
    for rank in ranks:
        rank.expect("entered")
    return ranks


def _wait_until(condition):
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
