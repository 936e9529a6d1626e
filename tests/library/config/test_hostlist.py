import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trio_replica._config.hostlist import first_host, has_host

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@pytest.mark.parametrize(
    ("hostlist", "first"),
    [
        ("node001", "node001"),
        ("node001,host2", "node001"),
        ("node[001,007-015],host2", "node001"),
        ("host2,node[001-015]", "host2"),
        ("rack[0-63]_blade[0-41]", "rack0_blade0"),
        ("gpu-[09-10].example.org", "gpu-09.example.org"),
        ("n[1-99999999999999]x[2-99999999999999]", "n1x2"),
    ],
)
def test_first_host(hostlist, first):
    assert first_host(hostlist) == first


@pytest.mark.parametrize(
    "hostlist",
    [
        *["", ",a", "a[", "a]", "a[]", "a[1-]", "a[x]", "a[[1]]", "a,b[1"],
        # These would never end if matching backtracked.
        pytest.param("a" * 10**5 + "[", id="long name"),
        pytest.param("a[1,2]," * 10**4 + "]", id="long list"),
    ],
)
def test_a_malformed_list_is_refused(hostlist):
    with pytest.raises(ValueError, match="Slurm host list"):
        first_host(hostlist)


@st.composite
def entries(draw):
    """One entry of a list, and all the hosts that it stands for."""
    text, parts = "", []
    for prefix in draw(st.lists(st.sampled_from(["n", "gpu-", "x7_"]), min_size=1, max_size=3)):
        width = draw(st.integers(1, 4))
        starts = draw(st.lists(st.integers(0, 120), max_size=2))
        runs = [[f"{start + i:0{width}}" for i in range(1 + start % 3)] for start in starts]
        ranges = ",".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
        text += f"{prefix}[{ranges}]" if runs else prefix
        parts.append([prefix + number for run in runs for number in run] or [prefix])
    return text, ["".join(host) for host in itertools.product(*parts)]


@seeded
@given(st.lists(entries(), min_size=1, max_size=3))
def test_the_first_host_is_that_of_the_full_expansion(hostlist):
    expansion = [host for _, hosts in hostlist for host in hosts]
    assert first_host(",".join(text for text, _ in hostlist)) == expansion[0]


@seeded
@given(st.lists(entries(), min_size=1, max_size=3), entries())
def test_a_list_has_just_the_hosts_of_its_full_expansion(hostlist, other):
    text = ",".join(text for text, _ in hostlist)
    expansion = {host for _, hosts in hostlist for host in hosts}
    first = min(expansion)
    for host in [first, max(expansion), first + "0", first[:-1], other[1][0]]:
        assert has_host(text, host) == (host in expansion)


@pytest.mark.parametrize(
    ("host", "expected"), [("n08", True), ("n10", True), ("n8", False), ("n010", False)]
)
def test_a_range_keeps_its_padding(host, expected):
    assert has_host("a,n[01-99999999999999]", host) == expected


@settings(seeded, max_examples=200)
@given(st.lists(st.sampled_from([*"n1-,[] ", "[1-2]", "[3,4]"]), max_size=6).map("".join))
def test_any_text_is_a_value_error_or_one_plain_name(text):
    try:
        host = first_host(text)
    except ValueError:
        return
    assert host
    assert not set(host) & set("[], ")
