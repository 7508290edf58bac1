import pytest

from collectors.ssh.hosts import expand_hosts, node_name


@pytest.mark.parametrize(
    ("patterns", "hosts"),
    [
        (["gpu[08-10]"], ["gpu08", "gpu09", "gpu10"]),
        (["gpu[1-3,7]"], ["gpu1", "gpu2", "gpu3", "gpu7"]),
        (["gpu[1-2", "7]", "box"], ["gpu1", "gpu2", "gpu7", "box"]),
        (["r[1-2]n[9-10]"], ["r1n9", "r1n10", "r2n9", "r2n10"]),
        (["ana@gpu[1-2].lab"], ["ana@gpu1.lab", "ana@gpu2.lab"]),
        (["ana@corp.example@box"], ["ana@corp.example@box"]),
        (["a,b c", "a"], ["a", "b", "c"]),
        (["10.0.0.[1-2]", "::1"], ["10.0.0.1", "10.0.0.2", "::1"]),
        ([], []),
    ],
)
def test_patterns_expand_in_order(patterns, hosts):
    assert expand_hosts(patterns) == hosts


@pytest.mark.parametrize(
    ("pattern", "complaint"),
    [
        ("-oProxyCommand=x", "is not a host"),
        ("ana@-V", "is not a host"),
        ("-l@box", "is not a host"),
        ("box;ls", "is not a host"),
        ("box:22", "~/.ssh/config"),
        ("gpu[1-3", "is not a host"),
        ("gpu[3-1]", "rising numbers"),
        ("gpu[]", "bad range"),
        ("gpu[a-c]", "bad range"),
        ("gpu[1-999999999]", "more than 4096"),
        ("a[1-999]b[1-999]c[1-999]", "more than 4096"),
        ("gpu1.east,gpu1.west", "both be the node `gpu1`"),
    ],
)
def test_a_bad_pattern_is_explained(pattern, complaint):
    with pytest.raises(ValueError, match=complaint):
        expand_hosts([pattern])


def test_a_node_is_named_by_its_short_name_or_whole_address():
    assert node_name("ana@gpu1.lab.example") == "gpu1"
    assert node_name("ana@10.0.0.1") == "10.0.0.1"
