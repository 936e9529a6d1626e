"""The `trio-replica` command: `run`, `status`, `engine` and `demo`.

They stand on the library's public names alone, as any other program would. This file runs before
the library is imported, which takes a noticeable time. Meanwhile Ctrl-C would print a traceback,
any other signal would kill the command with no word, and the kernel would drop every signal to a
container's process 1. So it imports little, and holds signals back until a command is ready.

That cannot cover the few hundredths of a second in which Python itself starts. And under
`python -m trio_replica` the library is imported before this file, so most of the loading is bare.
"""

import importlib
import os
import signal
import sys
from collections.abc import Sequence

# Each module has a `main(words)`. The summaries are here so that `--help` imports none of them.
_COMMANDS = {
    "demo": ("demo", "Watch real processes assemble, lose a rank and all say which."),
    "run": ("launcher.run", "Run a command on every node, and stop them all if one fails."),
    "status": ("status", "Ask a leader who has joined and who is missing."),
    "engine": ("engine.command", "Serve a simulated model across nodes, with an OpenAI-style API."),
}

# Started through a link with one of these names, we are that engine's own command.
_ENGINE_PROGRAMS = ("vllm", "sglang")

_HELP = """\
usage: trio-replica [--version] COMMAND [ARGS]...

Assemble processes on many machines into one replica that lives and fails as a whole.

Commands:
"""


def main() -> None:
    if sys.platform != "win32":
        _hold_signals()
        if os.getpid() == 1:
            _stay_behind_as_init()
        _let_the_keyboard_through()
    program, words = os.path.basename(sys.argv[0]), sys.argv[1:]
    if program in _ENGINE_PROGRAMS:
        words = ["engine", program, *words]
    run_command(words)


def run_command(words: Sequence[str]) -> None:
    """Return, or raise `SystemExit`."""
    name = words[0] if words else ""
    if name not in _COMMANDS:
        sys.exit(_answer_for_ourselves(name))
    module = importlib.import_module(f"{__name__}.{_COMMANDS[name][0]}")
    from .options import CommandError, UsageError

    if name != "run":  # The launcher lets signals in once it has handlers for them.
        _release_signals()
    try:
        module.main(list(words[1:]))
    except CommandError as error:
        if isinstance(error, UsageError):
            print(f"Try 'trio-replica {name} --help' for help.\n", file=sys.stderr)
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _answer_for_ourselves(word: str) -> int:
    """Return the exit code, for a line that names no command."""
    listing = "".join(f"  {name:8}{summary}\n" for name, (_, summary) in _COMMANDS.items())
    if word in ("-h", "--help"):
        print(_HELP + listing, end="")
        return 0
    if word == "--version":
        from importlib.metadata import version

        print("trio-replica", version("trio-replica"))
        return 0
    print(_HELP + listing, end="", file=sys.stderr)
    if word:
        from difflib import get_close_matches

        guess = "".join(f" Did you mean {name}?" for name in get_close_matches(word, _COMMANDS, 1))
        print(f"\nError: No such command {word!a}.{guess}", file=sys.stderr)
    return 2


def _hold_signals() -> None:
    """The kernel keeps a blocked signal, even for process 1."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())


def _let_the_keyboard_through() -> None:
    """Ctrl-C and Ctrl-Z act at once, in case an import hangs."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT, signal.SIGTSTP])


def _release_signals() -> None:
    if sys.platform != "win32":
        if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _stay_behind_as_init() -> None:
    """Fork, and return only in the child. Process 1 reaps orphans and passes signals on.

    Every orphan in a container becomes a child of its process 1, and stays a zombie until that
    reaps it. To do so in the command's own process would also take the exit statuses that trio
    and `subprocess` are waiting for.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, exit statuses are discarded.
    if not (command := os.fork()):
        os.setsid()  # Otherwise a Ctrl-C would come twice: from the terminal, and from process 1.
        return
    while True:
        if (number := signal.sigwait(signal.valid_signals())) != signal.SIGCHLD:
            os.kill(command, number)
            continue
        while (dead := os.waitpid(-1, os.WNOHANG))[0]:
            if dead[0] == command:
                code = os.waitstatus_to_exitcode(dead[1])
                os._exit(code if code >= 0 else 128 - code)
