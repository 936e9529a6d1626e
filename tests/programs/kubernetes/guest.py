"""A running guest. It has no way out, and its two ways in are on this machine's loopback.

The guest's clock advances a nanosecond with each instruction, and skips ahead when it is idle. So
however slow or busy this machine is, the guest sees one steady CPU, and no timeout fires by
accident. Outages are measured by that clock.
"""

import ctypes
import json
import secrets
import shlex
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.programs.kubernetes.waiting import PATIENCE, expect, wait_until

PR_SET_PDEATHSIG = 1
KERNEL_OPTIONS = (
    "root=/dev/nvme0n1 rootwait rw quiet console=ttyS0 init=/opt/init panic=-1 "
    # The time stamp counter ticks once for each instruction.
    "tsc=reliable tsc_early_khz=1000000 "
    # These save work. With fixed addresses, QEMU translates Python's code only once.
    "norandmaps mitigations=off init_on_alloc=0 cryptomgr.notests nowatchdog apparmor=0 audit=0"
)


@dataclass
class Guest:
    api_port: int
    shell_port: int
    token: str
    certificate: Path
    now: float = 0  # In seconds, while `follow_clock` runs.

    def follow_clock(self):
        with suppress(OSError), self.start("python3 clock.py") as lines:
            for line in lines:
                self.now = float(line)

    def sleep(self, seconds):
        end = self.now + seconds
        wait_until(f"{seconds} s have passed in the guest", lambda: self.now >= end)

    @contextmanager
    def start(self, script):
        """Yield the lines that a script prints. After the block, printing more ends it."""
        with socket.create_connection(("127.0.0.1", self.shell_port), PATIENCE) as connection:
            connection.sendall(json.dumps([self.token, script]).encode() + b"\n")
            with connection.makefile(errors="replace") as lines:
                yield lines

    def run(self, script):
        with self.start(script) as lines:
            output = lines.read()
        expect(output.endswith("exit 0\n"), f"in the guest, {script!r} gave {output!r}")
        return output.removesuffix("exit 0\n")


@contextmanager
def boot(system, code_disk, certificate, console):
    """Yield a guest that has begun to boot. What it writes to its disks is thrown away."""
    guest = Guest(*free_ports(2), secrets.token_hex(16), certificate)
    options = f"{KERNEL_OPTIONS} token={guest.token}"
    ways_in = ",".join(
        f"hostfwd=tcp:127.0.0.1:{ours}-:{its}"
        for ours, its in [(guest.api_port, 6443), (guest.shell_port, 7000)]
    )
    scratch = "format=raw,snapshot=on,cache=unsafe"
    command = [
        *shlex.split("qemu-system-x86_64 -accel tcg -cpu qemu64 -smp 1 -m 4096"),
        *("-icount", "shift=0,sleep=off"),
        *shlex.split("-display none -vga none -no-reboot"),
        *("-serial", f"file:{console}", "-kernel", system / "kernel", "-append", options),
        *("-drive", f"file={system / 'disk'},{scratch},if=none,id=system"),
        *("-device", "nvme,drive=system,serial=system"),
        *("-drive", f"file={code_disk},{scratch},if=virtio"),
        *("-nic", f"user,model=virtio-net-pci,restrict=on,{ways_in}"),
    ]
    prctl = ctypes.CDLL(None).prctl
    # The kernel ends QEMU even if this program is killed.
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
    ) as qemu:
        try:
            yield guest
        finally:
            qemu.kill()


def free_ports(count):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports
