"""The wording of errors: what happened, where, and what to try."""

import errno
import socket

from .._errors import AssemblyTimeout, BindError, JoinRefused, LeaderUnreachable, RankLost
from .._events import LossReason, RefusalReason
from .._protocol import messages as wire
from .._util.address import Address
from .._util.text import from_ranges, name_process, name_ranks, printable

_LOSSES = {
    LossReason.DISCONNECTED: (
        "disconnected: {}. Its process was probably killed: see its log, and its host's for an "
        "out-of-memory kill."
    ),
    LossReason.SILENT: (
        "went silent: {}. It is frozen or cut off, or it blocked its event loop. Run blocking "
        "work in a thread or inside allow_silence(), or raise silence_timeout."
    ),
    LossReason.RAISED: "raised {}",
    LossReason.CANCELLED: "was cancelled: {}. To end a replica on purpose, call shutdown().",
    LossReason.LEFT: (
        "left: {}. Call finish() on every rank to wait for each other, or shutdown() to end "
        "them all on purpose."
    ),
    LossReason.PROTOCOL: "broke the protocol: {}. Check that all ranks run compatible releases.",
}

_REFUSALS = {
    RefusalReason.VERSION: "Install compatible releases on all nodes.",
    RefusalReason.SECRET: "Give every rank the same secret.",
    RefusalReason.TLS: "Check the TLS settings and certificates of both sides.",
    RefusalReason.NAME: "If these are two jobs, give each a port of its own; else the same name.",
    RefusalReason.NNODES: "Give every rank the same nnodes, which counts the leader.",
    RefusalReason.RANK: "Number the workers from 1 to nnodes - 1.",
    RefusalReason.CONFIG: "Start every rank with the same settings.",
    RefusalReason.DUPLICATE: "Give each node a rank of its own, or stop the leftover process.",
    RefusalReason.OTHER: "See the leader's log.",
}

_BIND_FAILURES = {
    errno.EADDRINUSE: "Stop the process that holds the port, or choose another port.",
    errno.EADDRNOTAVAIL: (
        "This machine does not own that address. If it is forwarded here, give `bind` a local "
        "one, such as ':{port}'; otherwise check that this node is meant to be rank 0."
    ),
    errno.EACCES: "Choose a port above 1023.",
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
}


def rank_lost(end: wire.End) -> RankLost:
    reason = LossReason(end.kind)
    what = _LOSSES[reason].format(printable(end.detail))
    return RankLost(
        f"{name_process(end.rank, end.host, end.pid)} {what}",
        rank=end.rank,
        reason=reason,
        detail=end.detail,
        data=end.data,
        host=end.host,
        pid=end.pid,
    )


def join_refused(leader: Address, refused: wire.Refused) -> JoinRefused:
    known = refused.reason in _REFUSALS
    reason = RefusalReason(refused.reason) if known else RefusalReason.OTHER
    return JoinRefused(
        f"refused at {leader}: {printable(refused.detail)}. {_REFUSALS[reason]}", reason=reason
    )


def assembly_timeout(nnodes: int, roll: wire.TimedOut | None) -> AssemblyTimeout:
    if roll is None or not roll.missing:
        return AssemblyTimeout(
            "every worker joined, but only as the deadline passed. Raise the timeout.", missing=()
        )
    missing = from_ranges(roll.missing)
    notes = "".join(f"\n  {printable(note)}" for note in roll.notes)
    return AssemblyTimeout(
        f"only {nnodes - 1 - len(missing)} of {nnodes - 1} workers joined before the deadline; "
        f"missing {name_ranks(missing)}. Check that they were started and can reach the leader, "
        f"or raise the timeout.{notes}",
        missing=missing,
    )


def leader_unreachable(
    leader: Address, cause: str | Exception, *, timed_out: bool = True
) -> LeaderUnreachable:
    advice = "Check that rank 0 is running and that this address reaches it"
    advice += ", or raise the timeout." if timed_out else "."
    if isinstance(cause, socket.gaierror) or ".svc" in leader.host:
        advice += (
            " In Kubernetes, a pod's name resolves only once the pod is ready, unless its "
            "headless Service sets publishNotReadyAddresses: true."
        )
    return LeaderUnreachable(
        f"could not reach the leader at {leader}: {printable(str(cause))}. {advice}"
    )


def bind_error(address: Address, cause: OSError) -> BindError:
    advice = _BIND_FAILURES.get(cause.errno or 0, "Check `addr` and `bind`.")
    return BindError(
        f"binding the rendezvous address {address} failed: {cause.strerror or cause}. "
        + advice.format(port=address.port)
    )
