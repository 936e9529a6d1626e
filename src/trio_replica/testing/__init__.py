"""A simulated cluster on trio's mock clock, for testing code that calls `open_replica()`.

Start with `open_simulation`. It gives a `Simulation`, whose `start` gives a `Node`. The manual's
page on the simulation says what is not simulated. These are the rules for what is.

**Seeds under pytest.** The plugin changes nothing until a test opens a simulation or has the mark,
or an option is given. ``@pytest.mark.replica_seeds(100)`` runs a test with the seeds 0 to 99, and
an argument named `replica_seed` receives the seed. ``--replica-seeds N`` applies to every marked
test, and to every test that takes `autojump_clock` in a module that imports `open_simulation` or
this package by name. A seed that is given to `open_simulation` wins over these and over
``--replica-seed N``. TLS works, but its bytes differ from run to run.

**Clocks.** On a node, `time.monotonic`, `time.perf_counter`, `time.time` and their ``_ns`` forms
show virtual time, and `time.time` starts within a second of the real time. A loop that only reads
the clock ends too. `time.sleep` holds up all the node's tasks, but not its kernel, threads or
children. A sleep runs on during a freeze, and what follows it waits for the thaw. These functions
are also replaced in modules' globals, closures and default arguments. If a tuple or a local
variable has held `time.sleep` since before the simulation opened, calling it fails the simulation.

**Threads.** `trio.to_thread.run_sync`, `trio.from_thread`, `trio.Path` and `trio.open_file` keep
trio's rules, and each process has its own default limiter. The threads are real, but take turns
with the event loop in an order that the seed picks. One takes up to 0.5 ms to start, and keeps its
turn until it waits. It may wait, in virtual time, in `time.sleep` or `trio.from_thread`, for a
`threading.Event`, `Condition`, `Semaphore` or `queue.Queue`, or for a lock that was made on a node.
The event loop may wait for those too, and is blocked meanwhile. Anything else that takes a thread
10 real seconds, such as `queue.SimpleQueue.get`, fails the simulation, and a thread that is stuck
in C is left behind as a daemon. When a process ends, its threads are unwound.

**Files.** They are real. A process that has been killed can no longer open one for writing, or
rename, remove or create one, so its lock files and temporary files stay behind. The attempt raises
a `BaseException`, which skips the rest of that `finally` clause. A file that it has open is flushed
as it closes. Nodes that are stopped as the simulation ends may tidy up. On a node, `os.stat` gives
the virtual time at which a node last opened the file for writing, created it or touched it. Any
other write counts from when a node first sees it.

**Addresses.** Each machine has one IPv4 address, ``10.0.0.1`` for `node0` and so on, and a loopback
of its own. `localhost` is ``::1`` and then ``127.0.0.1``. On a node, no lookup reaches the real
resolver; see `Simulation.dns`. Binding port 0 gives each machine a different port, so that a test
cannot pass because two happened to match.

**Connections.** `trio.socket.socket` gives a simulated socket, which shares its machine's ports
with the library's, and behaves as TCP does on Linux:

- Bytes arrive in order, but split anywhere. Each socket has two buffers of 128 KiB, so a sender
  blocks once 256 KiB are unread, and a round trip carries at most 128 KiB. A send buffer can be
  raised to 416 KiB.
- After a close or a crash, the kernel goes on sending what is in the send buffer. A socket sends a
  reset instead if it is closed with unread bytes, or if data arrives after the close.
- A server that closes a connection first holds its port for 60 s, against a bind without
  `SO_REUSEADDR`.
- A dial to a closed port is refused. If the backlog is full, or the machine is off or cut off, it
  tries again after 1, 2, 4... s, and fails with `ETIMEDOUT` after 127 s.
- If the peer vanishes with bytes to deliver, `ETIMEDOUT` comes after 924.6 s. An idle connection
  never notices, unless `SO_KEEPALIVE` is on. `TCP_USER_TIMEOUT`, which watches a rank inside
  `allow_silence`, also gives up on a live peer that leaves bytes waiting for that long.

These options act as on Linux: `SO_REUSEADDR`, `SO_REUSEPORT`, `IPV6_V6ONLY`, `SO_SNDBUF`,
`SO_ERROR`, `SO_ACCEPTCONN`, `SO_TYPE`, `SO_KEEPALIVE`, `TCP_KEEPIDLE`, `TCP_KEEPINTVL`,
`TCP_KEEPCNT`, `TCP_USER_TIMEOUT`, and `SO_LINGER` with 0 seconds. These can be set and read, but
have no effect: `TCP_NODELAY`, `TCP_QUICKACK`, `TCP_NOTSENT_LOWAT`, `SO_RCVBUF`, `IP_TOS` and
`IP_BIND_ADDRESS_NO_PORT`. Any other fails the simulation, and so do `sendto`, `sendmsg`,
`recvfrom`, `recvmsg`, `fileno`, `dup`, `detach` and `trio.lowlevel.wait_readable`.

A socket of the standard library can do only what never waits: `bind`, `listen`, `getsockname` and
options. That is enough to find a free port, or to hand a listener to trio.

**The test's own code** dials simulated names and addresses from a machine called ``test``, which
can be partitioned or slowed like any other. That holds for `query_status`, and for TCP sockets that
trio makes while the simulation is open. A custom socket factory or resolver that was set before the
simulation opened goes on serving everything else.
"""

from ._chaos.steps import ChaosResult, ChaosStep
from ._child import ChildProcess
from ._errors import NodeCrashed, SimulationError
from ._node import Node
from ._seeds import run
from ._simulation import Simulation, open_simulation
from ._trace import Trace, TraceEntry

__all__ = [
    "ChaosResult",
    "ChaosStep",
    "ChildProcess",
    "Node",
    "NodeCrashed",
    "Simulation",
    "SimulationError",
    "Trace",
    "TraceEntry",
    "open_simulation",
    "run",
]
