"""`trio-replica status`: ask a leader who is there, and where its job's children are.

The leader hears nobody after a failure, so every worker's last word ages until the next assembly.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import msgspec
import trio

from trio_replica import (
    JoinRefused,
    LeaderUnreachable,
    LossReason,
    RankStatus,
    RefusalReason,
    ReplicaError,
    SpareStatus,
    Status,
    ask_leader,
    format_ranks,
    printable,
    query_status,
)

from .launcher import torchrun
from .launcher.blame import history, report_format
from .launcher.blame.failure import STACKS_QUESTION, Survey
from .launcher.devices import MAX_NPROC
from .launcher.meeting import AddressOptions, find_leader
from .options import CommandError, Given, Parser, UsageError, flag, seconds, switch
from .plumbing import align
from .security import SecurityOptions
from .wording import describe_error

_DESCRIPTION = """\
Ask a leader who has joined, who is missing and who is a spare, during assembly too.

ADDR is what workers dial: HOST:PORT, or HOST for port 29600. For a job that was
started with torchrun's flags, give those same flags in its place. With neither,
TRIO_REPLICA_ADDR or torchrun's PET_ variables are read."""

_USE_THE_JOBS_FLAGS = (
    "If the job was started with --rdzv-endpoint or --master-addr, its launchers meet at another "
    "port than those name. Give `status` the job's own flags in place of ADDR, as in "
    "`trio-replica status --rdzv-backend c10d --rdzv-endpoint node0:29400`."
)
# People copy these along with the flags that say where the leader is.
_OTHER_FLAGS_OF_A_JOB = (
    *("--nnodes", "--nproc-per-node", "--max-restarts", "--rank", "--node-rank"),
    *("--name", "--rdzv-id", "--rdzv-conf"),
)

_LOOKING = 10  # Seconds that we allow the leader on top of --timeout. It needs 9 at most.
_MOST_RANKS = 1 << 20

# After a failure, the node that the verdict names has one of these as its state.
_FAILURES: dict[str, str] = {
    LossReason.DISCONNECTED: "was lost",
    LossReason.SILENT: "was lost",
    LossReason.CANCELLED: "left",
    LossReason.LEFT: "left",
    LossReason.PROTOCOL: "broke the protocol",
    # The leader reports the failure of any node's child, so this node may not be to blame.
    LossReason.RAISED: "reported why, in its log",
}
_GONE = (LossReason.DISCONNECTED, LossReason.SILENT)
_WHAT_FOLLOWS = {
    "restarting": "The nodes are stopping, and will re-form.",
    "stopping": "The nodes are stopping, and will re-form only if the attempt counts as stable.",
}


@dataclass(frozen=True, kw_only=True)
class StatusOptions:
    json: bool = switch("Print one JSON object instead of a table.")
    stacks: bool = switch("Also show where each child of a launcher's job is.")
    timeout: float = flag(5, seconds, "SECONDS", "Time for an answer.")


def main(words: list[str]) -> None:
    parser = Parser(
        "trio-replica status [OPTIONS] [ADDR]",
        _DESCRIPTION,
        {
            "Options": [StatusOptions],
            "In place of ADDR, as for `run`": [AddressOptions],
            "Security": [SecurityOptions],
        },
    )
    for name in _OTHER_FLAGS_OF_A_JOB:
        parser.accept(name)
    given, arguments = parser.read(words, spell_out=torchrun.spell_out)
    addr = _choose_address(given, arguments)
    options, security = given.read(StatusOptions), given.read(SecurityOptions)
    try:
        trio.run(_show, addr, options, security)
    except ReplicaError as error:
        message = describe_error(error)
        if isinstance(error, JoinRefused) and error.reason == RefusalReason.SECRET:
            message += " A job under --local can be asked only if it was started with a secret."
        if isinstance(error, LeaderUnreachable) and arguments:
            message += f" {_USE_THE_JOBS_FLAGS}"
        raise CommandError(message) from None
    except ValueError as error:  # The library has refused the address or the secret.
        raise UsageError(str(error)) from None


def _choose_address(given: Given, arguments: list[str]) -> str:
    if len(arguments) > 1:
        raise UsageError(f"give one address, not {len(arguments)}")
    if arguments:
        if given.read(AddressOptions) != AddressOptions():
            raise UsageError("give the leader's address as ADDR or in the job's flags, not both")
        return arguments[0]
    addr = find_leader(given)
    if addr is None:
        raise UsageError(
            "give the leader's address as HOST:PORT, or as HOST for port 29600, or give the job's "
            "own flags, such as --rdzv-endpoint"
        )
    return addr


async def _show(addr: str, options: StatusOptions, security: SecurityOptions) -> None:
    secret, tls = security.secret, security.tls(is_leader=False)
    status = await query_status(addr, secret=secret, tls=tls, timeout=options.timeout)
    if not options.json:
        # The table comes first, since the stacks take a while and the leader may have none.
        print("\n".join(_describe(status)), flush=True)
    ask = partial(ask_leader, addr, secret=secret, tls=tls)
    attempts: list[history.PastAttempt] = []
    if status.attempt > 0 and status.state == "running":
        # The leader may be no launcher, or have no secret, or have failed just now.
        with suppress(ReplicaError, msgspec.ValidationError):
            answer = await ask(history.HISTORY_QUESTION, timeout=options.timeout)
            attempts = msgspec.convert(answer, list[history.PastAttempt])
    if attempts and not options.json:
        print("", *history.describe(attempts), sep="\n", flush=True)
    survey = None
    if options.stacks:
        survey = _as_survey(await ask(STACKS_QUESTION, timeout=options.timeout + _LOOKING))
    if options.json:
        print(_as_json(status, attempts, survey))
    elif survey is not None:
        print(f"\n{survey.describe()}")


def _as_survey(answer: object) -> Survey:
    try:
        return msgspec.convert(answer, Survey)
    except msgspec.ValidationError:
        raise CommandError("that leader is no launcher, so it has no stacks") from None


def _as_json(status: Status, attempts: list[history.PastAttempt], survey: Survey | None) -> str:
    fields: dict[str, object] = {"attempts": attempts} if attempts else {}
    if survey is not None:
        size = min(status.nnodes * MAX_NPROC, _MOST_RANKS)
        fields["suspects"] = report_format.suspects(survey.suspects)
        fields["behind"] = report_format.suspects(survey.behind)
        fields["slow"] = report_format.suspects(survey.slow)
        fields["stacks"] = report_format.groups(survey.groups, size)
    # Unlike msgspec, `json` writes pure ASCII, which no terminal misreads.
    return json.dumps(msgspec.to_builtins(status) | msgspec.to_builtins(fields))


# The table


def _describe(status: Status) -> list[str]:
    """Lines that are safe to show, whatever the peers call themselves."""
    lines = [printable(_summarize(status))]
    for rank in status.ranks:
        if rank.state in _FAILURES:
            failure = (
                f"attempt {status.attempt} has failed: node {rank.rank} {_FAILURES[rank.state]}"
            )
            lines.append(f"{failure}. {_WHAT_FOLLOWS.get(status.state, 'The nodes are stopping.')}")

    rows = [["NODE", "HOST", "PID", "STATE", "LAST WORD"]]
    rows += [_row(str(rank.rank), rank) for rank in status.ranks]
    rows += [_row("-", spare) for spare in status.spares]
    if status.missing:
        rows.append([format_ranks(status.missing), "", "", "missing", ""])
    return lines + align(rows)


def _summarize(status: Status) -> str:
    name = f"replica {status.name}" if status.name else "replica"
    gone = sum(rank.state in _GONE for rank in status.ranks)
    here = status.nnodes - len(status.missing) - gone
    parts = [status.state, f"{here} of {status.nnodes} nodes", f"attempt {status.attempt}"]
    spares = sum(spare.state == "spare" for spare in status.spares)
    if spares == 1:
        parts.append("1 spare")
    elif spares:
        parts.append(f"{spares} spares")
    if status.id:
        parts.append(f"id {status.id}")
    return f"{name}: {', '.join(parts)}"


def _row(node: str, process: RankStatus | SpareStatus) -> list[str]:
    host, state = printable(process.host), printable(process.state)
    return [node, host, str(process.pid), state, f"{process.last_word:.1f} s ago"]
