"""Expanding a scheduler's host lists."""

from collectors.schedulers.names import expand_hosts


def test_host_lists():
    hosts = "gpu[09-10,7],r[1-2]n[1],big.example.org,10.0.0.[1]"
    assert expand_hosts(hosts) == ["gpu09", "gpu10", "gpu7", "r1n1", "r2n1", "big", "10.0.0.1"]
