"""How a launcher ends: its exit code, and the cause that it leaves for whoever started it.

A scheduler believes exit code 0, and runs the next step on the strength of it. So that code needs a
`Success`, which is made only where the launcher has seen the thing happen. Having seen no error is
not enough: an outcome that nobody has set is a failure.
"""

import enum
import logging
import os
import signal
import time
import traceback
from contextlib import suppress

from trio_replica import CollectiveMismatch, NotNeeded, RankLost, Replica, ReplicaError, printable
from trio_replica_commands.plumbing import leaves, try_to_write
from trio_replica_commands.signals import signal_name
from trio_replica_commands.wording import describe_error

from .blame.failure import Failure
from .job import Job
from .placement import CannotStart
from .status import NodeStatus, State

logger = logging.getLogger("trio_replica.run")

TERMINATION_LOG = "/dev/termination-log"
_MOST_BYTES = 4096  # The kubelet reads no more of that.
_LAUNCHED_AT = time.time()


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


def _describe(error: BaseException) -> str:
    return traceback.format_exception_only(leaves(error)[0])[0].strip()


def our_error(error: BaseException | None) -> Failure:
    """A bug of ours, with its traceback logged. `None` is a node that ended without a reason."""
    what = "it ended without knowing why" if error is None else _describe(error)
    if error is not None:
        logger.error("the launcher has crashed", exc_info=error)
    return Failure(
        f"trio-replica itself has failed, and not your command: {printable(what)}. "
        "Please report this, with the log"
    )


def explain(error: Exception, job: Job, status: NodeStatus) -> Success | Failure:
    """For what `run_replica` has raised."""
    attempt = status.current
    match leaves(error)[0]:
        case NotNeeded():
            logger.info("the job has ended, and this spare was not needed")
            return Success.spare
        case RankLost() as lost if job.serve:
            failure = Failure.from_loss(lost, job.meeting.silence_timeout)
            return Success.drained if failure.orderly else failure
        case RankLost() if attempt and attempt.preempted.is_set() and not attempt.requested_stop:
            # Whichever loss came first, it is the signal that keeps this node from re-forming.
            message = f"node {status.rank} was preempted, and has left the job"
            return Failure(message, 128 + signal.SIGTERM, orderly=True)
        case RankLost() as lost:
            return Failure.from_loss(lost, job.meeting.silence_timeout)
        case CollectiveMismatch():
            pass  # Every node makes the same calls, so this is a bug of ours.
        case ReplicaError() as cause:
            # Once a leader has been seen, it is no longer in doubt that some node can lead.
            has_met = status.attempt > 0 or status.state == State.spare
            automatic = job.meeting.rendezvous.rank == "auto" and not has_met
            return Failure(describe_error(cause, automatic=automatic))
        case CannotStart() as cause:
            return Failure(printable(str(cause)))
        case ValueError() as cause if attempt is None:  # The library refused a setting.
            return Failure(printable(str(cause)), 1 if status.attempt else 2)
        case OSError() as cause:
            return Failure(f"cannot start the children: {cause}; see `ulimit -a`")
    return our_error(error)


def unfinished(replica: Replica, error: BaseException | None) -> Failure | None:
    """For the report of an attempt in which this node heard of no loss. `error` is what ends it."""
    own = [leaf for leaf in leaves(error) if isinstance(leaf, Exception)] if error else []
    if replica.ending and not own:
        return None
    cause = _describe(own[0]) if own else "its launcher was stopped"
    return Failure.on_node(replica.rank, printable(cause))


def write_termination_log(failure: Failure) -> None:
    """`kubectl describe` shows this. Outside Kubernetes there is no such file, and we make none."""
    lines = [failure.message, *failure.details()]
    quoted = "".join(f"| {printable(line)}\n" for line in failure.lines).encode()
    with suppress(OSError), open(TERMINATION_LOG, "r+b") as file:
        theirs = file.read(_MOST_BYTES // 4)  # A child may have left a message of its own.
        room = _MOST_BYTES - len(theirs)
        account = "\n".join(lines).encode(errors="backslashreplace")[: room * 2 // 3] + b"\n"
        text = account + quoted[len(account) - room :]  # A traceback's end says the most.
        file.seek(0)
        file.truncate()
        file.write(text.decode(errors="ignore").encode() + theirs)


async def write_error_file(failure: Failure) -> None:
    """Write the launcher's own TORCHELASTIC_ERROR_FILE, if it has one, as torchrun would."""
    path = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if not path:
        return
    import json

    extra = {"py_callstack": "\n".join(failure.lines), "timestamp": str(int(time.time()))}
    error = {"message": failure.message, "extraInfo": extra, "errorCode": failure.exit_code}

    def write() -> None:
        # The children inherit the variable, and what `@record` wrote says more than we could.
        with suppress(FileNotFoundError):
            found = os.stat(path)
            if found.st_size and found.st_mtime >= _LAUNCHED_AT:
                return
        with open(path, "w") as file:
            json.dump({"message": error}, file)

    cause = await try_to_write(write)
    if cause is not None:
        logger.warning(f"cannot write TORCHELASTIC_ERROR_FILE {path!a}: {cause}")
