"""Sorts a real engine's command line into the flags that we act on and those that we ignore.

An option parser cannot do this alone: it does not know whether a foreign flag takes a value,
and it would read `-dpr 1` as containing `-r 1`.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from .dialects import Dialect

_ENTRY_POINTS = {
    "sglang.launch_server": Dialect.SGLANG,
    "vllm.entrypoints.openai.api_server": Dialect.VLLM,
}
_DIALECT_FLAGS = {
    Dialect.VLLM: (
        "--master-addr",
        "--master-port",
        "--headless",
        "--distributed-timeout-seconds",
        *("-tp", "-pp", "-dp", "-dpl", "-dpr", "-dpa", "-dpp"),
        *("--data-parallel-size-local", "--data-parallel-start-rank"),
        *("--data-parallel-address", "--data-parallel-rpc-port"),
    ),
    Dialect.SGLANG: (
        *("--model-path", "--dist-init-addr", "--nccl-init-addr", "--dist-timeout"),
        *("--tp-size", "--pp-size", "--enable-metrics"),
    ),
}
_TAKE_MANY = ("--served-model-name", "--api-key")
_LIKELY_SWITCHES = ("--enable-", "--disable-", "--no-", "--trust-remote-code", "--enforce-eager")
_IS_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=|$)").match  # not -1, nor "--a b"


@dataclass
class CommandLine:
    dialect: Dialect = Dialect.VLLM
    ours: list[str] = field(default_factory=list)  # each as --flag or --flag=value
    ignored: list[str] = field(default_factory=list)  # names only: a value may be a credential
    positional: list[str] = field(default_factory=list)
    leftovers: list[str] = field(default_factory=list)  # of ignored flags: perhaps the model


def sort_arguments(
    args: list[str], from_file: list[str], *, options: Collection[str], switches: Collection[str]
) -> CommandLine:
    """Our `options` take a value and our `switches` do not. Raises `ValueError`.

    Each of `from_file` is `--flag` or `--flag=value`, and gives way to the same flag in `args`.
    """
    line = CommandLine()
    evidence: dict[Dialect, str] = {}
    if args[:1] == ["serve"]:  # both engines have this subcommand
        args = args[1:]
    elif args[:1] == ["-m"]:
        module, args = "".join(args[1:2]), args[2:]
        if module not in _ENTRY_POINTS:
            raise ValueError(f"-m takes {' or '.join(_ENTRY_POINTS)}, not {module!a}")
        evidence[_ENTRY_POINTS[module]] = f"-m {module}"

    groups: list[tuple[str, list[str]]] = []
    for arg in args:
        if arg[:2] in options and arg[2:].isdigit():  # -n3
            groups.append((arg[:2], [arg[2:]]))
        elif _IS_FLAG(arg):
            groups.append((arg, []))
        elif arg != "--":
            (groups[-1][1] if groups else line.positional).append(arg)

    given = {_flag_of(arg) for arg, _ in groups}
    groups[:0] = [(arg, []) for arg in from_file if _flag_of(arg) not in given]

    for arg, words in groups:
        _, equals, attached = arg.partition("=")
        flag = _flag_of(arg)
        values = [attached, *words] if equals else words
        evidence |= {dialect: flag for dialect, flags in _DIALECT_FLAGS.items() if flag in flags}
        if flag in switches:
            line.ours.append(flag + equals + attached)
            line.positional += words
        elif flag in options:
            count = len(values) if flag in _TAKE_MANY else 1
            joint = "=" if len(flag) > 2 else ""
            line.ours += [flag + joint + value for value in values[:count]] or [flag]
            line.positional += values[count:]
        elif flag.startswith("--sim-"):
            line.ours.append(flag)  # a typo, for the parser to refuse
        else:
            if flag not in line.ignored:
                line.ignored.append(flag)
            takes_value = not (equals or flag.startswith(_LIKELY_SWITCHES))
            line.leftovers += words[1:] if takes_value else words

    if len(evidence) > 1:
        raise ValueError(
            f"{evidence[Dialect.VLLM]} is vLLM's and {evidence[Dialect.SGLANG]} is SGLang's; "
            "neither engine would accept both"
        )
    line.dialect = next(iter(evidence), Dialect.VLLM)
    return line


def _flag_of(arg: str) -> str:
    return arg.partition("=")[0].replace("_", "-")
