"""From a command line and variables to a job, with nothing launched."""

import math
import os
import sys

import pytest
import trustme

from trio_replica import Rendezvous
from trio_replica_commands.launcher import devices

SLURM = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "1",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "gpu[3-4]",
}
PET = {"PET_NNODES": "2:2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "pod0"}


@pytest.mark.parametrize(
    ("line", "env", "addr", "rank", "nnodes", "master_port"),
    [
        ("", {}, "", 0, 1, None),
        ("--addr '' --rank '' --nnodes ' ' --timeout '' --probe ''", {}, "", 0, 1, None),
        ("--addr a:1 --rank 1 --nnodes 2", {}, "a:1", 1, 2, None),
        ("--master_addr=a --node_rank=1 --nnodes=2:2", {}, "a:29600", 1, 2, None),
        ("--master-addr ::1 --master-port 7000 --rank 1 --nnodes 2", {}, "[::1]:7100", 1, 2, 7000),
        ("--master-addr a --master-port 65500 --rank 0 --nnodes 2", {}, "a:65400", 0, 2, 65500),
        ("--master-addr a --master-port 65435 --rank 0 --nnodes 2", {}, "a:65535", 0, 2, 65435),
        ("--master-addr a --master-port 65436 --rank 0 --nnodes 2", {}, "a:65336", 0, 2, 65436),
        ("--master-addr a --master-port 0 --rank 0 --nnodes 2", {}, "a:29600", 0, 2, None),
        ("--master-port 7000 --rank 1 --nnodes 2", {}, "127.0.0.1:7100", 1, 2, 7000),
        ("--addr a:1 --master-port 7000 --rank 1 --nnodes 2", {}, "a:1", 1, 2, 7000),
        ("--rdzv-backend c10d --rdzv-endpoint a:29400", SLURM, "a:29500", "auto", 2, 29400),
        ("--rdzv-endpoint a --master-addr b", SLURM, "a:29600", 1, 2, None),
        ("--rdzv-backend c10d --rdzv-endpoint localhost:0 --nnodes 1", {}, None, 0, 1, None),
        ("--rdzv-backend c10d --rdzv-endpoint localhost:0", {}, None, 0, 1, None),
        ("--master-addr localhost --master-port 7000", {}, None, 0, 1, 7000),
        ("--master-addr a --node-rank 0", {}, None, 0, 1, None),
        ("--master-port 7000", SLURM, "gpu3:7100", 1, 2, 7000),
        ("", SLURM | {"MASTER_PORT": "7000"}, "gpu3:7100", 1, 2, 7000),
        ("--standalone", SLURM | PET, None, 0, 1, None),
        ("", PET | {"PET_MASTER_PORT": "7000"}, "pod0:7100", 1, 2, 7000),
        ("--node-rank 0", PET, "pod0:29600", 0, 2, None),
        ("", PET | {"PET_RDZV_ENDPOINT": "b:5"}, "b:105", 1, 2, 5),
        ("", PET | {"TRIO_REPLICA_ADDR": "c:1", "TRIO_REPLICA_NNODES": "3"}, "c:1", 1, 3, None),
        ("--local --nnodes 3", SLURM, "127.0.0.1:0", 0, 3, None),
    ],
)
def test_finding_the_others(invoke, line, env, addr, rank, nnodes, master_port):
    job = invoke(f"{line} true", env)
    assert job.meeting.rendezvous == Rendezvous(
        job.meeting.rendezvous.addr if addr is None else addr, rank, nnodes
    )
    assert job.meeting.master_port == master_port


@pytest.mark.parametrize(
    ("line", "command"),
    [
        ("train.py --rank 3 -m", [sys.executable, "-u", "train.py", "--rank", "3", "-m"]),
        ("-m pkg.train --a_b", [sys.executable, "-u", "-m", "pkg.train", "--a_b"]),
        ("--no_python train.py", ["train.py"]),
        ("-- vllm serve -- '' --help", ["vllm", "serve", "--", "", "--help"]),
    ],
)
def test_the_command(invoke, line, command):
    assert invoke(line).command.leaders.words == command


def test_pet_variables_yield_to_flags(invoke):
    env = {
        "PET_NPROC_PER_NODE": "4",
        "PET_MAX_RESTARTS": "2",
        "PET_MODULE": "1",
        "PET_RDZV_ID": "j",
    }
    job = invoke(
        "--nproc-per-node '' --max_restarts 5 --timeout inf x", env | {"PYTHON_EXEC": "py"}
    )
    assert (job.command.nproc, job.restarts.max_restarts, job.meeting.name) == (4, 5, "j")
    assert (job.command.leaders.words, job.meeting.rendezvous.timeout) == (
        ["py", "-u", "-m", "x"],
        math.inf,
    )


def test_counting_processes(invoke, monkeypatch, tmp_path):
    cpus = len(os.sched_getaffinity(0))
    monkeypatch.setattr(devices, "cpu_quota", lambda: math.inf)
    with_torch = tmp_path / "python"
    with_torch.write_text("#!/bin/sh\necho a warning; echo 8\n")
    with_torch.chmod(0o755)
    assert invoke("--nproc-per-node cpu true").command.nproc == cpus
    assert invoke("--nproc-per-node auto true", {"PYTHON_EXEC": str(with_torch)}).command.nproc == 8
    for visible, count in ("0,2, 5", 3), ("1,-1,2", 1), ("NoDevFiles", cpus), ("", cpus):
        env = {"PYTHON_EXEC": "false", "CUDA_VISIBLE_DEVICES": visible}
        assert invoke("--nproc-per-node auto true", env).command.nproc == count
    assert "found no GPU" in invoke("--nproc-per-node gpu true", env)


@pytest.mark.parametrize(
    ("line", "env", "advice"),
    [
        ("--timeout 0", {}, "above 0, or inf for no limit"),
        ("--timeout nan", {}, "above 0"),
        ("--grace 10s", {}, "number of seconds"),
        ("--silence-timeout inf", {}, "above 0, not 'inf'"),
        ("--nnodes 1:4", {}, "use --nnodes 4, with --max-restarts"),
        ("", {"PET_NNODES": "1:4"}, "range of sizes"),
        ("--nnodes 0", {}, "at least 1"),
        ("--nnodes 2 --addr a:1", {}, "--rank auto or a --node-rank of its own"),
        ("--nnodes 2", {}, "add --local"),
        ("--nnodes 2", {}, "no addr or rank was given, in a flag, in a variable or by a"),
        ("--nnodes 2", {"JOB_COMPLETION_INDEX": "1"}, "or by Kubernetes Indexed Job. Every"),
        ("--master-addr a", {"JOB_COMPLETION_INDEX": "1"}, "no nnodes was given"),
        ("--nnodes 2 --rank 2 --addr a", {}, "out of range"),
        ("--rdzv-backend etcd", {}, "--master-addr"),
        ("", SLURM | {"SLURM_STEP_NUM_TASKS": "16"}, "--ntasks-per-node=1"),
        ("", SLURM | {"MASTER_PORT": "http"}, "MASTER_PORT: give a whole number"),
        ("", PET | {"PET_NODE_RANK": "x"}, "PET_NODE_RANK: give a whole number"),
        ("--local", {}, "needs --nnodes"),
        ("--local --nnodes 2 --rank 1", {}, "leave out --rank"),
        ("--standalone --nnodes 2", {}, "use --local"),
        ("--nproc-per-node 0", {}, "auto, cpu or gpu"),
        ("-m --no-python", {}, "cannot go with"),
        ("--rank first", {}, "or auto"),
        ("''", {}, "the command is empty"),
        ("--config model", {}, "KEY=VALUE"),
        ("--config a=1 --config a=2", {}, "two values"),
        ('--worker-args "\'a"', {}, "--worker-args: it is split into words"),
        ("--probe localhost:8000", {}, "such as http://"),
        ("--probe http://a:port/", {}, "such as http://"),
        ("--probe http://me:word@a/", {}, "no user or password"),
        ("--startup-timeout 5", {}, "--probe"),
        ("--health-addr localhost", {}, "needs a port"),
        ("--bind ::1:5", {}, "--bind: bad address"),
        ("--secret-file absent", {}, "cannot read the file"),
        ("--tls-key /dev/null", {}, "needs --tls-cert"),
        ("--tls-ca /dev/null", {}, "the leader needs a certificate"),
        ("--tls-cert /dev/null", {}, "PEM"),
    ],
)
def test_usage_errors_say_what_to_do(invoke, line, env, advice):
    assert advice in invoke(f"{line} true", env)


@pytest.mark.parametrize(
    ("text", "addr"), [("8081", ("", 8081)), (":8081", ("", 8081)), ("[::1]:0", ("::1", 0))]
)
def test_health_addresses(invoke, text, addr):
    assert invoke(f"--health-addr {text} true").status.health_addr == addr


@pytest.mark.parametrize(
    "content",
    [
        b"s\xc3\xa9same",
        "sésame\n".encode(),
        "\ufeffsésame\r\n\r\n".encode(),
    ],
)
def test_a_secret_file_as_editors_save_it(invoke, tmp_path, content):
    (tmp_path / "secret").write_bytes(content)
    job = invoke("--secret-file secret true")
    assert job.security.secret == "sésame".encode()
    assert "same" not in repr(job)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b" \n", "empty"),
        (b"sesame\xff", "not UTF-8"),
        (b"sesame\0", "not UTF-8"),
        ("sesame".encode("utf-16"), "not UTF-8"),
        (b"sesame" * 999, "over"),
    ],
    ids=["blank", "binary", "NUL", "UTF-16", "large"],
)
def test_a_bad_secret_file_is_refused_without_showing_it(invoke, tmp_path, content, problem):
    (tmp_path / "secret").write_bytes(content)
    error = invoke("--secret-file secret true")
    assert problem in error
    assert "sesame" not in error


def test_a_key_that_is_not_the_certificates_is_refused(invoke, tmp_path):
    authority = trustme.CA()
    authority.issue_cert("a").cert_chain_pems[0].write_to_path(tmp_path / "cert")
    authority.issue_cert("a").private_key_pem.write_to_path(tmp_path / "key")
    assert "a certificate and its own key" in invoke("--tls-cert cert --tls-key key true")


@pytest.mark.parametrize(
    ("flags", "seconds"),
    [
        ("", 60),
        ("--max-restarts 0", 60),
        ("--max-restarts 1", 10),
        ("--serve", 10),
        ("--replace-preempted", 10),
        ("--silence-timeout 3", 3),
    ],
)
def test_a_job_that_cannot_re_form_is_more_patient_with_silence(invoke, flags, seconds):
    assert invoke(f"{flags} true").meeting.silence_timeout == seconds
