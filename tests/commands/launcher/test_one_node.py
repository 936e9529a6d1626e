"""A job of one node runs on the host that its address names, and on no other."""

import ipaddress
import socket
import threading

import pytest

from tests.commands.launcher.test_meeting import FOREIGN, INDEXED, OUR_CHILD, TASK_0
from tests.commands.launcher.test_options import SLURM
from trio_replica_commands.launcher import network

C10D = "--rdzv-backend c10d --rdzv-endpoint"
ONLY_TASK = TASK_0 | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_NUM_NODES": "1"}


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """This host is `here.cluster`. No lookup reaches a name server, and that of `slow` hangs."""
    known = {"there": FOREIGN, "alias": "127.0.1.1", "here.cluster.far": FOREIGN}
    real, test_ended = socket.getaddrinfo, threading.Event()

    def getaddrinfo(host, port, family=0, type=0, proto=0, flags=0):
        host = host.decode() if isinstance(host, bytes) else host
        if not flags & socket.AI_NUMERICHOST:
            if host == "slow":
                test_ended.wait()
            host = known.get(host, host)
        try:
            ipaddress.ip_address(host)
        except ValueError:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known") from None
        return real(host, port, family, type, proto, flags)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(socket, "gethostname", lambda: "Here.cluster")
    yield
    test_ended.set()


@pytest.mark.parametrize(
    ("line", "env"),
    [
        (f"--nnodes 1 {C10D} there:29400", {}),
        (f"--nnodes 1:1 {C10D} there", {}),
        (f"--nnodes 1 {C10D} there --node-rank 1", {}),
        (f"--nnodes 1 {C10D} there --rdzv-conf is_host=0", {}),
        ("--nnodes 1 --rdzv-endpoint there:29400", {}),
        ("--nnodes 1 --master-addr there", {}),
        ("--nnodes 1 --addr there", {}),
        ("--nnodes 1 --addr there --master-addr localhost", {}),
        ("--nnodes 1 --addr there --rank auto --serve", {}),
        ("--nnodes 1 --addr there --rank auto", {"TRIO_REPLICA_RANK": "0"}),
        # With no size anywhere, it is one.
        (f"{C10D} there:29400", {}),
        (f"{C10D} there:0", {}),
        ("--master-addr there", {}),
        # Variables
        ("", {"PET_NNODES": "1", "PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": "there"}),
        ("", {"PET_MASTER_ADDR": "there"}),
        ("--nnodes 1", {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "there"}),
        ("--nnodes 1", {"TRIO_REPLICA_ADDR": "there"}),
        ("--nnodes 1", {"TRIO_REPLICA_ADDR": "there", "TRIO_REPLICA_RANK": "1"}),
        ("--rank auto", {"TRIO_REPLICA_ADDR": "there", "TRIO_REPLICA_NNODES": "1"}),
        # The address decides among a scheduler's tasks, since it need not be task 0's.
        (f"--nnodes 1 {C10D} there", SLURM),
        (f"--nnodes 1 {C10D} there", TASK_0),
        (f"--nnodes 1 {C10D} there", ONLY_TASK),
        (f"--nnodes 1 {C10D} there --node-rank 0", SLURM),
        (f"--nnodes 1 {C10D} there --node-rank 0", TASK_0),
        ("--nnodes 1 --master-addr there", TASK_0),
        ("--nnodes 1 --master-addr there", INDEXED),
        ("--nnodes 1 --master-addr there", OUR_CHILD | {"TRIO_REPLICA_RANK": "0"}),
    ],
)
def test_another_hosts_address_is_refused(invoke, line, env):
    error = invoke(f"{line} train.py", env)
    assert "there is another host" in str(error)
    assert "--standalone" in error


@pytest.mark.parametrize(
    ("host", "why"),
    [
        (FOREIGN, f"{FOREIGN} is another host"),
        ("[2001:db8::5]", "2001:db8::5 is another host"),
        ("here.cluster.far", "here.cluster.far is another host"),
        ("nowhere", "cannot look up nowhere: Name or service not known"),
        ("here.elsewhere", "cannot look up here.elsewhere"),
    ],
)
def test_an_address_must_be_shown_to_be_this_hosts(invoke, host, why):
    error = invoke(f"--nnodes 1 {C10D} {host} train.py")
    assert why in str(error)
    assert "--standalone" in error


@pytest.mark.parametrize("flag", [C10D, "--local-addr"])
def test_a_lookup_that_hangs_is_given_up(invoke, monkeypatch, flag):
    monkeypatch.setattr(network, "_PATIENCE_SECONDS", 0.1)
    assert "cannot look up slow: no answer in 0.1 s" in str(invoke(f"{flag} slow train.py"))


@pytest.mark.parametrize(
    ("line", "env"),
    [
        (f"--nnodes 1 {C10D} localhost:0", SLURM),
        (f"--nnodes 1 {C10D} localhost:29400", SLURM),
        (f"--nnodes 1 {C10D} [::1]", {}),
        ("--nnodes 1 --master-addr 0.0.0.0", {}),
        ("--nnodes 1 --addr :29600", {}),
        ("--nnodes 1", SLURM),
        # This host's name need not resolve. A pod's may do so only once the pod is ready.
        (f"--nnodes 1 {C10D} here.cluster.", SLURM),
        (f"--nnodes 1 {C10D} here --node-rank 1", SLURM),
        ("--nnodes 1 --master-addr HERE.cluster.local", INDEXED),
        (f"--nnodes 1 {C10D} alias", {}),
        # The address may be forwarded to a node that is told that it leads.
        ("--nnodes 1 --master-addr there --node-rank 0", {}),
        ("--nnodes 1 --master-addr there --node-rank 0", SLURM),
        (f"--nnodes 1 {C10D} there --node-rank 0", {}),
        (f"--nnodes 1 {C10D} there --rdzv-conf is_host=1", {}),
        ("", {"PET_NNODES": "1", "PET_NODE_RANK": "0", "PET_MASTER_ADDR": "nowhere"}),
        ("--nnodes 1", {"TRIO_REPLICA_ADDR": "there", "TRIO_REPLICA_RANK": "0"}),
        ("--master-addr there", ONLY_TASK),
        # The address is not this job's.
        (f"--standalone {C10D} there", {}),
        (f"--local --nnodes 1 {C10D} there", {}),
        ("--nnodes 1", OUR_CHILD | {"PET_MASTER_ADDR": "there"}),
        ("--nnodes 1 --master-addr localhost", {"TRIO_REPLICA_ADDR": "there"}),
    ],
)
def test_one_node_runs_where_it_is_meant_to(invoke, line, env):
    job = invoke(f"{line} train.py", env)
    assert not isinstance(job, str), job
    assert (job.meeting.rendezvous.rank, job.meeting.rendezvous.nnodes) == (0, 1)


def test_a_range_from_one_is_not_promised_spares(invoke):
    assert "spares" not in invoke("--nnodes 1:4 train.py")
