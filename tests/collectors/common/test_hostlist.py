import pytest

from collectors.common.hostlist import TooManyHostsError, expand_pattern, ranges_in
from collectors.schedulers import names
from collectors.ssh import hosts


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        pytest.param("login", ["login"], id="no-brackets"),
        pytest.param("gpu[08-10,7]", ["gpu08", "gpu09", "gpu10", "gpu7"], id="padding"),
        pytest.param("gpu[1, 02]", ["gpu1", "gpu02"], id="a-space-is-not-padding"),
        pytest.param("r[1-2]n[1-2]x", ["r1n1x", "r1n2x", "r2n1x", "r2n2x"], id="two-brackets"),
        pytest.param("gpu[3-1]", [], id="falling"),
    ],
)
def test_a_pattern_expands_in_order(pattern, expected):
    assert expand_pattern(pattern, 4) == expected


@pytest.mark.parametrize(
    "pattern",
    ["gpu[1-5]", "gpu[1-4,9]", "r[1-2]n[1-3]", f"gpu[1-{10**30}]", f"r[2-1]n[1-{10**30}]"],
)
def test_a_pattern_over_the_limit_is_refused_without_being_built(pattern):
    with pytest.raises(TooManyHostsError):
        expand_pattern(pattern, 4)


@pytest.mark.parametrize("pattern", ["gpu[]", "gpu[a-c]", "gpu[1,]", "gpu[1-2-3]"])
def test_a_range_must_be_numeric(pattern):
    with pytest.raises(ValueError):
        expand_pattern(pattern, 4)


def test_ranges_are_listed_for_validation():
    assert ranges_in("r[1-2]n[3, x]") == ["1-2", "3", "x"]


def test_ssh_keeps_its_limit():
    assert len(hosts.expand_hosts(["n[1-4096]"])) == 4096
    with pytest.raises(ValueError, match="more than 4096"):
        hosts.expand_hosts(["n[1-4097]"])


def test_a_schedulers_limit_covers_the_whole_list():
    assert len(names.expand_hosts("n[1-99999],login")) == 100_000
    with pytest.raises(ValueError, match="too many hosts"):
        names.expand_hosts("n[1-100000],login")
