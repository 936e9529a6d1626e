"""The launcher's words: "node 1" is a launcher, "RANK 3" is a child, and settings are flags.

The library calls each of its processes a rank, and its advice names Python arguments. Someone who
runs a launcher has never seen those, and takes "rank 1" for the child whose RANK is 1. So the
launcher words the library's errors and log records itself, from their fields. The text inside a
field suits both, and is shown as it is.
"""

import errno
import logging
import os
import re
from collections.abc import Iterable
from typing import Any

from trio_replica import (
    AssemblyTimeout,
    BindError,
    JoinRefused,
    LeaderUnreachable,
    LossReason,
    RankLost,
    RefusalReason,
    ReplicaError,
    format_ranks,
    printable,
)
from trio_replica_commands.plumbing import sentence

_POD_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")

# For a node that has disconnected, the advice depends on where we run.
_LOSSES = {
    LossReason.SILENT: (
        "went silent",
        "Its host is down, frozen or cut off. If it is only slow, raise --silence-timeout.",
    ),
    LossReason.CANCELLED: ("left", "See its log."),
    LossReason.LEFT: ("left", "See its log."),
    LossReason.PROTOCOL: ("broke the protocol", "Check that all nodes run compatible releases."),
}

# For a wrong secret, the advice is the error's `hint`.
_REFUSALS = {
    RefusalReason.VERSION: "Install compatible releases on all nodes.",
    RefusalReason.TLS: "Check the TLS settings and certificates of both sides.",
    RefusalReason.NAME: (
        "If these are two jobs, give each a port of its own. If they are one, give every node "
        "the same --name."
    ),
    RefusalReason.NNODES: "Give every node the same --nnodes, which counts the leader.",
    RefusalReason.RANK: "Number the workers from 1 to --nnodes minus 1.",
    RefusalReason.CONFIG: "Start every node with the same settings.",
    RefusalReason.DUPLICATE: "Give each node a --rank of its own, or stop the leftover launcher.",
    RefusalReason.PROTOCOL: "Check that all nodes run compatible releases.",
    RefusalReason.STOPPED: "To run the job again, start it afresh on every node.",
    RefusalReason.OTHER: "See the leader's log.",
}

_BIND_FAILURES = {
    errno.EADDRINUSE: "Stop the process that holds the port, or choose another port.",
    errno.EADDRNOTAVAIL: (
        "This machine does not own that address. If it is forwarded here, give --bind a local "
        "one, such as ':{port}'; otherwise check that this node is meant to be node 0."
    ),
    errno.EACCES: "Choose a port above 1023.",
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
}


def name_nodes(ranks: Iterable[int]) -> str:
    ranks = list(ranks)
    return f"node{'' if len(ranks) == 1 else 's'} {format_ranks(ranks)}"


def _name_launcher(rank: int, host: str, pid: int) -> str:
    return f"node {rank} ({printable(host)}, pid {pid})"


# Errors


def describe_error(error: ReplicaError, *, automatic: bool = False) -> str:
    """What happened and what to try, safe to show. `automatic` says that we have --rank auto."""
    match error:
        case LeaderUnreachable():
            return _describe_unreachable(error, automatic)
        case AssemblyTimeout():
            return _describe_timeout(error)
        case JoinRefused():
            what = sentence(f"refused at {error.addr}", error.detail)
            return f"{what} {_REFUSALS.get(error.reason, error.hint)}"
        case BindError():
            what = sentence(f"binding the rendezvous address {error.addr} failed", error.detail)
            advice = _BIND_FAILURES.get(error.errno or 0, "Check --addr and --bind.")
            port = error.addr.rpartition(":")[2]
            return f"{what} {advice.format(port=port)}"
    return str(error)


def describe_loss(lost: RankLost) -> str:
    who = _name_launcher(lost.rank, lost.host, lost.pid)
    if lost.reason == LossReason.DISCONNECTED:
        return f"{who} {sentence('disconnected', lost.detail)} {_advise_on_a_kill(lost)}"
    if lost.reason != LossReason.RAISED:
        verb, advice = _LOSSES[lost.reason]
        return f"{who} {sentence(verb, lost.detail)} {advice}"
    detail = printable(lost.detail).strip()
    if not detail:
        return f"{who} failed. See its log."
    return f"{who} failed: {detail}"


def _advise_on_a_kill(lost: RankLost) -> str:
    """A killed launcher logs nothing, so the other nodes must say who may know the reason."""
    guess = "Its launcher was probably killed"
    if not lost.closed_in_order:
        guess += ", unless the network broke the connection"
    return f"{guess}. A common reason is running out of memory: {_where_a_kill_shows(lost.host)}."


def _where_a_kill_shows(host: str) -> str:
    """That node most likely runs under the same scheduler as this one."""
    job = os.environ.get("SLURM_JOB_ID", "")
    if job.isdecimal():  # Slurm comes first, since its own nodes may be pods.
        return f"look for OUT_OF_MEMORY in `sacct -j {job}`, and in that host's `dmesg` for a kill"
    if os.environ.get("KUBERNETES_SERVICE_HOST"):
        # People paste this command into a shell, and a peer may call its host anything.
        pod = host if _POD_NAME.fullmatch(host) else "POD"
        return (
            f"look for OOMKilled in `kubectl describe pod {pod}`. If one process exceeds a "
            "container's limit, all of them may be killed"
        )
    return "see its log, and look in that host's dmesg for an out-of-memory kill"


def _describe_unreachable(error: LeaderUnreachable, automatic: bool) -> str:
    text = sentence(f"could not reach the leader at {error.addr}", error.detail)
    text += " Check that node 0 is running and that this address reaches it"
    if error.timed_out:
        text += ", or raise --timeout"
    text += "."
    if automatic:
        text += (
            " A node without a rank leads only if this address resolves to its own host and, "
            "with TLS, if it has a server's certificate. If the address is forwarded, give one "
            "node --rank 0."
        )
    if error.hint:
        text += f" {error.hint}"
    return text


def _describe_timeout(error: AssemblyTimeout) -> str:
    if not error.missing:
        return "every worker joined, but only as the deadline passed. Raise --timeout."
    workers = error.nnodes - 1
    notes = "".join(f"\n  {printable(note)}" for note in error.notes)
    return (
        f"only {workers - len(error.missing)} of {workers} workers joined before the deadline; "
        f"missing {name_nodes(error.missing)}. Check that they were started and can reach the "
        f"leader, or raise --timeout.{notes}"
    )


# Log records


def word_record(record: logging.LogRecord) -> bool:
    """A logging filter that gives the library's records our words, and lets everything through."""
    if record.name != "trio_replica":
        return True
    facts = vars(record)
    text = _describe_facts(facts)
    if text is not None:
        if facts.get("last_of_burst"):
            text += " (more like this are not logged for a minute)"
        record.msg, record.args = "%s", (text,)
    return True


def _describe_facts(facts: dict[str, Any]) -> str | None:
    """`None` if the library's own line names no rank, and so suits us as it is."""
    match facts:
        case {"settings": {"rank": int(rank), "nnodes": nnodes}, "detail": detail}:
            return f"node {rank} of {nnodes} ({detail})"
        case {"event": "joined", "rank": 0}:
            return f"a worker joined: {_name_peer(facts)}"
        case {"event": "joined"}:
            return f"joined as {_name_peer(facts)}"
        case {"event": "waiting", "joined": joined, "nnodes": nnodes, "missing": missing}:
            return f"{joined} of {nnodes - 1} workers have joined; missing {name_nodes(missing)}"
        case {"event": "dropped", "rank": None, "detail": detail}:
            return f"{_name_peer(facts)} dropped out while this node had no seat: {detail}"
        case {"event": "dropped", "detail": detail}:
            return f"{_name_peer(facts)} dropped out before assembly: {detail}"
        case {"event": "departed", "peer_host": host, "peer_pid": pid, "detail": detail}:
            return f"a node without a seat ({host}, pid {pid}) has gone: {detail}"
        case {"event": "assembled", "replica_id": replica_id, "attempt": attempt} if attempt:
            return f"re-formed: replica {replica_id}, attempt {attempt}"
        case {"event": "stepping_down"}:
            return "leaving the port to another launcher on this host, which is to be node 0"
        case {"event": "stopped"}:
            return "the replica will not re-form, because another node was asked to stop"
    return None


def _name_peer(facts: dict[str, Any]) -> str:
    return _name_launcher(facts["peer_rank"], facts["peer_host"], facts["peer_pid"])
