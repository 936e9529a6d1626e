"""torchrun's flags for `run`: their names, their abbreviations, and those that do nothing here.

What their values come to is in `torchrun_values.py`, and for the rendezvous in `meeting.py`.
"""

import itertools
import logging
import os
from typing import Any, NoReturn

import click

from trio_replica_commands.click_options import Command, SectionedCommand, option
from trio_replica_commands.plumbing import MAX_PORT, quoted

from .run_options import RunOptions

logger = logging.getLogger("trio_replica.run")

# Every flag of torchrun 2.13. An abbreviation is looked up among these alone, so that a flag of
# our own never changes what it means.
FLAGS = (
    "--duplicate-stderr-filters",
    "--duplicate-stdout-filters",
    "--event-log-handler",
    "--help",
    "--local-addr",
    "--local-ranks-filter",
    "--log-dir",
    "--logs-specs",
    "--master-addr",
    "--master-port",
    "--max-restarts",
    "--module",
    "--monitor-interval",
    "--nnodes",
    "--no-python",
    "--node-rank",
    "--nproc-per-node",
    "--numa-binding",
    "--rdzv-backend",
    "--rdzv-conf",
    "--rdzv-endpoint",
    "--rdzv-id",
    "--redirects",
    "--role",
    "--run-path",
    "--shutdown-timeout",
    "--signals-to-handle",
    "--standalone",
    "--start-method",
    "--tee",
    "--virtual-local-rank",
)

_FOR_HANGS = "to catch a hang, use --hang-timeout"
# What has no effect here: the values that ask for just what we do anyway, and advice for the rest.
_UNUSED: dict[str, tuple[tuple[str, ...], str]] = {
    "--monitor-interval": ((), "a child's exit is noticed at once, so leave it out"),
    "--start-method": (("spawn",), "each child is a new program, as with spawn"),
    "--event-log-handler": (("null",), "for events, use --log-format json"),
    "TORCHELASTIC_ENABLE_FILE_TIMER": (("0",), f"no timer is served; {_FOR_HANGS}"),
    "TORCHELASTIC_TIMER_FILE": ((), f"no timer is served; {_FOR_HANGS}"),
    "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT": (("0",), _FOR_HANGS),
    "TORCHELASTIC_HEALTH_CHECK_PORT": ((), "use --health-addr :PORT"),
    # torchrun sets this for its children, and we may be one.
    "TORCHELASTIC_SIGNALS_TO_HANDLE": (
        ("sigterm,sigint,sighup,sigquit",),
        "use --signals-to-handle",
    ),
    "LOGLEVEL": (("info",), "only the children read it; filter our lines with --log-format json"),
}


def variable_for(flag: str) -> str:
    return "PET_" + flag.removeprefix("--").replace("-", "_").upper()


def with_variable(flag: str) -> str:
    """For a message about a value that may have come from either."""
    return f"{flag} (or {variable_for(flag)})"


def _pet(*names: str, **settings: Any) -> Any:
    return option(*names, envvar=variable_for(names[0]), **settings)


def options(command: Command) -> Command:
    """Where click is not given a flag's PET_ variable, whatever reads the flag looks for it."""
    added = [
        _pet("--nproc-per-node", default="1", metavar="N|auto|cpu|gpu", help="Children per node."),
        option("--master-addr", metavar="HOST", help="The leader's host, in place of --addr."),
        _pet(
            "--master-port",
            type=click.IntRange(0, MAX_PORT),
            metavar="PORT",
            help="The children's MASTER_PORT. The rendezvous is 100 above, unless --addr says.",
        ),
        option("--rdzv-endpoint", metavar="HOST[:PORT]", help="Both of the above in one."),
        _pet("--rdzv-id", metavar="NAME", help="The same as --name."),
        _pet(
            "--rdzv-backend",
            metavar="static|c10d",
            help="With c10d, ranks are automatic and further nodes are spares.",
        ),
        _pet("--standalone", is_flag=True, help="Be a single node, whatever the scheduler says."),
        _pet("--rdzv-conf", metavar="KEY=VALUE,...", help="timeout, join_timeout and is_host."),
        _pet("--local-addr", metavar="HOST", help="Under c10d, MASTER_ADDR if this node leads."),
        _pet("--module", "-m", is_flag=True, help="COMMAND is a Python module."),
        _pet("--no-python", is_flag=True, help="Run COMMAND itself, even if it ends in .py."),
        option("--run-path", is_flag=True, help="COMMAND is a Python script, whatever its name."),
        _pet("--role", default="default", metavar="NAME", help="The children's ROLE_NAME."),
        option("--virtual-local-rank", is_flag=True, help="Show each child one GPU, as number 0."),
        option("--numa-binding", metavar="MODE", help="Keep each child on CPUs near its GPU."),
        option("--shutdown-timeout", metavar="SECONDS", help="The same as --grace."),
        option("--signals-to-handle", metavar="NAME,...", help="The signals that end the job."),
        _pet(
            "--log-dir",
            type=click.Path(file_okay=False, writable=True),
            help="Also keep each child's output under this folder.",
        ),
        _pet(
            "--tee",
            "-t",
            default="0",
            metavar="N",
            help="Show with a prefix: 1 is stdout, 2 stderr and 3 both. By local rank: 0:3,1:2.",
        ),
        _pet("--redirects", "-r", metavar="N", help="Keep in files alone; the values of --tee."),
        _pet("--local-ranks-filter", metavar="N,...", help="Show only these local ranks' output."),
        *(
            option(
                f"--duplicate-{stream}-filters",
                metavar="TEXT,...",
                help=f"Copy matching lines of {stream} to a file.",
            )
            for stream in ("stdout", "stderr")
        ),
        *(_pet(name, hidden=True) for name in _UNUSED if name.startswith("--")),
        _pet("--logs-specs", hidden=True),
    ]
    for add in reversed(added):
        command = add(command)
    return command


def name_unused(given: RunOptions) -> None:
    """Warn of each setting that has no effect. Raises `ValueError` if its value is a bad one."""
    _check_unused(given)
    for name, (harmless, advice) in _UNUSED.items():
        if name.startswith("--"):
            value = getattr(given, name.removeprefix("--").replace("-", "_")) or ""
            name = with_variable(name)
        else:
            value = os.environ.get(name, "")
        if value.strip().lower() not in ("", *harmless):
            warn_ignored(name, advice)


def _check_unused(given: RunOptions) -> None:
    def refuse(flag: str, value: str | None, expected: str) -> NoReturn:
        raise ValueError(f"{with_variable(flag)} cannot be {quoted(value)}; {expected}")

    if given.monitor_interval is not None and not is_seconds(given.monitor_interval):
        refuse("--monitor-interval", given.monitor_interval, "give a number of seconds above 0")
    if given.start_method not in (None, "spawn", "fork", "forkserver"):
        refuse("--start-method", given.start_method, "give spawn, fork or forkserver")
    if given.event_log_handler not in (None, "null", "console", "dynamic_rendezvous"):
        refuse("--event-log-handler", given.event_log_handler, "for events, use --log-format json")
    if given.logs_specs not in (None, "default"):
        advice = "no plug-in is loaded, so use --log-dir, --tee and --redirects"
        refuse("--logs-specs", given.logs_specs, advice)


def is_seconds(text: str) -> bool:
    try:
        return float(text) > 0
    except ValueError:
        return False


def warn_ignored(what: str, advice: str) -> None:
    logger.warning(f"ignoring torchrun's {what}: {advice}")


class AbbreviatingCommand(SectionedCommand):
    """Takes torchrun's flags in the forms that argparse allows, such as `--nproc 2` and `-t=3`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        takes_value = {flag: not each.is_flag for each in options for flag in each.opts}
        spelled_out = []
        words = iter(args)
        for word in words:
            if word in ("-", "--") or not word.startswith("-"):
                spelled_out += [word, *words]  # The rest is the command's.
                break
            flag, equals, value = word.partition("=")
            if flag.startswith("--") and (flag := flag.replace("_", "-")) not in takes_value:
                flag = _expand(flag, ctx)
            if not takes_value.get(flag):
                spelled_out.append(flag + equals + value)
            elif equals:
                spelled_out += [flag, value]
            else:
                spelled_out += [flag, *itertools.islice(words, 1)]
        try:
            return super().parse_args(ctx, spelled_out)
        except click.BadParameter as error:
            # click names only the flag, which the user may never have typed.
            if error.param and os.environ.get(variable_for(error.param.opts[0])):
                error.param_hint = with_variable(error.param.opts[0])
            raise


def _expand(prefix: str, ctx: click.Context) -> str:
    matches = [flag for flag in FLAGS if flag.startswith(prefix)]
    if len(matches) > 1:
        raise click.UsageError(f"{prefix} could be {' or '.join(matches)}; spell it out", ctx)
    return matches[0] if matches else prefix
