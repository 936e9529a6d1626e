"""Print everything that a user of the importable `trio_replica` can depend on by name.

Each line reads `subject: fact; fact`. The facts are worded so that a compatible change only ever
adds some: a keyword-only parameter that may now be positional too keeps `keyword` and gains
`position 2`. The exception is `required`, which may be dropped but never added.

Run this as a script, with PYTHONPATH pointing at the version to describe.
"""

import contextlib
import dataclasses
import dis
import enum
import http.client
import inspect
import os
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import click

import _trio_replica_pytest
import trio_replica
import trio_replica.testing
from trio_replica._cli import main as command_line

PATIENCE = 60
# Users are handed these and never construct one, so their parameters are free to change.
HANDED_OUT = ("Replica", "Simulation", "Node")
# What an option accepts is found by trying these, so that a wider range counts as an addition.
SAMPLE_VALUES = ("0", "1", "0.5", "64", "65535", "inf", "1@2", "word")


# Comparing two descriptions.


def parse(text):
    lines = (line.partition(": ") for line in text.splitlines() if line and line[0] != "#")
    return {subject: set(facts.split("; ")) for subject, _, facts in lines}


def render(entries):
    return "".join(f"{subject}: {'; '.join(facts)}\n" for subject, facts in entries if facts)


def broken_promises(released, current):
    """A sentence for each way in which a user of `released` would be broken by `current`."""
    problems = []
    for subject, facts in released.items():
        if subject not in current:
            problems.append(f"{subject} is gone")
        elif lost := facts - current[subject] - {"required"}:
            now = "; ".join(sorted(current[subject]))
            problems.append(f"{subject} has lost [{'; '.join(sorted(lost))}], and is now [{now}]")
    for subject, facts in current.items():
        # A parameter is `owner(name)` and a flag is `owner --name`. A new owner has no users yet.
        owner = re.sub(r"(\(\S+\)| \S+)$", "", subject)
        if "required" in facts - released.get(subject, set()) and owner in released:
            problems.append(f"{subject} is newly required")
    return problems


# Python.


def describe_module(module):
    for name in sorted(module.__all__):
        subject, value = f"{module.__name__}.{name}", getattr(module, name)
        describe = describe_class if inspect.isclass(value) else describe_function
        yield from describe(subject, value)


def describe_function(subject, function, *, is_method=False):
    if inspect.iscoroutinefunction(function):
        kind = "async function"
    elif inspect.isasyncgenfunction(inspect.unwrap(function)):
        kind = "async context manager"
    else:
        kind = "function"
    yield subject, [kind.replace("function", "method") if is_method else kind]
    yield from describe_parameters(subject, function, skip=int(is_method))


def describe_parameters(subject, function, *, skip):
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    for position, parameter in enumerate(parameters):
        if parameter.kind is parameter.VAR_POSITIONAL:
            yield f"{subject}(*)", [f"from position {position}"]
        elif parameter.kind is parameter.VAR_KEYWORD:
            yield f"{subject}(**)", ["any keyword"]
        else:
            facts = [] if parameter.kind is parameter.KEYWORD_ONLY else [f"position {position}"]
            facts += [] if parameter.kind is parameter.POSITIONAL_ONLY else ["keyword"]
            required = parameter.default is parameter.empty
            facts += ["required" if required else f"default {parameter.default!r}"]
            yield f"{subject}({parameter.name})", facts


def describe_class(subject, cls):
    frozen = dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen
    yield subject, ["class"] + ["dataclass"] * dataclasses.is_dataclass(cls) + ["frozen"] * frozen
    bases = [base.__name__ for base in cls.__mro__[1:-1]]
    yield f"{subject} bases", [name for name in bases if not name.startswith(("_", "Repr"))]
    if issubclass(cls, enum.Enum):
        for name, member in cls.__members__.items():
            yield f"{subject}.{name}", [f"value {member.value!r}"]
        return
    if cls.__name__ not in HANDED_OUT and inspect.isfunction(cls.__init__):
        yield from describe_parameters(subject, cls.__init__, skip=1)

    fields = (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    for name in sorted({*fields, *own_members(cls)}):
        member = inspect.getattr_static(cls, name, None)
        if isinstance(member, staticmethod | classmethod):
            yield from describe_function(f"{subject}.{name}", getattr(cls, name))
        elif inspect.isfunction(member):
            yield from describe_function(f"{subject}.{name}", member, is_method=True)
        else:
            yield f"{subject}.{name}", ["attribute"] + ["field"] * (name in fields)


def own_members(cls):
    """The public names that our classes define, or that their `__init__` assigns."""
    package = cls.__module__.partition(".")[0]
    names = set()
    for base in cls.__mro__:
        if base.__module__.partition(".")[0] == package:
            names |= set(vars(base))
            if inspect.isfunction(init := vars(base).get("__init__")):
                steps = dis.get_instructions(inspect.unwrap(init))
                names |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return {name for name in names if not name.startswith("_")}


def describe_plugin():
    parser, config = mock.MagicMock(), mock.MagicMock()
    _trio_replica_pytest.pytest_addoption(parser)
    _trio_replica_pytest.pytest_configure(config)
    for method, flags, settings in parser.mock_calls:
        if method.endswith("addoption"):
            takes = settings.get("action") or f"takes {settings.get('type', str).__name__}"
            yield from ((f"pytest {flag}", [takes]) for flag in flags)
    for _, (section, line), _ in config.addinivalue_line.mock_calls:
        if section == "markers":
            name, _, parameters = line.partition(":")[0].removesuffix(")").partition("(")
            yield f"pytest.mark.{name}", ["marker", *filter(None, parameters.split(", "))]


# The command line.


def describe_command(subject, command, parent=None):
    context = click.Context(command, parent, **command.context_settings)
    facts = ["command"]
    if context.token_normalize_func and context.token_normalize_func("a_b") == "a-b":
        facts.append("reads _ in a flag as -")
    yield subject, facts
    for parameter in command.get_params(context):
        yield from describe_option(subject, parameter, context)
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            inner = command.get_command(context, name)
            yield from describe_command(f"{subject} {name}", inner, context)


def describe_option(command, option, context):
    required = ["required"] * option.required
    if isinstance(option, click.Argument):
        count = "any number of words" if option.nargs == -1 else f"{option.nargs} word"
        yield f"{command} {option.name.upper()}", [count, *required]
        return
    flags = [*option.opts, *option.secondary_opts]
    if "--help" in flags:
        flags.sort(reverse=True)  # Some versions of click keep these in a set.
    facts = ["switch" if option.is_flag else "takes a value", *required]
    if not option.is_flag and option.flag_value == "true":
        facts.append("the value may be left out")
    if option.multiple:
        facts.append("repeatable")
    if isinstance(option.default, str | int | float) and not option.is_flag:
        facts.append(f"default {option.default!r}")
    variables = [option.envvar] if isinstance(option.envvar, str) else option.envvar or []
    facts += [f"${variable}" for variable in variables]
    yield f"{command} {flags[0]}", facts + [f"also {alias}" for alias in flags[1:]]
    if not option.is_flag:
        values = getattr(option.type, "choices", SAMPLE_VALUES)
        yield f"{command} {flags[0]} accepts", [v for v in values if accepts(option, v, context)]


def accepts(option, value, context):
    try:
        option.type.convert(value, option, context)
    except click.BadParameter:
        return False
    return True


class WatchedEnviron(dict):
    """An empty environment that notes which variables the package asks for."""

    def __init__(self):
        self.asked = set()

    def get(self, name, default=None):
        if sys._getframe(1).f_globals["__name__"].startswith("trio_replica"):
            self.asked.add(name)
        return default


def describe_variables():
    """The variables that a command reads itself, which click cannot tell us about."""
    for words in ["run", "script.py"], ["engine"]:
        with (
            mock.patch("os.environ", WatchedEnviron()) as environ,
            mock.patch("os.isatty", return_value=False),
            mock.patch("signal.signal"),
            mock.patch("trio.run", return_value=0),  # Stop once the settings have been read.
            contextlib.suppress(SystemExit),
        ):
            command_line(words, standalone_mode=False)
        for name in sorted(environ.asked):
            yield f"trio-replica {words[0]} ${name}", ["read"]


# HTTP.


def describe_routes():
    """Ask real servers for every string in the source that looks like a path."""
    sources = Path(trio_replica.__file__).parent.rglob("*.py")
    paths = {path for file in sources for path in re.findall(r'"(/[\w/]+)"', file.read_text())}
    idle = [sys.executable, "-c", "import time; time.sleep(600)"]
    local = ["--host=127.0.0.1", "--port=0"]
    # Corrected: 0.1.0 served /metrics without that flag, and the real SGLang does not.
    sglang = ["engine", "-m", "sglang.launch_server", "--enable-metrics", *local]
    with socket.socket() as no_leader:
        no_leader.bind(("127.0.0.1", 0))
        leader = f"--dist-init-addr=127.0.0.1:{no_leader.getsockname()[1]}"
        for server, words in {
            "launcher": ["run", "--health-addr=127.0.0.1:0", *idle],
            "vLLM leader": ["engine", *local],
            "SGLang leader": sglang,
            "SGLang worker": [*sglang, "--nnodes=2", "--node-rank=1", leader],
        }.items():
            with serving(words) as port:
                for path in sorted(paths):
                    methods = [m for m in ("GET", "HEAD", "POST") if is_routed(port, m, path)]
                    yield f"HTTP {server} {path}", methods


@contextlib.contextmanager
def serving(words):
    # No scheduler's variables or secret of the machine that runs the tests.
    environ = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    command = [sys.executable, "-m", "trio_replica", *words]
    with subprocess.Popen(command, env=environ, stderr=subprocess.PIPE, text=True) as server:
        watchdog = threading.Timer(PATIENCE, server.kill)
        watchdog.start()
        try:
            log = ""
            while not (url := re.search(r"http://127\.0\.0\.1:(\d+)", log)):
                line = server.stderr.readline()
                assert line, f"{words} never said where it serves:\n{log}"
                log += line
            yield int(url[1])
        finally:
            watchdog.cancel()
            server.kill()


def is_routed(port, method, path):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, PATIENCE)) as client:
        client.request(method, path)
        return client.getresponse().status not in (404, 405)


def main():
    for heading, entries in {
        "trio_replica": describe_module(trio_replica),
        "trio_replica.testing": describe_module(trio_replica.testing),
        "The pytest plugin": describe_plugin(),
        "Commands and flags": describe_command("trio-replica", command_line),
        "Variables that belong to no flag": describe_variables(),
        "HTTP routes": describe_routes(),
    }.items():
        print(f"\n# {heading}\n{render(entries)}", end="")


if __name__ == "__main__":
    main()
