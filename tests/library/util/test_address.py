import socket
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trio_replica._util.address import Address, parse_address

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        ("node0:1234", "node0", 1234),
        ("node0", "node0", 29600),
        (":1234", "", 1234),
        ("node0:0", "node0", 0),
        ("10.0.0.1:65535", "10.0.0.1", 65535),
        ("[::1]:29600", "::1", 29600),
        ("[::1]", "::1", 29600),
        ("[FE80:0::1%Eth0.7]:1", "fe80::1%Eth0.7", 1),
        ("tcp://node0:1234", "node0", 1234),
        ("tcp://[::1]:1234/", "::1", 1234),
        ("tcp://:1234", "", 1234),
        (" \tTCP://LocalHost : 1234\n", "localhost", 1234),
        ("my_app-0.svc.cluster.local.", "my_app-0.svc.cluster.local.", 29600),
        ("3f9a01c2b7de", "3f9a01c2b7de", 29600),
    ],
)
def test_forms_that_people_type(text, host, port):
    assert parse_address(text) == (host, port)


def test_the_default_port_fills_in_only_for_a_missing_one():
    assert parse_address("node0", 7).port == 7
    assert parse_address("node0:0", 7).port == 0


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("::1:29600", "needs brackets; write [::1]:29600"),
        ("::1:8080", "write [::1]:8080 or [::1:8080]:29600"),
        ("fe80::1", "write [fe80::1]:29600"),
        ("a:b:c", "too many colons"),
        ("[::1", "brackets go round"),
        ("[::1]29600", "brackets go round"),
        ("[::1]:", "the port must be"),
        ("[node0]:1", "take no brackets"),
        ("[fe80::1%a..b]", "network interface"),
        ("", "no host and no port"),
        ("tcp://", "no host and no port"),
        ("node0:", "the port must be"),
        ("node0:65536", "from 0 to 65535, not '65536'"),
        ("node0:-1", "the port must be"),
        ("node0:\N{ARABIC-INDIC DIGIT ONE}", "the port must be"),
        ("29600", "write HOST:29600 or :29600"),
        ("*:29600", "leave the host out"),
        ("http://node0:80", "plain TCP"),
        ("me@node0/path", "no user, path or query"),
        ("10.0.0.1.29600", "colon before the port"),
        ("010.0.0.1", "leading zeros"),
        ("0x7f000001", "not an IPv4 address"),
        ("node0,node1", "give one name"),
        ("node..0", "not a host name"),
        ("node\0", "not a host name"),
        pytest.param("x" * 64, "not a host name", id="long label"),
        pytest.param("x." * 10**5, "at most 253", id="long name"),
        ("b\N{LATIN SMALL LETTER U WITH DIAERESIS}ro", "xn--"),
        (("node0", 1), "give a string"),
    ],
)
def test_a_bad_address_gets_a_short_hint(text, hint):
    with pytest.raises(ValueError, match=r"^bad address") as caught:
        parse_address(text)
    assert hint in str(caught.value)
    assert len(str(caught.value)) < 500


hosts = st.one_of(
    st.ip_addresses().map(str),
    st.lists(st.sampled_from(["a", "node-7", "x_1", "0f"]), max_size=5).map(".".join),
)


@seeded
@given(hosts, st.integers(0, 65535), st.sampled_from(["", "tcp://"]), st.booleans())
def test_an_address_survives_being_printed_and_typed_again(host, port, scheme, shout):
    address = Address(host, port)
    text = f" {scheme}{address} "
    assert parse_address(text.upper() if shout else text) == address


pieces = st.sampled_from(
    [*"[]:.%/- \n\0\x1b\ud800", "::", "[fe80::1%", "tcp://", "a", "x" * 62, "0", "1", "29600"]
)


@settings(seeded, max_examples=300)
@given(st.lists(pieces, max_size=7).map("".join))
def test_any_text_is_a_value_error_or_safe_to_resolve(text):
    try:
        address = parse_address(text)
    except ValueError as error:
        assert type(error) is ValueError
        assert str(error).isprintable()
        return
    assert parse_address(str(address)) == address
    assert address.host.isprintable()
    with suppress(socket.gaierror):  # Not UnicodeError. With this flag, no query is sent.
        socket.getaddrinfo(address.host, address.port, flags=socket.AI_NUMERICHOST)
