"""Real ranks in real network namespaces, joined into runs as the bot joins them."""

import os
import subprocess
import sys

import pytest

from collectors.host.processes import read_process
from collectors.runs.grouping import find_root, group_key
from collectors.schedulers.membership import Membership
from collectors.ssh.probe import probe
from tests.support.processes import needs_root, until

pytestmark = [needs_root, pytest.mark.heavy]

RANK = """
import os, socket, time
if "MEET" in os.environ:
    place = (os.environ["MASTER_ADDR"], 29500)
    held = socket.create_server(place) if os.environ["RANK"] == "0" else socket.create_connection(place)
os.symlink(str(os.getpid()), os.environ["LABEL"])
time.sleep(600)
"""  # noqa: E501
JOB = Membership("slurm", "7", None)


class Containers:
    """Starts network namespaces, and ranks in them. The host's network is left as it is."""

    def __init__(self, children, folder):
        self._children, self._folder = children, folder
        (folder / "train.py").write_text(RANK)

    async def network(self, address=None, *, peer=None):
        """A namespace. With `address`, it has a link to `peer`, or to a namespace of its own."""
        pid = self._children.start(["unshare", "-n", "sleep", "600"]).pid
        await until(lambda: read_process(pid).comm == "sleep")
        if address and not peer:
            self._ip(pid, "link add eth0 type veth peer name eth1\nlink set eth1 up")
        if peer:
            self._ip(peer, f"link set eth1 netns {pid} name eth0")
        if address:
            self._ip(pid, f"addr add {address}/24 dev eth0\nlink set eth0 up")
        return pid

    def _ip(self, pid, lines):
        command = ["nsenter", "-n", "-t", str(pid), "ip", "-batch", "-"]
        subprocess.run(command, input=lines, text=True, check=True)

    async def rank(self, network, number, address, *, before=(), **variables):
        link = self._folder / f"{network}-{number}"
        env = {"RANK": str(number), "WORLD_SIZE": "2", "MASTER_PORT": "29500", "LABEL": link.name}
        env |= variables | ({} if address is None else {"MASTER_ADDR": address})
        enter = ["nsenter", "-n", "-t", network] if network else []
        command = [*enter, *before, sys.executable, "-S", "train.py"]
        child = self._children.start(command, env=env, cwd=self._folder)
        await until(link.is_symlink)
        pid = child.pid
        if before:
            pid = int(read_children(pid))
        return read_process(pid)


def read_children(pid):
    with open(f"/proc/{pid}/task/{pid}/children") as file:  # noqa: PTH123
        return file.read()


@pytest.fixture
def containers(children, tmp_path):
    return Containers(children, tmp_path)


def key(rank, job=None, node="gpu1"):
    return group_key(rank, find_root(rank, ()), job, node)


def assert_two_runs(keys):
    assert None not in keys
    assert keys[0] == keys[1] != keys[2] == keys[3]


SPELLINGS = ["127.0.0.1", "localhost", "127.0.1.1", "::1", "0.0.0.0", None, "trainer", "172.17.0.2"]


@pytest.mark.parametrize(
    ("address", "job", "link"),
    [
        *[(address, None, None) for address in SPELLINGS],
        ("127.0.0.1", JOB, None),
        ("127.0.0.1", JOB, "172.17.0.2"),
        ("trainer", None, "172.17.0.2"),
        ("172.17.0.2", None, "172.17.0.2"),
    ],
)
async def test_two_containers_with_one_address_are_two_runs(containers, address, job, link):
    networks = [await containers.network(link) for _ in range(2)]
    ranks = [await containers.rank(each, n, address) for each in networks for n in range(2)]
    assert_two_runs([key(rank, job) for rank in ranks])


@pytest.mark.parametrize("address", ["LOCALHOST", "[::1]", "::", "", "::ffff:127.0.0.1"])
async def test_no_spelling_of_loopback_joins_two_nodes(containers, address):
    rank = await containers.rank(None, 0, address)
    assert key(rank, node="gpu1") != key(rank, node="gpu2")


async def test_a_containers_own_address_does_not_join_two_nodes(containers):
    network = await containers.network("172.17.0.2")
    ranks = [await containers.rank(network, n, "172.17.0.2") for n in range(2)]
    assert_two_runs([key(rank, node=node) for node in ("gpu1", "gpu2") for rank in ranks])


async def test_two_pairs_of_containers_with_the_same_addresses_are_two_runs(containers):
    ranks = []
    for _ in range(2):
        first = await containers.network("172.18.0.2")
        second = await containers.network("172.18.0.3", peer=first)
        for number, network in enumerate((first, second)):
            ranks.append(await containers.rank(network, number, "172.18.0.2", MEET="1"))
    assert_two_runs([key(rank) for rank in ranks])


async def test_a_container_that_starts_late_joins_its_run(containers):
    first = await containers.network("172.18.0.2")
    early = key(await containers.rank(first, 0, "master"))
    second = await containers.network("172.18.0.3", peer=first)
    assert key(await containers.rank(second, 1, "master")) == early is not None


@pytest.mark.parametrize(
    ("address", "job", "released"),
    [("10.1.0.2", None, "10.1.0.2 port 29500 of 2"), ("localhost", JOB, "job 7 port 29500 of 2")],
)
@pytest.mark.parametrize("contained", [False, True])
async def test_a_run_that_spans_nodes_has_the_key_that_older_collectors_send(
    containers, address, job, released, contained
):
    network = await containers.network("10.1.0.2") if contained else None
    assert key(await containers.rank(network, 0, address), job) == released


async def test_ranks_with_pid_namespaces_of_their_own_are_joined(containers):
    networks, own = [await containers.network() for _ in range(2)], ["unshare", "-pf"]
    ranks = [await containers.rank(each, n, None, before=own) for each in networks for n in (0, 1)]
    assert_two_runs([key(rank) for rank in ranks])


@pytest.mark.parametrize("link", [None, "172.17.0.2"])
async def test_two_containers_with_one_mpi_world_are_two_runs(containers, link):
    mpi = {"PMIX_NAMESPACE": "prterun-trainer-7@1", "MASTER_PORT": ""}
    networks = [await containers.network(link) for _ in range(2)]
    ranks = [await containers.rank(each, n, None, **mpi) for each in networks for n in range(2)]
    assert_two_runs([key(rank) for rank in ranks])


async def test_the_ssh_probe_tells_containers_apart(containers):
    class LocalShell:
        timeout_s = 60

        async def run(self, _host, script):
            done = subprocess.run(["sh"], input=script.encode(), capture_output=True, check=True)
            self.output = os.fsdecode(done.stdout)
            return self

    networks = [await containers.network("172.17.0.2") for _ in range(2)]
    pids = [(await containers.rank(each, n, "trainer")).pid for each in networks for n in range(2)]
    table = (await probe(LocalShell(), "gpu9", pids)).processes
    ranks = map(table.read_process, pids)
    assert_two_runs([group_key(rank, rank, None, "gpu9", table) for rank in ranks])
