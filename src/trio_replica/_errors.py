"""The errors that come out of a replica, and their wording: what happened, and what to try.

A message is worded for someone who calls the library, so it says "rank" and names arguments. A
program whose users know other words, as the launcher's do, makes its own message from the fields.
For that reason the text in a field names no argument, and says "seat 2" in place of "rank 2".
"""

import errno
import socket
from collections.abc import Iterable
from typing import Any

import trio

from ._events import EndingKind, LossReason, RefusalReason
from ._util.address import Address, quoted
from ._util.text import CLOSED_IN_ORDER, from_ranges, name_process, name_ranks, printable, sentence
from ._wire import messages as wire


class ReplicaError(Exception):
    """The base of this library's errors.

    Every message says what happened and what to try, with what peers wrote escaped. The wording
    may change, so a program should read the attributes. Every error can be pickled.

    This class itself is raised when `ask_leader` gets no answer, when a message is addressed to a
    rank that offers no channels, and when a channel's message cannot be read. If the body catches
    one of those, the replica goes on.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls __init__(*args), which lacks the subclasses' keywords.
        return _without_init, (type(self), self.args), self.__dict__


def _without_init(kind: type[ReplicaError], args: tuple[object, ...]) -> ReplicaError:
    return kind.__new__(kind, *args)


class AssemblyTimeout(ReplicaError, trio.TooSlowError):
    """Raised on entering a block, if `timeout` passes before every rank has joined.

    The leader raises it, and so does each worker that had joined. The body has not run. Check that
    the missing ranks were started and can reach the leader, and read their own errors. If they
    are only slow to start, raise `timeout`.

    Attributes:
        missing: The ranks that did not come, sorted. It is empty if the last one came just as the
            deadline passed. With automatic ranks, only its length means anything. A worker that
            joined, and gave up at an earlier deadline of its own, is listed only if all the
            others came.
        nnodes: How many ranks were expected, the leader included.
        notes: What the leader saw that may explain it, such as the latest refusals and drops.
            They are as the leader sent them, so pass each through `printable` to show it.
    """

    def __init__(
        self,
        message: str,
        *,
        missing: tuple[int, ...],
        nnodes: int = 0,
        notes: tuple[str, ...] = (),
    ) -> None:
        super().__init__(message)
        self.missing = missing
        self.nnodes = nnodes
        self.notes = notes


class LeaderUnreachable(AssemblyTimeout):
    """Raised on entering a worker's block, if `timeout` passes before a leader has let it in.

    `query_status` and `ask_leader` raise it too, if their one try fails. Check that rank 0 is
    running, and that `addr` reaches it from this host. A process that comes after the job has
    ended raises this too, since it cannot tell a leader that has gone from one yet to start.

    No leader has said who else is there, so `missing` is `(0,)`, `nnodes` is 0 and `notes` is
    empty.

    Attributes:
        addr: The address that was dialled, as `host:port`.
        detail: Why the last try failed. It may quote a peer, and is not escaped.
        hint: A sentence or two about a likely cause that `detail` does not show, or `""`.
        timed_out: False if a query failed before its deadline, so that more time would not help.
    """

    def __init__(
        self,
        message: str,
        *,
        addr: str = "",
        detail: str = "",
        hint: str = "",
        timed_out: bool = True,
    ) -> None:
        super().__init__(message, missing=(0,))
        self.addr = addr
        self.detail = detail
        self.hint = hint
        self.timed_out = timed_out


class BindError(ReplicaError):
    """Raised on entering the leader's block, if it cannot listen.

    If the port is taken, stop the process that holds it or choose another. If the address is not
    this machine's but is forwarded to it, give `bind` a local one.

    Attributes:
        addr: Where it tried to listen, as `host:port`. That is `bind`, if one was given.
        errno: The number of the `OSError`, such as `errno.EADDRINUSE`, or `None`.
        detail: The text of the `OSError`.
    """

    def __init__(
        self, message: str, *, addr: str = "", errno: int | None = None, detail: str = ""
    ) -> None:
        super().__init__(message)
        self.addr = addr
        self.errno = errno
        self.detail = detail


class JoinRefused(ReplicaError):
    """Raised on entering a worker's block, if it does not belong with the leader that it reached.

    It is raised at once, because trying again would not help. The leader goes on waiting, so
    correct the setting that `reason` names and start the worker again. `query_status` and
    `ask_leader` raise it too, for a wrong secret or TLS setting.

    Attributes:
        reason: What the two disagree on, as a `RefusalReason`.
        addr: The address that was dialled, as `host:port`.
        detail: The disagreement in words, with both values where there are two. It is as the
            leader sent it, so pass it through `printable` to show it.
        hint: For a wrong secret, what to do, given where this process found its own. Otherwise
            it is `""`.
    """

    def __init__(
        self,
        message: str,
        *,
        reason: RefusalReason,
        addr: str = "",
        detail: str = "",
        hint: str = "",
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.addr = addr
        self.detail = detail
        self.hint = hint


class NotNeeded(ReplicaError):
    """Raised on entering a spare's block, if the replica finishes or shuts down without it.

    Nothing went wrong. This is an exception only because the body cannot run without a rank.
    Catch it, and exit with 0.
    """


class RankLost(ReplicaError):
    """Raised by every rank's block, if a rank is lost after assembly.

    The body is cancelled first, and this is raised once it has unwound. A rank whose own body
    raised gets that exception instead. Every rank that can hear the leader names the same first
    cause, so start with the log of `rank`. To go on, enter a new block on every rank, or let
    `run_replica` do that.

    The message is escaped for display. `host`, `detail` and `data` are as that rank sent them.

    Attributes:
        rank: The rank that was lost.
        host: Its host's name.
        pid: Its process id.
        reason: How it was lost, as a `LossReason`. An exception and `fail()` are both `raised`.
        detail: Its exception in one line, the text that it gave to `fail()`, or what was seen of
            the loss.
        data: The JSON that it gave to `fail()`, or `None`.
        leaving: The ranks that had called `give_notice()`, sorted.
        final: True if no rank should restart, because some rank called `request_stop()` or
            `fail(..., final=True)`.
    """

    def __init__(
        self,
        message: str,
        *,
        rank: int,
        reason: LossReason,
        detail: str = "",
        data: Any = None,
        host: str = "",
        pid: int = 0,
        leaving: tuple[int, ...] = (),
        final: bool = False,
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.reason = reason
        self.detail = detail
        self.data = data
        self.host = host
        self.pid = pid
        self.leaving = leaving
        self.final = final

    @property
    def closed_in_order(self) -> bool:
        """Whether the rank disconnected by closing its end, as a killed process's kernel does.

        A reset does not count. That may come from a firewall, while the rank goes on running.
        """
        return self.reason == LossReason.DISCONNECTED and self.detail == CLOSED_IN_ORDER


class CollectiveMismatch(ReplicaError):
    """Raised by a collective, if the ranks called different ones at the same turn.

    Every caller raises it, once the last rank has called. The message says which ranks called
    what. Look for a branch that only some ranks take: all must call the same collectives in the
    same order. If every rank catches it, the replica goes on.
    """


_LOSSES = {
    LossReason.DISCONNECTED: (
        "disconnected",
        "Its process was probably killed: see its log, and its host's for an out-of-memory kill.",
    ),
    LossReason.SILENT: (
        "went silent",
        "It is frozen or cut off, or it blocked its event loop. Run blocking work in a thread or "
        "inside allow_silence(), or raise silence_timeout.",
    ),
    LossReason.CANCELLED: (
        "was cancelled",
        "To end a replica on purpose, call shutdown() rather than cancel a scope around its block.",
    ),
    LossReason.LEFT: (
        "left",
        "Call finish() on every rank to wait for each other, or shutdown() to end them all on "
        "purpose.",
    ),
    LossReason.PROTOCOL: ("broke the protocol", "Check that all ranks run compatible releases."),
}

_REFUSALS = {
    RefusalReason.VERSION: "Install compatible releases on all nodes.",
    RefusalReason.TLS: "Check the TLS settings and certificates of both sides.",
    RefusalReason.NAME: (
        "If these are two jobs, give each a port of its own. If they are one, give every rank "
        "the same name."
    ),
    RefusalReason.NNODES: "Give every rank the same nnodes, which counts the leader.",
    RefusalReason.RANK: "Number the workers from 1 to nnodes - 1.",
    RefusalReason.CONFIG: "Start every rank with the same settings.",
    RefusalReason.DUPLICATE: "Give each node a rank of its own, or stop the leftover process.",
    RefusalReason.PROTOCOL: "Check that all ranks run compatible releases.",
    RefusalReason.STOPPED: "To run the job again, start it afresh on every node.",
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
    detail = printable(end.detail).strip()
    if reason is not LossReason.RAISED:
        verb, advice = _LOSSES[reason]
        what = f"{sentence(verb, end.detail)} {advice}"
    elif end.exception and detail:
        what = f"raised {detail}"
    elif detail:
        what = f"failed: {detail}"
    else:
        what = "failed, without saying why. See its log."
    return RankLost(
        f"{name_process(end.rank, end.host, end.pid)} {what}",
        rank=end.rank,
        reason=reason,
        detail=end.detail,
        data=end.data,
        host=end.host,
        pid=end.pid,
        leaving=from_ranges(end.leaving),
        final=end.final,
    )


def final_loss(cause: wire.Cause) -> RankLost:
    """For a `fail(final=True)` that came too late to be the verdict."""
    who = cause.rank, cause.host, cause.pid
    return rank_lost(wire.End(EndingKind.RAISED, *who, cause.detail, cause.data, final=True))


def not_needed(end: wire.End) -> NotNeeded:
    how = "finished" if end.kind == EndingKind.FINISHED else "was shut down"
    start = f"this process was a spare, and was not needed. The replica {how}"
    return NotNeeded(sentence(start, end.detail))


def join_refused(leader: Address, refused: wire.Refused, secret_advice: str) -> JoinRefused:
    hint = ""
    if refused.reason == RefusalReason.SECRET:
        reason = RefusalReason.SECRET
        hint = secret_advice
    elif refused.reason in _REFUSALS:
        reason = RefusalReason(refused.reason)
    else:
        reason = RefusalReason.OTHER
    what = sentence(f"refused at {leader}", refused.detail)
    return JoinRefused(
        f"{what} {_REFUSALS.get(reason, hint)}",
        reason=reason,
        addr=str(leader),
        detail=refused.detail,
        hint=hint,
    )


def assembly_timeout(nnodes: int, roll: wire.TimedOut | None) -> AssemblyTimeout:
    if roll is None or not roll.missing:
        return AssemblyTimeout(
            "every worker joined, but only as the deadline passed. Raise the timeout.",
            missing=(),
            nnodes=nnodes,
        )
    missing = from_ranges(roll.missing)
    notes = "".join(f"\n  {printable(note)}" for note in roll.notes)
    return AssemblyTimeout(
        f"only {nnodes - 1 - len(missing)} of {nnodes - 1} workers joined before the deadline; "
        f"missing {name_ranks(missing)}. Check that they were started and can reach the leader, "
        f"or raise the timeout.{notes}",
        missing=missing,
        nnodes=nnodes,
        notes=tuple(roll.notes),
    )


def leader_unreachable(
    leader: Address,
    cause: str | Exception,
    *,
    timed_out: bool = True,
    automatic: bool = False,
    re_forming: bool = False,
) -> LeaderUnreachable:
    advice = "Check that rank 0 is running and that this address reaches it"
    advice += ", or raise the timeout." if timed_out else "."
    if automatic and not re_forming:
        advice += (
            " A process without a rank leads only if this address resolves to its own host and, "
            "with TLS, if it has a server's certificate. If the address is forwarded, give one "
            "node rank 0."
        )
    hints = []
    if re_forming:
        hints.append("The leader did not come back to re-form the replica.")
    if isinstance(cause, socket.gaierror) or ".svc" in leader.host:
        hints.append(
            "In Kubernetes, a pod's name resolves only once the pod is ready, unless its "
            "headless Service sets publishNotReadyAddresses: true."
        )
    hint = " ".join(hints)
    if hint:
        advice += f" {hint}"
    what = sentence(f"could not reach the leader at {leader}", str(cause))
    return LeaderUnreachable(
        f"{what} {advice}", addr=str(leader), detail=str(cause), hint=hint, timed_out=timed_out
    )


def no_answer(leader: Address, question: str, response: wire.Response | None) -> ReplicaError:
    what = f"the leader at {leader} did not answer {quoted(question)}"
    if response is None:
        return ReplicaError(f"{what}.")
    return ReplicaError(sentence(what, response.problem))


def no_channels(ranks: Iterable[int]) -> ReplicaError:
    return ReplicaError(
        f"channels are not offered by {name_ranks(ranks)}. Name only other ranks in `to`, or add "
        "the protocol's feature `channels` to the program that runs there."
    )


def bind_error(address: Address, cause: OSError) -> BindError:
    advice = _BIND_FAILURES.get(cause.errno or 0, "Check `addr` and `bind`.")
    detail = cause.strerror or str(cause)
    what = sentence(f"binding the rendezvous address {address} failed", detail)
    return BindError(
        f"{what} {advice.format(port=address.port)}",
        addr=str(address),
        errno=cause.errno,
        detail=detail,
    )
