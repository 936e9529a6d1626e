"""Users' values, which must be plain JSON.

They are checked here because the encoder is too forgiving: it would turn NaN into null,
bytes into base64 and integer keys into strings, and the other ranks would never know.

The size is counted while a value is copied, and the copy stops at the limit. A rank sends no
heartbeat meanwhile, and a list that holds one list twice, 60 deep, could never be copied whole.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from .limits import MAX_NESTING

_MAX_INTEGER_BITS = 4096
_LONG_PART_BYTES = 1024
_LARGEST_SIZE = 2**53 - 1  # A `call` can carry no more, and a lazy mapping may have any length.
_ESCAPE = re.compile(rb"\\.")
# Makes all digits alike, and all brackets, so that a plain search can find them.
_SHAPE = bytes.maketrans(b"123456789+E{}", b"0000000000e[]")
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[]"))


class TooLarge(ValueError):
    """A value is over its limit. It takes `size` bytes or more, since counting stopped there."""

    def __init__(self, size: int, limit: int) -> None:
        super().__init__(f"the value is at least {size} bytes, and the limit is {limit}")
        self.size = min(size, _LARGEST_SIZE)


def json_copy(value: object, limit: int) -> Any:
    """Return what a peer would decode. Raise if that would not equal `value`, or is `TooLarge`."""
    copy = _Copier(limit).copy(value, 0)
    if (size := json_size(copy)) > limit:
        raise TooLarge(size, limit)
    return copy


def json_encode(value: object, limit: int) -> msgspec.Raw:
    """Encode `value`, or raise as `json_copy` would."""
    text = msgspec.json.encode(_Copier(limit).copy(value, 0))
    if len(text) > limit:
        raise TooLarge(len(text), limit)
    return msgspec.Raw(text)


class _Copier:
    """Copies one value, and counts the fewest bytes that its encoding can take.

    Every value counts for one byte, which its container adds in advance. So a long list is refused
    before its first item is read, and short scalars need no counting. The true size is at most
    about thirteen times the count, which is little enough to encode and measure.
    """

    __slots__ = ("_limit", "_long_parts", "_size")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._size = 1
        # A long container that is held many times is copied once for each depth. Keeping the
        # original here too stops its id from passing to another object.
        self._long_parts: dict[tuple[int, int], tuple[object, Any, int]] = {}

    def copy(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is str:
            self._size += len(value) + 1  # Not `_count`, since strings are the commonest values.
            if self._size > self._limit:
                raise TooLarge(self._size, self._limit)
            return value
        if kind is int:
            if value.bit_length() > 64:
                self._count_long_integer(value)
            return value
        if kind is float:
            if not math.isfinite(value):
                raise ValueError(f"JSON has no {value}; send None or a string in its place")
            return value
        if value is None or kind is bool:
            return value
        if isinstance(value, (dict, list, tuple, Mapping)):  # The quickest to recognise is first.
            return self._copy_container(value, depth)
        if isinstance(value, str):
            self._count(len(value) + 1)
            return str.__str__(value)
        if isinstance(value, int):
            return self.copy(int(value), depth)
        if isinstance(value, float):
            return self.copy(float(value), depth)
        raise TypeError(
            f"a value of type {kind.__name__} is not JSON; use None, booleans, numbers, "
            "strings, lists and dicts"
        )

    def _copy_container(self, value: Any, depth: int) -> Any:
        if depth >= MAX_NESTING:
            raise ValueError(f"the value contains itself, or is nested over {MAX_NESTING} deep")
        if self._long_parts and (id(value), depth) in self._long_parts:
            _, copy, size = self._long_parts[id(value), depth]
            self._count(size)
            return copy
        size_before = self._size
        if isinstance(value, (list, tuple)):
            self._count(2 * len(value))  # Each item, and its comma.
            copy = []
            for item in value:
                copy.append(self.copy(item, depth + 1))
        else:
            self._count(4 * len(value))  # Each key and item, with their colon and comma.
            copy = {}
            for key, item in value.items():
                if not isinstance(key, str):
                    raise TypeError(
                        f"JSON keys must be strings, not {type(key).__name__}; "
                        "convert them with str()"
                    )
                copy[self.copy(key, depth)] = self.copy(item, depth + 1)
        if self._size - size_before > _LONG_PART_BYTES:
            self._long_parts[id(value), depth] = value, copy, self._size - size_before
        return copy

    def _count_long_integer(self, value: int) -> None:
        if value.bit_length() > _MAX_INTEGER_BITS:  # Decoders refuse thousands of digits.
            raise ValueError(f"an integer is over {_MAX_INTEGER_BITS} bits; send it as a string")
        self._count(value.bit_length() // 4)  # A decimal digit holds fewer than four bits.

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > self._limit:
            raise TooLarge(self._size, self._limit)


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
        return msgspec.json.encode(_Copier(len(text)).copy(msgspec.json.decode(text), 0))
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
