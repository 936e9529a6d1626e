"""`trio-replica run`: its help, its log, and the way from a command line to the supervisor."""

import faulthandler
import gc
import logging
import os
import sys
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from trio_replica import LossReason

from ..logs import LogOptions, configure_logging
from ..options import CommandError, Given, Parser, flag
from ..security import SecurityOptions
from ..signals import exiting_on, fatal_signals, run_and_exit, signal_name
from ..wording import word_record
from . import torchrun
from .blame.failure import Failure
from .command import CommandOptions
from .hangs import HangOptions
from .job import ConfigOptions, Job, read_job
from .meeting import MeetingOptions
from .outcome import exit_code, our_error, stopped_before, write_termination_log
from .output import OutputOptions
from .output.console import Console
from .own_log import OwnLog
from .readiness import ReadinessOptions
from .restarts import RestartOptions
from .server_policy import ServingOptions
from .signals import DRAINING, signals_to_catch
from .status import StatusOptions
from .stopping import StoppingOptions
from .supervisor import Supervisor
from .warm import WarmOptions

logger = logging.getLogger("trio_replica.run")

_ARRIVALS = ("listening", "joining", "arrived", "joined", "standing_by")  # events in the log

_USAGE = "trio-replica run [OPTIONS] [--] COMMAND..."
_DESCRIPTION = """\
Join the replica, then run COMMAND. If it fails on one node, it is stopped on all.

Address, rank and size come from the scheduler's variables unless given. A COMMAND
that ends in .py runs under Python, and torchrun's flags work. To try it here:

  trio-replica run --local --nnodes 2 echo 'I am {node_rank} of {nnodes}'"""
_PLACEHOLDERS = """\
No shell is involved, but these are replaced in COMMAND: {node_rank}, {nnodes},
{master_addr}, {master_port}, {master_endpoint}, {node_addr}, {node_addrs} and
{worker_endpoints}. So are torchrun's ${local_rank} and $local_rank, except in a
script that sets that variable. Other braces, ${nnodes} and $$ stay as typed.

Options end at the first word of COMMAND. They may be spelled with underscores, and
an empty value is unset. torchrun's flags may be abbreviated, and have PET_
variables, in which a switch is 1 or 0. A flag wins over its variable."""


@dataclass(frozen=True, kw_only=True)
class CompletionOptions:
    print_completion: str | None = flag(
        None,
        str,
        "SHELL",
        "Print a completion script for bash, zsh or tcsh. It needs shtab. Give the script to eval, "
        "in zsh after compinit. tcsh must source it from a file, and completes COMMAND only "
        "directly after run.",
    )


SECTIONS: dict[str, list[type]] = {
    "Finding the others": [MeetingOptions, ConfigOptions],
    "The children": [CommandOptions, StoppingOptions],
    "Restarting": [RestartOptions, WarmOptions],
    "Watching": [HangOptions, StatusOptions, LogOptions],
    "The children's output": [OutputOptions],
    "Serving": [ServingOptions, ReadinessOptions],
    "Security": [SecurityOptions],
    "Your shell": [CompletionOptions],
}
_SHORT_HELP = {
    "For a training job": [
        *("--max-restarts", "--hang-timeout", "--log-dir", "--warm", "--nproc-per-node")
    ],
    "Finding the others": ["--nnodes", "--addr", "--rank", "--local"],
    "For a server": ["--serve", "--probe", "--health-addr"],
}


def main(words: list[str]) -> None:
    _open_standard_descriptors()
    given, command = read_line(words)
    log_format = given.read(LogOptions).log_format
    configure_logging(log_format).addFilter(word_record)
    torchrun.translate(given)
    # Signals come next, since even reading --secret-file can hang.
    serve = "--serve" in given
    # To a server, only the signals that drain it mean that it should exit.
    exit_signals = set(fatal_signals())
    if serve:
        exit_signals &= set(DRAINING)
    try:
        with exiting_on(exit_signals, partial(_stopped_at_the_start, serve=serve)):
            _launch(read_job(given, command), log_format)
    except (CommandError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        configure_logging(log_format)  # The console has gone with trio.
        failure = our_error(error)
        failure.log("")
        write_termination_log(failure)
        sys.exit(exit_code(failure))


def read_line(words: list[str]) -> tuple[Given, list[str]]:
    """Return the flags and the command, or else show the help or a completion script and exit."""
    parser = Parser(_USAGE, _DESCRIPTION, SECTIONS, epilog=_PLACEHOLDERS)
    parser.shorten_help(_SHORT_HELP)
    torchrun.add_flags(parser)
    given, command = parser.read(words, stop_at_an_argument=True, spell_out=torchrun.spell_out)
    shell = given.read(CompletionOptions).print_completion
    if shell is not None:
        with given.blaming("--print-completion"):
            print(parser.completion(shell, "run"))
        sys.exit(0)
    return given, command


def _stopped_at_the_start(number: int, *, serve: bool) -> int:
    outcome = stopped_before(number, "assembled", serve=serve)
    if isinstance(outcome, Failure):
        outcome.log("")
    else:
        logger.info(f"got {signal_name(number)} before the replica had assembled")
    return exit_code(outcome)


def _launch(job: Job, log_format: str) -> NoReturn:
    on_terminal = os.isatty(2) and os.environ.get("TERM") != "dumb"
    console = Console(animated=on_terminal and log_format == "text")
    handler = configure_logging(log_format, console.log)
    handler.addFilter(LibraryLines(local=job.meeting.local, animated=console.animated))
    handler.addFilter(word_record)
    own_log = OwnLog(console, log_format)
    if job.output.keeps_logs:
        handler.addFilter(own_log.keep)
    gc.freeze()  # Otherwise our exit, which a scheduler waits for, is mostly garbage collection.
    faulthandler.enable(2)  # SIGSEGV and its kind cannot be survived, but need not be silent.
    supervisor = Supervisor(job, console, own_log)
    run_and_exit(supervisor.run, signals_to_catch(job), supervisor.clock)


class LibraryLines:
    """A logging filter that leaves out the library's lines where they are no news."""

    def __init__(self, *, local: bool, animated: bool) -> None:
        self._local = local
        self._animated = animated
        # The arrivals that were logged up to the last assembly, and since, with each one's seat.
        self._earlier: dict[str, int | None] = {}
        self._latest: dict[str, int | None] = {}

    def __call__(self, record: logging.LogRecord) -> bool:
        if hasattr(record, "sources"):
            return False  # Where the settings came from was said when the job was built.
        event = getattr(record, "event", None)
        self._forget_whoever_has_gone(event, record)
        if event == "restarting":
            return False  # A node logs that itself, with the failure and what the children said.
        if event is None or record.levelno > logging.INFO:
            return True
        if event == "ended" or (event == "waiting" and self._animated):
            return False  # We say these better ourselves.
        if self._local and (event == "joined" or getattr(record, "rank", 0) != 0):
            return False
        if event == "assembled":
            self._earlier, self._latest = self._latest, {}
        is_our_own_spare = event == "standing_by" and getattr(record, "rank", 0) is None
        if event not in _ARRIVALS or is_our_own_spare:
            return True
        # After a restart, only a launcher that is new or has changed its seat is news.
        self._latest[record.getMessage()] = getattr(record, "peer_rank", None)
        return record.getMessage() not in self._earlier

    def _forget_whoever_has_gone(self, event: str | None, record: logging.LogRecord) -> None:
        """Its return is news, and a new pod may have the same host name and pid as the old."""
        is_a_loss = event == "ended" and getattr(record, "kind", None) != LossReason.RAISED
        if is_a_loss or event in ("dropped", "departed"):
            gone = getattr(record, "peer_rank", None)
            self._earlier = {text: seat for text, seat in self._earlier.items() if seat != gone}


def _open_standard_descriptors() -> None:
    """A closed one would be reused for a socket or a pipe, and then be written to."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
