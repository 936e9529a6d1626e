"""`trio-replica run`: options in, a checked `Job` out, then the supervisor."""

import faulthandler
import functools
import gc
import logging
import math
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import click

from trio_replica.launching import Address
from trio_replica_commands.click_options import (
    Command,
    RankOrAuto,
    Seconds,
    none_unless_given,
    option,
    parse_addr,
    security_options,
)
from trio_replica_commands.logs import configure_logging, log_format_option
from trio_replica_commands.signals import exiting_on, fatal_signals, run_and_exit, signal_name
from trio_replica_commands.wording import word_record

from . import probe_options as probe
from . import program, torchrun, torchrun_values
from .devices import count_processes
from .failure import Failure
from .job import Job
from .meeting import find_meeting
from .outcome import exit_code, our_error, stopped_before
from .output.console import Console
from .placement import check_worker_port
from .run_options import RunOptions
from .signals import DRAINING, signals_to_catch
from .supervisor import Supervisor
from .termination_log import write_termination_log

logger = logging.getLogger("trio_replica.run")


def _seconds(name: str, default: float, help: str, **allowed: bool) -> Callable[[Command], Command]:
    return option(name, type=Seconds(**allowed), default=default, show_default=True, help=help)


def _with_logging_and_signals(command: Callable[..., None]) -> Callable[..., None]:
    """These come first, since even reading --secret-file can hang."""

    @functools.wraps(command)
    def prepared(**values: Any) -> None:
        _open_standard_descriptors()
        configure_logging(values["log_format"]).addFilter(word_record)
        serve = values["serve"]
        ending = [number for number in fatal_signals() if number in DRAINING or not serve]
        try:
            with exiting_on(ending, functools.partial(_stopped_at_the_start, serve=serve)):
                command(**values)
        except (click.ClickException, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:
            configure_logging(values["log_format"])  # The console has gone with trio.
            failure = our_error(error)
            failure.log("")
            write_termination_log(failure)
            sys.exit(exit_code(failure))

    return prepared


def _stopped_at_the_start(number: int, *, serve: bool) -> int:
    outcome = stopped_before(number, "assembled", serve=serve)
    if isinstance(outcome, Failure):
        outcome.log("")
    else:
        logger.info(f"got {signal_name(number)} before the replica had assembled")
    return exit_code(outcome)


@click.command(
    "run",
    cls=torchrun.AbbreviatingCommand,
    first=[
        "--nnodes",
        "--nproc-per-node",
        "--addr",
        "--rank",
        "--max-restarts",
        "--serve",
        "--probe",
        "--local",
    ],
    sections={
        "--addr": "Finding the others",
        "--leader-args": "Running and stopping COMMAND",
        "--hang-timeout": "Watching",
        "--serve": "Serving, with --serve and --probe",
        "--secret-file": "Security",
        "--master-addr": "As in torchrun, with PET_ variables and abbreviations",
        "--log-dir": "The children's output, as in torchrun",
        "--help": "Help",
    },
    context_settings={
        "allow_interspersed_args": False,
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
)
@option("--addr", metavar="HOST:PORT", help="The leader's address.  [default port: 29600]")
@option(
    "--rank",
    "--node-rank",
    type=RankOrAuto(),
    metavar="N|auto",
    help="This node's rank; 0 is the leader. With auto, nodes beyond --nnodes are spares.",
)
@option("--nnodes", metavar="N", help="How many nodes there are, counting the leader.")
@option("--local", is_flag=True, help="Run all --nnodes here, with output prefixed by RANK.")
@option(
    "--timeout",
    type=Seconds(forever=True),
    default=300,
    show_default=True,
    callback=none_unless_given,
    help="Time allowed for assembly; inf waits forever.",
)
@option(
    "--silence-timeout",
    type=Seconds(),
    help="Time without a word before a node is lost.  [default: 60, or 10 with --serve, "
    "--max-restarts or --replace-preempted]",
)
@option("--name", help="Refuse nodes with another name.  [default: the scheduler's job id]")
@option("--bind", metavar="HOST:PORT", help="Where the leader listens, if not at --addr.")
@option("--config", multiple=True, metavar="KEY=VALUE", help="Refuse nodes where this differs.")
@option("--leader-args", multiple=True, metavar="ARGS", help="Added to COMMAND on the leader.")
@option("--worker-args", multiple=True, metavar="ARGS", help="Added to the workers' command.")
@option("--worker-command", metavar="'CMD ...'", help="Workers run this in place of COMMAND.")
@option(
    "--worker-port",
    metavar="PORT",
    help="Workers start first. The leader's child starts once this port accepts on them all.",
)
@option(
    "--grace",
    type=Seconds(zero=True),
    help="Time between SIGTERM and SIGKILL.  [default: 30, or 10 with --serve]",
)
@option(
    "--max-restarts",
    type=click.IntRange(min=0),
    metavar="N",
    default=0,
    envvar="PET_MAX_RESTARTS",
    show_default=True,
    help="How often to re-form after a failure.",
)
@_seconds("--stable-after", 3600, "Being ready this long restores the restarts.", forever=True)
@option(
    "--replace-preempted",
    is_flag=True,
    help="After SIGTERM this node leaves, and the others re-form without spending a restart.",
)
@option(
    "--no-restart-on",
    multiple=True,
    metavar="CODE",
    help="A failure with this exit code is final. It may be repeated.",
)
@option(
    "--before-attempt",
    metavar="COMMAND",
    help="A shell runs this on each node before its children. A node where it fails leaves.",
)
@_seconds("--before-attempt-timeout", 60, "Time for that command.")
@option("--warm", is_flag=True, help="Do a Python child's imports ahead of time, for a restart.")
@option(
    "--preload",
    multiple=True,
    metavar="MODULE",
    help="Import this while waiting for the first start, or as a spare. It implies --warm.",
)
@option(
    "--hang-timeout",
    type=Seconds(forever=True),
    help="Fail when no child has written anything for this long, and show their stacks.",
)
@option("--no-stacks", is_flag=True, help="Put no hook for reading stacks into Python children.")
@option("--health-addr", metavar="[HOST]:PORT", help="Serve /livez, /readyz, /metrics, /status.")
@log_format_option
@option("--serve", is_flag=True, help="COMMAND should never exit, and a signal drains it.")
@_seconds("--drain-delay", 0, "Time to keep serving after /readyz turns 503.", zero=True)
@_seconds("--drain-timeout", 60, "Time for the leader's child to finish, after that.", forever=True)
@option(
    "--probe",
    metavar="URL",
    help="Ask this URL. A 2xx means ready, and later failures end the replica.",
)
@option("--probe-body", metavar="JSON|@FILE", help="POST this to the URL, to make it do work.")
@option(
    "--probe-header",
    multiple=True,
    metavar="'NAME: VALUE'|@FILE",
    help="Sent with the probe, and never logged. ${NAME} in it is read from the environment.",
)
@option(
    "--probe-ca",
    type=click.Path(exists=True, dir_okay=False),
    help="Trust this certificate authority for an https:// URL.",
)
@option(
    "--probe-command",
    metavar="COMMAND",
    help="A shell command to use in place of a URL. Exit code 0 passes.",
)
@option(
    "--probe-any-server",
    is_flag=True,
    help="Believe a pass even from a server that was there before our child.",
)
@option(
    "--probe-on",
    type=click.Choice(["leader", "all"]),
    default="leader",
    show_default=True,
    help="Which nodes probe.",
)
@_seconds("--probe-interval", 5, "Time between probes.")
@_seconds("--probe-timeout", 5, "Time for one answer.")
@option(
    "--probe-failures",
    type=click.IntRange(min=1),
    metavar="N",
    default=3,
    show_default=True,
    help="Failures in a row that end the replica.",
)
@_seconds(
    "--startup-timeout",
    math.inf,
    "Time for the probe or --worker-port to pass, or for the first progress.",
    forever=True,
)
@_with_logging_and_signals
@security_options
@torchrun.options
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def command(**values: Any) -> None:
    """Join the replica, then run COMMAND. If it fails on one node, it is stopped on all.

    Address, rank and size come from the scheduler's variables unless given. A COMMAND that ends
    in .py runs under Python, and torchrun's flags work.

    No shell is involved, but these are replaced in COMMAND: {node_rank}, {nnodes}, {master_addr},
    {master_port}, {master_endpoint}, {node_addr}, {node_addrs} and {worker_endpoints}.

    To try it on one machine:

    \b
      trio-replica run --local --nnodes 2 echo 'I am {node_rank} of {nnodes}'
    """
    given = RunOptions(**values)
    try:
        job = _build_job(given)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    _launch(job, given.log_format)


def _launch(job: Job, log_format: str) -> NoReturn:
    on_terminal = os.isatty(2) and os.environ.get("TERM") != "dumb"
    console = Console(animated=on_terminal and log_format == "text")
    handler = configure_logging(log_format, console.log)
    handler.addFilter(lambda record: _is_worth_a_line(record, job, console))
    handler.addFilter(word_record)
    gc.freeze()  # Otherwise our exit, which a scheduler waits for, is mostly garbage collection.
    faulthandler.enable(2)  # SIGSEGV and its kind cannot be survived, but need not be silent.
    supervisor = Supervisor(job, console)
    run_and_exit(supervisor.run, signals_to_catch(job), supervisor.clock)


def _is_worth_a_line(record: logging.LogRecord, job: Job, console: Console) -> bool:
    if hasattr(record, "sources"):
        return False  # Where the settings came from was said when the job was built.
    event = getattr(record, "event", None)
    if event == "restarting":
        return False  # A node logs that itself, with the failure and what the children said.
    if event is None or record.levelno > logging.INFO:
        return True
    if event == "ended" or (event == "waiting" and console.animated):
        return False  # We say these better ourselves.
    return not job.local or (event != "joined" and getattr(record, "rank", 0) == 0)


def _open_standard_descriptors() -> None:
    """A closed one would be reused for a socket or a pipe, and then be written to."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _build_job(given: RunOptions) -> Job:
    meeting = find_meeting(given)
    torchrun.name_unused(given)
    nproc = count_processes(given.nproc_per_node, program.python())
    # A node with no rank and no certificate can still be a worker.
    automatic = not isinstance(meeting.rendezvous.rank, int)
    may_lead = bool(given.security.cert) if automatic else meeting.rendezvous.is_leader
    preload = _parse_modules(given.preload)
    leaders, workers = program.programs(given, run_path=torchrun_values.run_path(given))
    if given.drain_delay and not given.serve:
        raise ValueError("--drain-delay is for a server, since a job is not drained; add --serve")
    return Job(
        rendezvous=meeting.rendezvous,
        preferred_rank=meeting.preferred_rank,
        local=given.local,
        name=meeting.name,
        bind=meeting.bind,
        local_addr=torchrun_values.local_addr(given, meeting.rendezvous),
        silence_timeout=_silence_timeout(given),
        config=_parse_config(given.config),
        typed_command=given.command,
        secret=given.security.secret,
        leader_tls=given.security.tls(is_leader=True) if may_lead else None,
        worker_tls=given.security.tls(is_leader=False),
        leader_program=leaders,
        worker_program=workers,
        worker_port=_parse_worker_port(given.worker_port) if given.worker_port else None,
        leader_args=program.split_words("--leader-args", given.leader_args),
        worker_args=program.split_words("--worker-args", given.worker_args),
        nproc=nproc,
        visible_devices=torchrun_values.visible_devices(given, nproc),
        bound_cpus=torchrun_values.bound_cpus(given, nproc),
        master_port=meeting.master_port,
        role=given.role,
        output=torchrun_values.output_settings(given, nproc),
        serve=given.serve,
        grace=torchrun_values.grace(given),
        signals=torchrun_values.signals(given),
        replace_preempted=given.replace_preempted,
        drain_delay=given.drain_delay,
        drain_timeout=given.drain_timeout,
        max_restarts=given.max_restarts,
        stable_after=given.stable_after,
        no_restart_on=_parse_exit_codes(given.no_restart_on),
        before_attempt=given.before_attempt,
        before_attempt_timeout=given.before_attempt_timeout,
        warm=given.warm or bool(preload),
        preload=preload,
        probe=probe.build_probe(given),
        probe_on_workers=given.probe_on == "all",
        probe_any_server=given.probe_any_server,
        probe_timing=probe.build_timing(given),
        hang_timeout=given.hang_timeout,
        startup_timeout=given.startup_timeout,
        stacks=not given.no_stacks,
        health_addr=_parse_health_addr(given.health_addr) if given.health_addr else None,
    )


def _silence_timeout(given: RunOptions) -> float:
    """A job that cannot re-form gains little by ending early, so it sits out a brief outage."""
    if given.silence_timeout is not None:
        return given.silence_timeout
    return 10 if given.serve or given.max_restarts or given.replace_preempted else 60


def _parse_health_addr(text: str) -> Address:
    text = f":{text}" if text.strip().isdecimal() else text
    parsed = parse_addr("--health-addr", text)
    if not text.rpartition(":")[2].strip().isdecimal():
        raise ValueError(f"--health-addr {text!a} needs a port, as in :8081")
    return Address(parsed.host, parsed.port)


def _split_lists(texts: tuple[str, ...]) -> list[str]:
    """An option may be repeated, or list several values with commas or spaces."""
    return [word for text in texts for word in text.replace(",", " ").split()]


def _parse_modules(texts: tuple[str, ...]) -> tuple[str, ...]:
    names = _split_lists(texts)
    for name in names:
        if name.endswith(".py") or not all(map(str.isidentifier, name.split("."))):
            raise ValueError(
                f"--preload takes a name as `import` does, such as torch._dynamo, not {name!a}"
            )
    return tuple(dict.fromkeys(names))


def _parse_exit_codes(texts: tuple[str, ...]) -> frozenset[int]:
    words = _split_lists(texts)
    for word in words:
        if not (word.isdecimal() and 1 <= int(word) <= 255):
            raise ValueError(
                f"--no-restart-on takes an exit code from 1 to 255, not {word!a}. "
                "For a child that a signal killed, give 128 plus its number, as 137 for SIGKILL"
            )
    return frozenset(map(int, words))


def _parse_config(pairs: tuple[str, ...]) -> dict[str, str]:
    config: dict[str, str] = {}
    for pair in filter(str.strip, pairs):
        key, equals, value = pair.partition("=")
        if not (equals and key.strip()):
            raise ValueError(f"--config takes KEY=VALUE, not {pair!a}")
        if config.setdefault(key.strip(), value) != value:
            raise ValueError(f"--config gives {key!a} two values; keep one")
    return config


def _parse_worker_port(text: str) -> str:
    try:
        check_worker_port(text.strip())
    except ValueError:
        raise ValueError(
            f"--worker-port takes a port, such as 50052 or '5005{{node_rank}}', not {text!a}. It "
            "may use {node_rank}, {nnodes}, {master_port} and ${local_rank}"
        ) from None
    return text.strip()


def main(words: list[str]) -> None:
    command.main(words, prog_name="trio-replica run", help_option_names=["-h", "--help"])
