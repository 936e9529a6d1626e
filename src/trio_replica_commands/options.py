"""How a feature declares its options, and how a command line fills them in.

A feature has a dataclass with a field for each of its flags, and nothing else declares them:

    @dataclass(frozen=True, kw_only=True)
    class DrainOptions:
        drain_timeout: float = flag(60, seconds, "SECONDS", "Time for a drain.")

A command gives such classes to a `Parser`, and then asks for each by `Given.read`. A rule about
several of a feature's flags goes in its `__post_init__`, which raises `ValueError`.
"""

import argparse
import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NoReturn, TypeVar

from .plumbing import quoted

T = TypeVar("T")

_HELP_COLUMN = 30
_MORE_HELP = "--help-all shows every option.\n"


class CommandError(Exception):
    """Ends the command with its message and `exit_code`, and with no traceback."""

    exit_code = 1


class UsageError(CommandError):
    """The command line or a variable is wrong. The message says what to give instead."""

    exit_code = 2


@dataclass(frozen=True)
class _Flag:
    parse: Callable[[Any], object]
    metavar: str | None  # `None` for a switch
    help: str
    aliases: Sequence[str] = ()
    repeated: bool = False


def flag(
    default: object,
    parse: Callable[[Any], object],
    metavar: str,
    help: str,
    *,
    aliases: Sequence[str] = (),
    repeated: bool = False,
) -> Any:
    """A field for the flag that is named after it.

    `parse` turns the text into the field's value, or raises `ValueError` to say what to give. For a
    `repeated` flag it gets a list of all the texts. The help shows a default that is a number.
    """
    if type(default) in (int, float):
        help += f" [default: {default:g}]"
    spec = _Flag(parse, metavar, help, aliases, repeated)
    return dataclasses.field(default=default, metadata={"flag": spec})


def switch(help: str, *, aliases: Sequence[str] = ()) -> Any:
    """A field for a flag that takes no value."""
    spec = _Flag(_one_or_zero, None, help, aliases)
    return dataclasses.field(default=False, metadata={"flag": spec})


def _flags_of(feature: Any) -> Iterator[tuple[str, str, _Flag]]:
    """Each one's field, its name on the command line, and the rest."""
    for field in dataclasses.fields(feature):
        if "flag" in field.metadata:
            yield field.name, "--" + field.name.replace("_", "-"), field.metadata["flag"]


class Given:
    """What a command line says, as text. An empty value is unset, as `--addr "$UNSET"` intends."""

    def __init__(self, texts: Mapping[str, list[str]]) -> None:
        self._texts: dict[str, list[str]] = {}
        self._sources: dict[str, str] = {}
        for name, values in texts.items():
            self.fall_back(name, values, source=name)

    def __contains__(self, name: str) -> bool:
        return name in self._texts

    def text(self, name: str) -> str | None:
        """The last value of that flag."""
        return self._texts[name][-1] if name in self else None

    def source(self, name: str) -> str:
        """What to call that flag in a message, since its value may have come from a variable."""
        return self._sources.get(name, name)

    def is_typed(self, name: str) -> bool:
        """Whether the flag itself was given, and not a variable in its place."""
        return self._sources.get(name) == name

    def put(self, name: str, texts: list[str], *, source: str) -> None:
        """Give the flag these values, even if they are empty or it has others."""
        self._texts[name], self._sources[name] = texts, source

    def fall_back(self, name: str, texts: Iterable[str], *, source: str) -> None:
        """Take the flag's value from somewhere else, unless it has one."""
        filled = [text for text in texts if text and text.strip()]
        if filled and name not in self:
            self._texts[name], self._sources[name] = filled, source

    def fall_back_on_variable(self, name: str, variable: str) -> None:
        self.fall_back(name, [os.environ.get(variable, "")], source=variable)

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Turn a `ValueError` into a `UsageError` that names where that flag's value came from."""
        try:
            yield
        except ValueError as error:
            raise UsageError(f"{self.source(name)}: {error}") from None

    def read(self, feature: type[T]) -> T:
        """Raises `UsageError`."""
        values = {}
        for field, name, spec in _flags_of(feature):
            if name in self:
                texts = self._texts[name]
                with self.blaming(name):
                    values[field] = spec.parse(texts if spec.repeated else texts[-1])
        try:
            return feature(**values)
        except ValueError as error:
            raise UsageError(str(error)) from None


class _WholeHelp(argparse.Action):
    def __call__(self, parser: Any, *_: Any, **__: Any) -> None:
        print(parser.format_help(whole=True), end="")
        parser.exit()


class Parser(argparse.ArgumentParser):
    """`sections` maps each heading of the help to the features whose flags come under it."""

    def __init__(
        self,
        usage: str,
        description: str,
        sections: Mapping[str, Sequence[type]],
        *,
        epilog: str | None = None,
    ) -> None:
        super().__init__(
            usage=usage,
            description=description,
            epilog=epilog,
            formatter_class=partial(
                argparse.RawDescriptionHelpFormatter, max_help_position=_HELP_COLUMN
            ),
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
            add_help=False,
        )
        self.add_argument("-h", "--help", action="help", help=argparse.SUPPRESS)
        self.takes_a_value = {"-h": False, "--help": False}
        self._flags: dict[str, _Flag] = {}
        self._short_help: Mapping[str, Sequence[str]] = {}
        self.main_name: dict[str, str] = {}  # for each of a flag's names
        for title, features in sections.items():
            group = self.add_argument_group(title)
            for feature in features:
                for _, name, spec in _flags_of(feature):
                    self._add_flag(group, name, spec)

    def shorten_help(self, sections: Mapping[str, Sequence[str]]) -> None:
        """Have `--help` show only these flags under these headings, and `--help-all` the rest."""
        self._short_help = sections
        self.add_argument("--help-all", action=_WholeHelp, nargs=0, help=argparse.SUPPRESS)
        self.takes_a_value["--help-all"] = False

    def format_help(self, *, whole: bool = False) -> str:
        if whole or not self._short_help:
            return super().format_help()
        short = Parser(self.usage or "", self.description or "", {}, epilog=_MORE_HELP)
        for title, names in self._short_help.items():
            group = short.add_argument_group(title)
            for name in names:
                short._add_flag(group, name, self._flags[name])
        return short.format_help()

    def _add_flag(self, group: Any, name: str, spec: _Flag) -> None:
        self._flags[name] = spec
        names = [name, *spec.aliases]
        if spec.metavar is None:
            group.add_argument(*names, dest=name, help=spec.help, action="append_const", const="1")
        else:
            group.add_argument(
                *names, dest=name, help=spec.help, action="append", metavar=spec.metavar
            )
        self.takes_a_value |= dict.fromkeys(names, spec.metavar is not None)
        self.main_name |= dict.fromkeys(names, name)

    def accept(self, name: str) -> None:
        """Take a flag that has a value, belongs to no feature, and is not in the help."""
        self._add_flag(self, name, _Flag(str, "VALUE", argparse.SUPPRESS))

    def completion(self, shell: str, command: str) -> str:
        """A script that has `shell` complete our flags after `trio-replica COMMAND`.

        Raises `ValueError` for an unknown shell, and `CommandError` if shtab is missing.
        """
        try:
            import shtab
        except ImportError:
            raise CommandError("completion needs the package shtab; pip install shtab") from None
        shell = one_of(*shtab.SUPPORTED_SHELLS)(shell)
        program = argparse.ArgumentParser(prog="trio-replica")
        # shtab leaves out a subcommand that has no help.
        summary = (self.description or command).splitlines()[0]
        ours = program.add_subparsers().add_parser(command, help=summary)
        # The flags are declared afresh, since zsh would misread a metavar such as HOST:PORT.
        for name, spec in self._flags.items():
            kind = "store_true" if spec.metavar is None else "append"
            action = ours.add_argument(name, *spec.aliases, action=kind, help=spec.help)
            if spec.metavar in ("FILE", "DIR"):
                vars(action)["complete"] = shtab.FILE
        arguments = ours.add_argument("arguments", nargs=argparse.REMAINDER)
        vars(arguments)["complete"] = shtab.FILE
        return shtab.complete(program, shell)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def read(
        self,
        words: Sequence[str],
        *,
        stop_at_an_argument: bool = False,
        spell_out: Callable[[str], str] = str,
    ) -> tuple[Given, list[str]]:
        """Return the flags and the other arguments. `spell_out` is asked about an unknown flag.

        argparse takes no value that begins with a dash, such as `--worker-args --headless`, unless
        an equals sign joins the two. So each flag is joined to its value first.
        """
        flags: list[str] = []
        arguments: list[str] = []
        unread = iter(words)
        for word in unread:
            if word == "--":
                arguments += unread
            elif word == "-" or not word.startswith("-"):
                arguments += [word, *unread] if stop_at_an_argument else [word]
            else:
                flags.append(self._with_its_value(word, unread, spell_out))
        return Given(vars(self.parse_args(flags))), arguments

    def _with_its_value(
        self, word: str, unread: Iterator[str], spell_out: Callable[[str], str]
    ) -> str:
        name, equals, value = word.partition("=")
        if name.startswith("--") and name not in self.takes_a_value:
            name = spell_out(name.replace("_", "-"))
            if name not in self.takes_a_value:
                raise UsageError(f"No such option: {quoted(name)}.{self._suggest(name)}")
        if equals and self.takes_a_value.get(name) is False:
            raise UsageError(f"{name} does not take a value")
        if equals or not self.takes_a_value.get(name):
            return name + equals + value
        following = next(unread, None)
        if following is None:
            raise UsageError(f"{name} needs a value")
        return f"{name}={following}"

    def _suggest(self, name: str) -> str:
        import difflib

        close = difflib.get_close_matches(name, self.takes_a_value)
        return f" Did you mean {' or '.join(close)}?" if close else ""


# Values that several features take


def _one_or_zero(text: str) -> bool:
    """A switch has a value only if it comes from a variable."""
    if not text.strip().isdecimal():
        raise ValueError(f"expected 1 or 0, not {quoted(text)}")
    return bool(int(text))


def _seconds(*, zero: bool, forever: bool) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            number = float(text)
        except ValueError:
            number = math.nan  # It fails every comparison.
        if (number > 0 or (zero and number == 0)) and (forever or number < math.inf):
            return number
        least = "0 or more" if zero else "above 0"
        or_inf = ", or inf for no limit" if forever else ""
        raise ValueError(f"give a number of seconds {least}{or_inf}, not {quoted(text)}")

    return parse


seconds = _seconds(zero=False, forever=False)
seconds_or_inf = _seconds(zero=False, forever=True)
seconds_or_zero = _seconds(zero=True, forever=False)
any_seconds = _seconds(zero=True, forever=True)


def whole_number(least: int, most: float = math.inf) -> Callable[[str], int]:
    def parse(text: str) -> int:
        digits = text.strip()
        if digits.isdecimal() and len(digits) < 19 and least <= int(digits) <= most:
            return int(digits)
        span = f"from {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"give a whole number {span}, not {quoted(text)}")

    return parse


def rank_or_auto(text: str) -> int | Literal["auto"]:
    if text.strip().lower() == "auto":
        return "auto"
    if not text.strip().isdecimal():
        raise ValueError(f"give a whole number from 0, or auto, not {quoted(text)}")
    return int(text)


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.strip() not in choices:
            expected = " or ".join(filter(None, [", ".join(choices[:-1]), choices[-1]]))
            raise ValueError(f"give {expected}, not {quoted(text)}")
        return text.strip()

    return parse


def existing_file(text: str) -> str:
    if not os.path.exists(text) or os.path.isdir(text):
        raise ValueError(f"there is no file {quoted(text)}")
    return text


def listed(texts: Iterable[str]) -> list[str]:
    """The words of a flag that may be repeated, or may list several with commas or spaces."""
    return [word for text in texts for word in text.replace(",", " ").split()]
