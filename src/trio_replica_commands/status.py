"""`trio-replica status`: ask a leader who is there, and where its job's children are."""

from functools import partial

import click
import msgspec
import trio

from trio_replica import (
    JoinRefused,
    ReplicaError,
    Status,
    ask_leader,
    format_ranks,
    printable,
    query_status,
)
from trio_replica_commands.click_options import Seconds, Security, option, security_options
from trio_replica_commands.launcher.devices import MAX_NPROC
from trio_replica_commands.launcher.diagnosis.facts import STACKS_QUESTION, Stacks
from trio_replica_commands.launcher.report import format
from trio_replica_commands.launcher.stacks.groups import describe_in_full
from trio_replica_commands.wording import describe_error

_LOOKING = 10  # Seconds that we allow the leader on top of --timeout. It needs 4 at most.
_MOST_RANKS = 1 << 20


@click.command("status")
@click.argument("addr")
@option("--json", "as_json", is_flag=True, help="Print one JSON object instead of a table.")
@option("--stacks", is_flag=True, help="Also show where each child of a launcher's job is.")
@option("--timeout", type=Seconds(), default=5, show_default=True, help="Time for an answer.")
@security_options
def command(addr: str, as_json: bool, stacks: bool, timeout: float, security: Security) -> None:
    """Ask a leader who has joined, who is missing and who is a spare, during assembly too.

    ADDR is what workers dial: HOST:PORT, or HOST for port 29600.
    """
    tls = security.tls(is_leader=False)
    found = None
    try:
        status = trio.run(
            partial(query_status, addr, secret=security.secret, tls=tls, timeout=timeout)
        )
        if not as_json:
            _print_table(status)
        if stacks:
            ask = partial(ask_leader, secret=security.secret, tls=tls, timeout=timeout + _LOOKING)
            found = msgspec.convert(trio.run(ask, addr, STACKS_QUESTION), Stacks)
    except ReplicaError as error:
        message = describe_error(error)
        if isinstance(error, JoinRefused) and error.reason == "secret":
            message += " A job under --local can be asked only if it was started with a secret."
        raise click.ClickException(message) from None
    except msgspec.ValidationError:
        raise click.ClickException("that leader is no launcher, so it has no stacks") from None
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if as_json:
        _print_json(status, found)
    elif found:
        click.echo(f"\n{describe_in_full(found)}")


def _print_json(status: Status, stacks: Stacks | None) -> None:
    import json  # Unlike msgspec, it can write pure ASCII, which no terminal misreads.

    fields = msgspec.to_builtins(status)
    if stacks:
        groups = format.groups(stacks, min(status.nnodes * MAX_NPROC, _MOST_RANKS))
        fields |= msgspec.to_builtins({"suspects": format.suspects(stacks), "stacks": groups})
    click.echo(json.dumps(fields))


def _print_table(status: Status) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for heading in ("NODE", "HOST", "PID", "STATE", "LAST WORD"):
        table.add_column(heading, overflow="fold")
    for rank in status.ranks:
        cells = (str(rank.rank), rank.host, rank.pid, rank.state, f"{rank.last_word:.1f} s ago")
        table.add_row(*(printable(str(cell)) for cell in cells))
    for spare in status.spares:
        cells = ("-", spare.host, spare.pid, spare.state, f"{spare.last_word:.1f} s ago")
        table.add_row(*(printable(str(cell)) for cell in cells))
    if status.missing:
        table.add_row(format_ranks(status.missing), "", "", "missing", "", style="yellow")

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 10_000  # A script wants a line per node.
    name = f"replica {status.name}" if status.name else "replica"
    here = status.nnodes - len(status.missing)
    summary = f"{name}: {status.state}, {here} of {status.nnodes} nodes, attempt {status.attempt}"
    if spares := sum(spare.state == "spare" for spare in status.spares):
        summary += f", {spares} spare{'' if spares == 1 else 's'}"
    console.print(printable(summary + (f", id {status.id}" if status.id else "")))
    console.print(table)


def main(words: list[str]) -> None:
    command.main(words, prog_name="trio-replica status", help_option_names=["-h", "--help"])
