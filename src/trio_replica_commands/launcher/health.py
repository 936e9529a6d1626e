"""`--health-addr`: what an orchestrator, Prometheus or a person asks this node.

Anyone who can reach the port may ask, and a child's error may hold a password. So only `/stacks`
has text that is not our own, and it answers only the job's user and root.
"""

import ipaddress
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import trio
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from trio_replica import RankLost, printable
from trio_replica.launching import Address, is_loopback
from trio_replica_commands import http

from .diagnosis.facts import Kind
from .failure import Failure, on_node
from .job import Job
from .stacks.groups import describe_in_full
from .status import NodeStatus, State

logger = logging.getLogger("trio_replica.run")

_PROC = Path("/proc")
_ESTABLISHED = "01"  # a socket's state in /proc/net/tcp
_EVERY_UID = [b"0", b"0", b"4294967295"]  # /proc/self/uid_map, outside any user namespace
# Any local user can make us look for a client, and must not take every thread of trio's that way.
_ONE_CLIENT_AT_A_TIME = trio.CapacityLimiter(1)

_WHAT_HAPPENED = {
    Kind.child: "a child failed",
    Kind.hang: "the job hangs",
    Kind.probe: "a probe failed",
    Kind.drain: "the drain did not complete",
    Kind.signal: "the launcher got a signal",
    Kind.preemption: "it was preempted",
    Kind.before_attempt: "the --before-attempt command failed",
}


@dataclass(frozen=True)
class Launcher:
    """What the endpoints read. With `--local` there are several nodes, and the first leads."""

    job: Job
    nodes: list[NodeStatus]


async def serve(
    launcher: Launcher,
    address: Address,
    *,
    task_status: trio.TaskStatus[Any] = trio.TASK_STATUS_IGNORED,
) -> None:
    listeners = await trio.open_tcp_listeners(address.port, host=address.host or None)
    addr = str(Address(*listeners[0].socket.getsockname()[:2]))
    logger.info(f"health endpoints are at http://{addr}", extra={"health_addr": addr})
    if (
        launcher.job.serve
        and not launcher.job.readiness.any_probe
        and launcher.nodes[0].rank in (0, None)
    ):
        logger.warning(
            "/readyz will not ask the engine, and is 200 once it has started; give --probe"
        )
    await http.serve(listeners, partial(_answer, launcher), task_status=task_status)


async def _answer(launcher: Launcher, exchange: http.Exchange) -> None:
    exchange.require_method("GET")
    match exchange.path:
        case "/livez":
            await exchange.respond(200, "ok\n")
        case "/readyz" if _is_ready(launcher):
            await exchange.respond(200, "ok\n")
        case "/readyz":
            state = launcher.nodes[0].state
            await exchange.respond(503, f"{'unhealthy' if state == State.running else state}\n")
        case "/metrics":
            metrics = generate_latest(_Metrics(launcher))
            await exchange.respond(200, metrics, CONTENT_TYPE_LATEST)
        case "/status":
            status = msgspec.json.encode(_status(launcher))
            await exchange.respond(200, status + b"\n", http.JSON)
        case "/stacks":
            await _require_the_owner(launcher.job, exchange)
            await exchange.respond(200, await _stacks(launcher) + "\n")
        case _:
            raise http.HTTPError(404, "try /livez, /readyz, /metrics, /status or /stacks")


async def _require_the_owner(job: Job, exchange: http.Exchange) -> None:
    if job.status.health_addr is None or not is_loopback(job.status.health_addr.host):
        raise http.HTTPError(403, "/stacks needs a --health-addr on loopback, such as 127.0.0.1")
    addresses = exchange.addresses()
    user = await user_at(*addresses) if addresses else None
    if user is None:
        message = "cannot tell which user is asking; use `trio-replica status --stacks`"
        raise http.HTTPError(403, message)
    if user not in (0, os.geteuid()):
        raise http.HTTPError(403, "/stacks is only for the job's own user, and root")


async def user_at(theirs: Address, ours: Address) -> int | None:
    """The uid that owns the other end of one of our connections, or `None` if we cannot tell."""
    return await trio.to_thread.run_sync(
        _user_at, theirs, ours, abandon_on_cancel=True, limiter=_ONE_CLIENT_AT_A_TIME
    )


def _user_at(theirs: Address, ours: Address) -> int | None:
    """psutil knows a socket only by its process, and we may not inspect one of root's."""
    # A client on another host or in another namespace has no row, even if it dialled loopback.
    for table, size in ("tcp", 4), ("tcp6", 16):
        wanted = [_as_in_proc(theirs, size), _as_in_proc(ours, size), _ESTABLISHED]
        with suppress(OSError), open(_PROC / "net" / table) as rows:
            for _, local, remote, state, _, _, _, uid, _, inode, *_ in map(str.split, rows):
                # A socket that its process has closed has no inode, and is shown as root's.
                if [local, remote, state] == wanted and inode != "0":
                    return None if _stands_for_many_users(uid) else int(uid)
    return None


def _as_in_proc(address: Address, size: int) -> str:
    """There an address is written as 32-bit numbers, each in this machine's byte order."""
    packed = ipaddress.ip_address(address.host.removeprefix("::ffff:")).packed
    if len(packed) < size:  # An IPv6 socket shows an IPv4 peer so.
        packed = ipaddress.ip_address("::ffff:0:0").packed[:12] + packed
    words = (packed[start : start + 4] for start in range(0, len(packed), 4))
    host = "".join(f"{int.from_bytes(word, sys.byteorder):08X}" for word in words)
    return f"{host}:{address.port:04X}"


def _stands_for_many_users(uid: str) -> bool:
    """Inside a user namespace, all the users that it does not map are shown with one uid."""
    try:
        if (_PROC / "self/uid_map").read_bytes().split() == _EVERY_UID:
            return False
    except FileNotFoundError:  # This kernel has no user namespaces.
        return False
    try:
        return uid == (_PROC / "sys/kernel/overflowuid").read_text().strip()
    except OSError:
        return uid == "65534"  # the default


async def _stacks(launcher: Launcher) -> str:
    """A job of one node has no rendezvous port for `trio-replica status --stacks` to ask."""
    attempt = launcher.nodes[0].current
    if attempt and attempt.inquirer and attempt.is_live:
        with suppress(RankLost):
            return describe_in_full(await attempt.inquirer.stacks())
    raise http.HTTPError(503, "only node 0 has stacks, and only while the children run")


def _is_ready(launcher: Launcher) -> bool:
    return all(node.ready for node in launcher.nodes)


def _children(launcher: Launcher) -> list[dict[str, int | None]]:
    return [
        {"rank": child.rank, "pid": child.pid, "returncode": child.returncode}
        for node in launcher.nodes
        for child in node.launched()
    ]


def _seconds_since_progress(launcher: Launcher) -> float | None:
    attempts = [node.current for node in launcher.nodes if node.current]
    ages = (attempt.observer.progress.seconds_since_progress() for attempt in attempts)
    return min((round(age, 3) for age in ages if age is not None), default=None)


def _status(launcher: Launcher) -> dict[str, Any]:
    node = launcher.nodes[0]
    return {
        "state": node.state,
        "ready": _is_ready(launcher),
        "not_ready": next(filter(None, (each.why_not_ready() for each in launcher.nodes)), None),
        "rank": node.rank,
        "nnodes": launcher.job.meeting.rendezvous.nnodes,
        "missing": sorted(node.missing),
        "id": node.current.replica.id if node.current else None,
        "attempt": node.attempt,
        "restarts_left": launcher.job.restarts.max_restarts - node.restarts_spent,
        "seconds_since_progress": _seconds_since_progress(launcher),
        "children": _children(launcher),
        "spares": [{"host": printable(host), "pid": pid} for host, pid in node.spares.elements()],
        "last_failure": node.last_failure and _public_facts(node.last_failure),
    }


def _public_facts(failure: Failure) -> dict[str, Any]:
    return {
        "message": _public_message(failure),
        "kind": failure.kind,
        "rank": failure.rank,
        "host": failure.host and printable(failure.host),
        "child_rank": failure.child_rank,
        "exit_code": failure.exit_code,
        "suspects": [
            {"rank": suspect.rank, "node": suspect.node, "host": printable(suspect.host)}
            for suspect in failure.stacks.suspects
        ],
    }


def _public_message(failure: Failure) -> str:
    """The failure's own message may quote a child, a probe or a command, so this is a new one."""
    if failure.kind == Kind.node_lost:
        return failure.message  # The library found this loss, and it hears nothing from children.
    what = _WHAT_HAPPENED.get(failure.kind, "the launcher failed")
    if failure.child_rank is not None:
        what = f"RANK {failure.child_rank} failed"
    if failure.rank is not None and failure.host is not None:
        what = on_node(failure.rank, printable(failure.host), what)
    return f"{what}; see the launcher's log"


class _Metrics(Collector):
    """Labels hold only our own words, so no peer can add a series."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def collect(self) -> Iterator[Metric]:
        launcher, node = self._launcher, self._launcher.nodes[0]
        running = sum(child["returncode"] is None for child in _children(launcher))
        for name, meaning, value in (
            ("ready", "1 while every node is there and ready.", _is_ready(launcher)),
            ("rank", "This node's rank.", node.rank),
            ("nodes", "Nodes in the replica.", launcher.job.meeting.rendezvous.nnodes),
            ("nodes_missing", "Nodes that assembly is known to wait for.", node.nodes_missing),
            ("spares", "On the leader, the spares that stand by.", node.spares.total()),
            ("children", "Children running on this node.", running),
            ("attempt", "How often the replica has re-formed.", node.attempt),
            ("seconds_since_progress", "With --hang-timeout.", _seconds_since_progress(launcher)),
        ):
            # Without a value, as for a node that has no rank, the family has no sample.
            yield GaugeMetricFamily(f"trio_replica_{name}", meaning, value=value)
        yield CounterMetricFamily(
            "trio_replica_failures", "Failed attempts seen by this node.", value=node.failures
        )
        meaning = "Times that this node re-formed to replace a preempted one."
        yield CounterMetricFamily("trio_replica_preemptions", meaning, value=node.preemptions)
        states = GaugeMetricFamily("trio_replica_state", "1 for this node's.", labels=["state"])
        for state in State:
            states.add_metric([state.value], state == node.state)
        yield states
