"""The `trio-replica` command. Each subcommand is the `command` of the module named after it."""

import importlib
import signal
import sys

import click

# Summaries live here so that `--help` imports none of the commands.
_SUMMARIES = {
    "demo": "Watch real processes assemble, lose a rank and all say which.",
    "run": "Run a command on every node, and stop them all if one fails.",
    "status": "Ask a leader who has joined and who is missing.",
    "engine": "Serve a simulated model across nodes, with an OpenAI-style API.",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_SUMMARIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _SUMMARIES:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_SUMMARIES.items()))


@click.group(
    "trio-replica",
    cls=_LazyGroup,
    # Placeholders, from which click suggests a command after a typo.
    commands=[click.Command(name) for name in _SUMMARIES],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(
    package_name="trio-replica", prog_name="trio-replica", message="%(prog)s %(version)s"
)
@click.pass_context
def main(context: click.Context) -> None:
    """Assemble processes on many machines into one replica that lives and fails as a whole."""
    # `_trio_replica_command` has held signals back. `run` lets them in once it has handlers.
    if context.invoked_subcommand != "run" and sys.platform != "win32":
        if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
