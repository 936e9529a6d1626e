"""What a node makes of an attempt that has ended: its exit, or the lines before a restart.

A scheduler believes exit code 0, and runs the next step on the strength of it. So that code needs a
`Success`, which is made only where the launcher has seen the thing happen. Having seen no error is
not enough: an outcome that nobody has set is a failure.
"""

import enum
import logging
import signal
import socket

from trio_replica import NotNeeded, RankLost, Replica, ReplicaError, Restarting, printable
from trio_replica._util.text import describe_exception
from trio_replica_commands.plumbing import leaves
from trio_replica_commands.signals import signal_name
from trio_replica_commands.wording import describe_error, name_nodes

from .attempt import Attempt
from .failure import Failure, on_node
from .job import CannotStart, Job
from .status import NodeStatus

logger = logging.getLogger("trio_replica.run")


class Success(enum.Enum):
    finished = enum.auto()  # Every node has said that its children are done, or have drained.
    drained = enum.auto()  # A server has drained, so that a preempted node could leave.
    spare = enum.auto()
    stopped_early = enum.auto()  # A server was stopped while it had no children.


def exit_code(outcome: Success | Failure) -> int:
    return 0 if isinstance(outcome, Success) else outcome.exit_code or 1


def stopped_before(number: int, verb: str, *, serve: bool) -> Success | Failure:
    """The launcher got a signal before the replica had assembled, or re-formed."""
    if serve:
        return Success.stopped_early
    return Failure(f"got {signal_name(number)} before the replica had {verb}", 128 + number)


def our_error(error: BaseException | None) -> Failure:
    """A bug of ours, with its traceback logged. `None` is a node that ended without a reason."""
    what = "it ended without knowing why" if error is None else describe_exception(error)
    if error is not None:
        logger.error("the launcher has crashed", exc_info=error)
    return Failure(
        f"trio-replica itself has failed, and not your command: {printable(what)}. "
        "Please report this, with the log"
    )


def explain(
    error: Exception, job: Job, status: NodeStatus, attempt: Attempt | None
) -> Success | Failure:
    match leaves(error)[0]:
        case NotNeeded():
            logger.info("the job has ended, and this spare was not needed")
            return Success.spare
        case RankLost() as lost if job.serve:
            failure = Failure.from_loss(lost)
            return Success.drained if failure.orderly else failure
        case RankLost() if attempt and attempt.was_preempted and not attempt.requested_stop:
            # Whichever loss came first, it is the signal that keeps this node from re-forming.
            message = f"node {status.rank} was preempted, and has left the job"
            return Failure(message, 128 + signal.SIGTERM, orderly=True)
        case RankLost() as lost:
            return Failure.from_loss(lost)
        case ReplicaError() as cause:
            return Failure(describe_error(cause, automatic=job.rendezvous.rank == "auto"))
        case CannotStart() as cause:
            return Failure(printable(str(cause)))
        case ValueError() as cause if status.replica is None:  # The library refused a setting.
            return Failure(printable(str(cause)), 1 if status.attempt else 2)
        case OSError() as cause:
            return Failure(f"cannot start the children: {cause}; see `ulimit -a`")
    return our_error(error)


def unfinished(replica: Replica, error: BaseException | None) -> Failure | None:
    """For the report of an attempt in which this node heard of no loss. `error` is what ends it."""
    own = [leaf for leaf in leaves(error) if isinstance(leaf, Exception)] if error else []
    if replica.ending and not own:
        return None
    cause = describe_exception(own[0]) if own else "its launcher was stopped"
    host = socket.gethostname()
    return Failure(printable(on_node(replica.rank, host, cause)), rank=replica.rank, host=host)


def log_restart(event: Restarting, leaving: tuple[int, ...], *, unfit: bool) -> None:
    """The nodes that are `leaving` were preempted, unless --before-attempt found them `unfit`."""
    text, preempted = f"restart {event.restart} of {event.max_restarts}", () if unfit else leaving
    if leaving:
        who = f"the {'unfit' if unfit else 'preempted'} {name_nodes(leaving)}"
        text = f"re-forming to replace {who}; no restart is spent"
    if 0 in leaving:
        text += ". A spare cannot lead, so a new launcher must start at the leader's address"
    logger.warning(text, extra={"attempt": event.attempt, "preempted": preempted})
