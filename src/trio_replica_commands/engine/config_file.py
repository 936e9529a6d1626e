"""`--config FILE.yaml`, which both engines turn into flags that give way to the command line's.

A few hundred bytes of YAML can stand for billions of values, since an alias repeats what it names.
So the file is first read as a graph, in which an alias costs nothing, and is measured there.
"""

import io
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from ..options import CommandError
from ..plumbing import clip, quoted

_MAX_KIB = 64  # of the file, and also of what its aliases stand for
_MAX_DEPTH = 32
_MAX_DIGITS = 100
_NUMBERS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")
_IS_A_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.-]*").fullmatch
# It comes with text pasted from a web page, and PyYAML would blame another line.
_NO_BREAK_SPACE_AFTER_KEY = re.compile(rb"^([\w.-]+:)\xc2\xa0", re.MULTILINE).search


def read_config(path: str, our_flags: Collection[str]) -> list[str]:
    """Return the file's settings, each as `--flag` or `--flag=value`. Raises `CommandError`."""
    try:
        settings = _load(Path(path))
        if not isinstance(settings, dict):
            raise ValueError("expected a line for each flag, such as `port: 8000`")
        return [word for key, value in settings.items() for word in _words(key, value, our_flags)]
    except OSError as error:
        problem = f"cannot read the file ({error.strerror})"
    except yaml.YAMLError as error:
        problem = f"expected YAML in UTF-8: {' '.join(str(error).split())}"
    except RecursionError:
        problem = f"values are nested more than {_MAX_DEPTH} deep"
    except (ValueError, OverflowError) as error:
        problem = str(error)
    raise CommandError(f"--config {quoted(path)}: {clip(problem, 500)}")


def _load(path: Path) -> object:
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise ValueError("the file's name must end in .yaml or .yml")
    with path.open("rb") as file:
        data = file.read(_MAX_KIB * 1024 + 1)
    if len(data) > _MAX_KIB * 1024:
        raise ValueError(f"the file is over the limit of {_MAX_KIB} KiB")
    pasted = _NO_BREAK_SPACE_AFTER_KEY(data)
    if pasted:
        raise ValueError(f"a no-break space follows `{pasted[1].decode()}`; type a plain one")
    # Given a stream, PyYAML decodes it, and its errors quote no line, which might hold a key.
    return yaml.load(io.BytesIO(data), _CarefulLoader)


class _Refused(ValueError):
    """It names the line and not the value, which might be a key."""

    def __init__(self, node: yaml.Node, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


class _CarefulLoader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        _measure(node, ancestors=[])
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):  # such as for a date in month 13
            kind = node.tag.rpartition(":")[2]
            raise _Refused(node, f"this is no valid {kind}; if it is text, quote it") from None


def _measure(node: yaml.Node, ancestors: list[yaml.Node]) -> int:
    """Return about how long `node` is with its aliases written out, unless that is too long.

    Every visit counts for at least 1, so the limit bounds our own work too.
    """
    if node in ancestors:
        raise _Refused(node, "this value contains an alias of itself")
    if len(ancestors) > _MAX_DEPTH:
        raise _Refused(node, f"values are nested more than {_MAX_DEPTH} deep")
    if isinstance(node, yaml.ScalarNode):
        if node.tag in _NUMBERS and len(node.value) > _MAX_DIGITS:
            raise _Refused(node, f"a number has over {_MAX_DIGITS} digits; if it is text, quote it")
        return len(node.value) or 1

    children = node.value
    if isinstance(node, yaml.MappingNode):
        children = [child for pair in node.value for child in pair]
    length = 1
    for child in children:
        length += _measure(child, [*ancestors, node])
        if length > _MAX_KIB * 1024:
            raise _Refused(node, f"aliases make this longer than the limit of {_MAX_KIB} KiB")
    return length


def _words(key: object, value: object, our_flags: Collection[str]) -> list[str]:
    if not (isinstance(key, str) and _IS_A_NAME(key)):
        raise ValueError(f"{quoted(key)} is no flag's name; write `port: 8000` for --port 8000")
    name = "--" + key.replace("_", "-")
    if isinstance(value, bool):
        return [name] if value else []
    items = value if isinstance(value, list) else [value]
    if None in items:
        raise ValueError(f"{quoted(key)} lacks a value; give one, or remove the line")
    if name not in our_flags:
        return [f"{name}="] if items else []  # Only its name will be looked at.
    if any(isinstance(item, dict | list | tuple | set | bytes) for item in items):
        raise ValueError(f"{quoted(key)} takes text or a number, not a structure")
    return [f"{name}={item}" for item in items]
