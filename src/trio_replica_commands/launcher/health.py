"""`--health-addr`: what an orchestrator, Prometheus or a person asks this node.

Anyone who can reach the port may ask, and a child's error may hold a password. So only `/stacks`
has text that is not our own, and it answers only the job's user and root.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import trio
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from trio_replica import RankLost, printable
from trio_replica.launching import Address, is_loopback
from trio_replica_commands import http

from .blame.failure import Failure, Kind, on_node
from .blame.history import PastAttempt, summarize
from .job import Job
from .readiness.owners import user_at
from .status import NodeStatus, State

logger = logging.getLogger("trio_replica.run")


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
    listeners = await http.open_listeners(address.host or None, address.port)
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
            await exchange.respond(200, metrics, http.PROMETHEUS_TEXT)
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


async def _stacks(launcher: Launcher) -> str:
    """A job of one node has no rendezvous port for `trio-replica status --stacks` to ask."""
    attempt = launcher.nodes[0].current
    if attempt and attempt.inquirer and attempt.is_live:
        with suppress(RankLost):
            return (await attempt.inquirer.survey()).describe()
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
    ages = (attempt.progress.seconds_since_progress() for attempt in attempts)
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
        "attempts": [_public_row(each) for each in node.history.with_the_current(node.state)],
    }


def _public_row(attempt: PastAttempt) -> PastAttempt:
    host = attempt.host and printable(attempt.host)
    return msgspec.structs.replace(attempt, error=None, host=host)


def _public_facts(failure: Failure) -> dict[str, Any]:
    return {
        "message": _public_message(failure),
        "kind": failure.kind,
        "rank": failure.node,
        "host": failure.host and printable(failure.host),
        "child_rank": failure.rank,
        "exit_code": failure.exit_code,
        "suspects": [
            {"rank": suspect.rank, "node": suspect.node, "host": printable(suspect.host)}
            for suspect in failure.suspects
        ],
    }


def _public_message(failure: Failure) -> str:
    if failure.kind == Kind.node_lost:
        return failure.message  # The library found this loss, and it hears nothing from children.
    what = summarize(failure)
    if failure.node is not None and failure.host is not None:
        what = on_node(failure.node, printable(failure.host), what)
    return f"{what}; see the launcher's log"


class _Metrics(Collector):
    """Labels hold only our own words and the numbers of seats, so a peer can add few series."""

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
        meaning = "Failed attempts seen by this node. The node to blame is empty if there is none."
        failures = CounterMetricFamily("trio_replica_failures", meaning, labels=["kind", "node"])
        # With one series from the start, their sum is 0 and not absent.
        for (kind, blamed), count in {(Kind.child, None): 0, **node.failures}.items():
            failures.add_metric([kind.value, "" if blamed is None else str(blamed)], count)
        yield failures
        meaning = "Times that this node re-formed to replace a preempted one."
        yield CounterMetricFamily("trio_replica_preemptions", meaning, value=node.preemptions)
        states = GaugeMetricFamily("trio_replica_state", "1 for this node's.", labels=["state"])
        for state in State:
            states.add_metric([state.value], state == node.state)
        yield states
