"""Users' values, which must be plain JSON.

They are checked here because the encoder is too forgiving: it would turn NaN into null,
bytes into base64 and integer keys into strings, and the other ranks would never know.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from .limits import MAX_NESTING

_ALWAYS_FINE = frozenset({str, bool, type(None)})
_MAX_INTEGER_BITS = 4096
_ESCAPE = re.compile(rb"\\.")
# Makes all digits alike, and all brackets, so that a plain search can find them.
_SHAPE = bytes.maketrans(b"123456789+E{}", b"0000000000e[]")
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[]"))


def json_copy(value: object, depth: int = 0) -> Any:
    """Return what a peer would decode, or raise if that would not equal `value`."""
    if type(value) in _ALWAYS_FINE:
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        if value.bit_length() > _MAX_INTEGER_BITS:  # Decoders refuse thousands of digits.
            raise ValueError(f"an integer is over {_MAX_INTEGER_BITS} bits; send it as a string")
        return int(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError(f"JSON has no {value}; send None or a string in its place")
        return float(value)
    if depth >= MAX_NESTING:
        raise ValueError(f"the value contains itself, or is nested over {MAX_NESTING} deep")
    if isinstance(value, list | tuple):
        return [json_copy(item, depth + 1) for item in value]
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"JSON keys must be strings, not {key!r}; convert them with str()")
        return {json_copy(key): json_copy(item, depth + 1) for key, item in value.items()}
    raise TypeError(
        f"a value of type {type(value).__name__} is not JSON; use None, booleans, numbers, "
        "strings, lists and dicts"
    )


def checked_encoding(value: object) -> bytes:
    """Encode a value from a peer, or raise as `json_copy` would. It may be an undecoded `Raw`.

    Decoding a long list takes far longer than passing it on. Its syntax has been checked, so all
    that can still be wrong is its UTF-8, its nesting or the size of a number. It is decoded only
    if one of the last two looks suspicious.
    """
    text = msgspec.json.encode(value)
    text.decode()
    between_strings = _ESCAPE.sub(b"", text).split(b'"')[::2]
    shape = b"".join(between_strings).translate(_SHAPE)
    if _is_too_deep(shape) or b"e000" in shape or b"0" * 200 in shape:
        return msgspec.json.encode(json_copy(msgspec.json.decode(text)))
    return text


def _is_too_deep(shape: bytes) -> bool:
    brackets = shape.translate(None, _ALL_BUT_BRACKETS)
    for _ in range(MAX_NESTING):
        brackets = brackets.replace(b"[]", b"")  # The innermost level.
    return bool(brackets)


def json_size(value: object) -> int:
    return len(msgspec.json.encode(value))


def json_text(value: object) -> str:
    return msgspec.json.encode(value, order="sorted").decode()


def same_json(a: object, b: object) -> bool:
    """Like `==`, except that `true` is not `1`."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same_json(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same_json, a, b))
    return a == b and isinstance(a, bool) == isinstance(b, bool)
