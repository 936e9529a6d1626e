"""The pure pieces whose edges are easier to reach directly than through a replica."""

import itertools
from unittest.mock import Mock

import pytest
from msgspec import Raw, json

from trio_replica import format_ranks, printable
from trio_replica._admission.door import PendingConnections
from trio_replica._services.collectives import Turn
from trio_replica._util.text import from_ranges, to_ranges
from trio_replica._wire import messages as wire
from trio_replica._wire.codec import LineBuffer, encode
from trio_replica._wire.losses import ProtocolError


def lines_from(pieces, limit):
    buffer, lines = LineBuffer(limit), []
    for piece in pieces:
        buffer.feed(piece)
        lines += iter(buffer.next_line, None)
    return lines


def test_lines_are_the_same_wherever_the_bytes_are_split():
    data = b"12345\n\n \r\nab\nrest"
    for i, j in itertools.combinations_with_replacement(range(len(data) + 1), 2):
        assert lines_from([data[:i], data[i:j], data[j:]], limit=5) == [b"12345", b"ab"]


@pytest.mark.parametrize("pieces", [[b"123456\n"], [b"123", b"456"], [b"ok\n123456"]])
def test_a_line_one_byte_over_the_limit_is_refused_without_waiting_for_its_end(pieces):
    with pytest.raises(ProtocolError, match="over 5 bytes"):
        lines_from(pieces, limit=5)


def test_a_message_is_one_line_whatever_it_carries():
    assert encode(wire.Stop("a\nb")) == b'{"type":"stop","detail":"a\\nb"}\n'


@pytest.mark.parametrize("excess", [0, 1])
def test_a_gathered_result_is_measured_to_the_byte_in_any_order(excess):
    values = ["x" * (2**20 - len('["",null,[1]]') + excess), None, [1]]
    for order in itertools.permutations(range(3)):
        turn = Turn(3)
        for rank in order:
            turn.add(rank, wire.Call("all_gather", value=Raw(json.encode(values[rank]))))
        answer = turn.answer()
        if excess:
            assert answer.reason == "too_large"
        else:
            assert json.encode(answer.value) == json.encode(values)


def test_every_set_of_ranks_survives_being_sent_as_ranges():
    for size in range(7):
        for ranks in itertools.combinations(range(6), size):
            assert from_ranges(to_ranges(reversed(ranks))) == ranks


def test_ranks_are_written_as_ranges_and_a_long_list_is_cut():
    assert format_ranks([7, 3, 1, 2, 2]) == "1-3, 7"
    assert format_ranks([]) == ""
    assert format_ranks(range(0, 200, 2)).endswith(", 60, 62 and 68 more")


def test_printable_escapes_only_what_could_mislead():
    assert printable("naïve 模型") == "naïve 模型"
    assert printable("a\n\x1b[2J\u202e\udcff") == r"a\n\x1b[2J\u202e\udcff"


def test_reports_under_way_are_limited_in_total_size():
    def start_a_report(size):
        transport = Mock(closed=False, **{"unsent.return_value": size})
        pending.add(transport)
        pending.note_report(transport)
        return transport

    pending = PendingConnections()
    transports = [start_a_report(32 * 2**20) for _ in range(8)]
    assert len(pending) == 8
    transports.append(start_a_report(1))
    assert [transport.abort.called for transport in transports] == [True] + [False] * 8
    assert len(pending) == 8
