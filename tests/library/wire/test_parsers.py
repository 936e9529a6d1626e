"""Properties of framing and messages. The examples are the same on every run."""

import itertools
import typing

import msgspec
import msgspec.inspect as types
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.library.helpers.fixtures import no_ambient_secret  # noqa: F401
from tests.programs.fuzz.targets import TARGETS, expected_lines, lines_from
from trio_replica._wire import limits
from trio_replica._wire import messages as wire
from trio_replica._wire.codec import decode, encode
from trio_replica._wire.losses import ProtocolError
from trio_replica._wire.values import json_copy

seeded = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))

texts = st.text(st.characters(exclude_categories=["Cs"]), max_size=10)
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


def instances(kind):
    """Derived from the annotations, so that a new message or field is tested too."""
    match kind:
        case types.StructType():
            return st.builds(kind.cls, *(instances(field.type) for field in kind.fields))
        case types.UnionType():
            return st.one_of(*map(instances, kind.types))
        case types.IntType():
            return st.integers(kind.ge, kind.le)
        case types.FloatType():
            return st.floats(kind.ge or kind.gt or 0, kind.le, exclude_min=kind.gt is not None)
        case types.StrType():
            return st.binary(min_size=16, max_size=22).map(bytes.hex) if kind.pattern else texts
        case types.LiteralType():
            return st.sampled_from(kind.values)
        case types.ListType():
            return st.lists(instances(kind.item_type), max_size=3)
        case types.TupleType():
            return st.tuples(*map(instances, kind.item_types))
        case types.VarTupleType():
            return st.lists(instances(kind.item_type), max_size=3).map(tuple)
        case types.DictType():
            return st.dictionaries(texts, instances(kind.value_type), max_size=3)
        case types.BytesType():
            return st.binary(max_size=10)
        case types.RawType():
            return values.map(msgspec.json.encode).map(msgspec.Raw)
    others = {types.AnyType: values, types.NoneType: st.none(), types.BoolType: st.booleans()}
    return others[type(kind)]


messages = instances(types.type_info(wire.AnyMessage))


def split(stream, cuts):
    points = sorted(cut % (len(stream) + 1) for cut in cuts)
    return [stream[start:end] for start, end in itertools.pairwise([0, *points, None])]


cuts = st.lists(st.integers(0, 2000), max_size=8)


@settings(seeded, max_examples=100)
@given(
    st.lists(st.sampled_from([b"\n", b"\r", b" ", b"a", b"\xff\0"])).map(b"".join),
    cuts,
    st.integers(0, 8),
)
def test_lines_do_not_depend_on_the_split(stream, cuts, limit):
    assert lines_from(split(stream, cuts), limit) == expected_lines(stream, limit)


@pytest.mark.parametrize("kind", typing.get_args(wire.AnyMessage), ids=lambda kind: kind.__name__)
@settings(seeded, max_examples=8)
@given(data=st.data())
def test_each_message_survives_a_split_at_every_byte(kind, data):
    message = data.draw(instances(types.type_info(kind)))
    stream = encode(message) * 2
    for cut in range(len(stream) // 2 + 1):
        lines = lines_from([stream[:cut], stream[cut:]], limits.MAX_LINE)
        assert list(map(decode, lines)) == [message] * 2


@settings(seeded, max_examples=50)
@given(st.lists(messages, max_size=4), cuts)
def test_a_conversation_survives_any_split(sent, cuts):
    chunks = split(b"".join(map(encode, sent)), cuts)
    assert list(map(decode, lines_from(chunks, limits.MAX_LINE))) == sent


@settings(seeded, max_examples=100)
@given(messages, st.integers(0, 2000), st.binary(max_size=3))
def test_a_damaged_message_is_rejected_or_is_a_message(message, place, damage):
    before, after = split(encode(message), [place])
    try:
        decoded = decode(before + damage + after[1:])
    except ProtocolError:
        return
    assert decode(encode(decoded)) == decoded


DIGITS = [b"9" * length for length in (1, 199, 200, 211, 309, 1233, 1234, 5000)]
EXPONENTS = [b"", b".5", b"e99", b"E+99", b"e308", b"E309", b"e+309", b"e0309", b"e-999"]
NEAR_THE_LIMITS = [
    *(sign + digits + power for sign in (b"", b"-") for digits in DIGITS for power in EXPONENTS),
    *(b"[" * depth + b"]" * depth for depth in (64, 65, 900, 5000)),
    *(b'{"a":' * depth + b"1" + b"}" * depth for depth in (64, 65)),
    *(b'["%s",' % text * 65 + b"0" + b"]" * 65 for text in (b"]", rb"\"]", rb"\\")),
    rb'["\"",1e999]',
    *(b'"%s"' % text for text in (b"\xff", b"\xc3\xa9", rb"\ud800", rb"\ud83d\ude80", b"[" * 99)),
]


def test_a_call_is_taken_if_and_only_if_its_value_is_one_that_we_could_send():
    for text in NEAR_THE_LIMITS:
        line = b'{"type":"call","op":"all_gather","value":%s}' % text
        try:
            expected = json_copy(msgspec.json.decode(text), 2**20)
        except (ValueError, msgspec.DecodeError, RecursionError):
            with pytest.raises(ProtocolError):
                decode(line)
        else:
            assert msgspec.json.decode(decode(line).value) == expected


def test_nesting_that_a_repeated_key_hides_is_not_passed_on():
    value = b'{"a":%s,"a":1}' % (b"[" * 200 + b"]" * 200)
    call = decode(b'{"type":"call","op":"all_gather","value":%s}' % value)
    assert bytes(call.value) == b'{"a":1}'


@pytest.mark.parametrize("name", TARGETS)
def test_the_fuzzers_properties_hold_for_their_seeds(name):
    check, seeds = TARGETS[name]
    for seed in seeds:
        check(seed)
