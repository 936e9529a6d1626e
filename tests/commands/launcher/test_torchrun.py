"""What torchrun's flags and variables come to, apart from those that find the leader."""

import dataclasses
import os
import re
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
import trustme

from tests.commands import invoking
from tests.commands.launcher.harness import exit_codes
from trio_replica_commands.launcher import command as program
from trio_replica_commands.launcher import run
from trio_replica_commands.launcher.placement import _choose_master_addr, _fill_local_rank, _Offer

NONE, OUT, ERR, BOTH = (), ("stdout",), ("stderr",), ("stdout", "stderr")
TWO_NODES = "--nnodes 2 --node-rank 0 --rdzv-endpoint 127.0.0.1:7000"


@pytest.mark.parametrize(
    "line",
    [
        "--nnode=1 --nproc 2 -t 3 --ro x",
        "--nn 1 --nproc_per=2 -t3 --rol=x",
        "--stand --np 2 -t=3 --role x",
        "--nproc-per_node 2 --t 3 --role x --",  # Our own --timeout and --tls-ca start with t too.
    ],
)
def test_abbreviations_mean_what_they_do_in_torchrun(invoke, line):
    job = invoke(f"{line} echo --nproc 3 -t=1")
    assert (job.command.nproc, job.output.tee.of(1), job.command.role) == (2, BOTH, "x")
    assert job.command.leaders.words == ["echo", "--nproc", "3", "-t=1"]


def test_our_own_flags_do_not_make_an_abbreviation_ambiguous(invoke, tmp_path):
    job = invoke("--log_ logs --si SIGUSR1 --re 1 --local --nnodes 2 true")
    assert (job.output.log_dir, job.output.redirects.of(0), job.meeting.local) == (
        "logs",
        OUT,
        True,
    )
    assert signal.SIGUSR1 in job.stopping.signals_to_handle


def test_a_value_is_not_taken_for_a_flag(invoke):
    job = invoke("--worker-args --nproc --leader-args=--no_p=1 --role -t=3 true")
    assert job.command.workers.words == ["true", "--nproc"]
    assert (job.command.leaders.words, job.command.role) == (["true", "--no_p=1"], "-t=3")


@pytest.mark.parametrize(
    ("line", "env", "advice"),
    [
        ("--master a", {}, "could be --master-addr or --master-port"),
        ("--log a", {}, "could be --log-dir or --log-line-prefix-template or --logs-specs"),
        ("--print-completion cmd.exe", {}, "--print-completion: give bash"),
        ("--ser", {}, "--serve"),
        ("--stand=1", {}, "does not take a value"),
        ("--shutdown-timeout -1", {}, "--shutdown-timeout: give a number of seconds"),
        ("--shutdown-timeout 5 --grace 6", {}, "keep one"),
        ("--signals-to-handle SIGKILL", {}, "as in SIGTERM,SIGUSR1"),
        ("--virtual-local-rank --nproc 2", {"CUDA_VISIBLE_DEVICES": "3"}, "lower --nproc"),
        ("--nproc-per-node xpu", {"PYTHON_EXEC": "absent"}, "could not count 'xpu'"),
        ("", {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "inf"}, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT: give"),
        ("", {"PET_VIRTUAL_LOCAL_RANK": "1", "CUDA_VISIBLE_DEVICES": ""}, "need a GPU each"),
        ("", {"PET_VIRTUAL_LOCAL_RANK": "maybe"}, "PET_VIRTUAL_LOCAL_RANK: expected 1 or 0"),
        ("", {"PET_RUN_PATH": "maybe"}, "PET_RUN_PATH: expected 1 or 0"),
        ("", {"PET_STANDALONE": "maybe"}, "PET_STANDALONE"),
        (f"{TWO_NODES} --local-addr 'a b'", {}, "is not a host name"),
    ],
)
def test_usage_errors_say_what_to_do(invoke, line, env, advice):
    assert advice in invoke(f"{line} true", env)


@pytest.mark.parametrize(
    ("flag", "value", "advice"),
    [
        ("--tee", "yes", "a map such as 0:3,1:2, not 'yes'"),
        ("--tee", "4", "3 (both)"),
        ("--redirects", "0:4", "a map such as 0:3,1:2, not '0:4'"),
        ("--local-ranks-filter", "first", "as in 0,1, not 'first'"),
        ("--local-ranks-filter", "0,", "as in 0,1"),
        ("--local-addr", "a b", "is not a host name"),
        ("--local-addr", "0.0.0.0", "other nodes can dial"),
        ("--local-addr", "fe80::1", "other nodes can dial"),
        ("--log-dir", "/dev/null/logs", "'/dev/null' is not a folder"),
        ("--shutdown-timeout", "soon", "give a number of seconds"),
        ("--signals-to-handle", "SIGNOPE", "as in SIGTERM,SIGUSR1, not 'SIGNOPE'"),
        ("--signals-to-handle", "SIGTERM,SIGSTOP", "not 'SIGSTOP'"),
        ("--signals-to-handle", ",", "as in SIGTERM,SIGUSR1"),
        ("--numa-binding", "near", "node, socket, exclusive or core-complex"),
        ("--numa-binding", "node", "with numactl"),
        ("--monitor-interval", "often", "seconds above 0"),
        ("--monitor-interval", "0", "seconds above 0"),
        ("--start-method", "clone", "spawn, fork or forkserver"),
        ("--event-log-handler", "syslog", "--log-format json"),
        ("--logs-specs", "mine", "use --log-dir"),
        ("--nproc-per-node", "all", "auto, cpu or gpu"),
        ("--nnodes", "two", "whole number"),
        ("--max-restarts", "-1", "a whole number from 0"),
        ("--master-port", "http", "from 0 to 65535"),
        ("--master-addr", "a:1", "add --master-port"),
        ("--rdzv-endpoint", "a:b", "the port must be a number"),
        ("--rdzv-backend", "etcd", "use --rdzv-backend c10d"),
        ("--rdzv-conf", "timeout=soon", "seconds above 0"),
    ],
)
@pytest.mark.parametrize("is_variable", [False, True])
def test_a_bad_value_is_a_usage_error(invoke, flag, value, advice, is_variable):
    name, line, env = flag, f"{flag} '{value}'", {}
    if is_variable:
        name = "PET_" + flag[2:].replace("-", "_").upper()
        line, env = "", {name: value}
    error = invoke(f"{line} true", env | {"PYTHON_EXEC": "false"})
    assert isinstance(error, str), "the job ran"
    assert name in error and advice in error


def test_a_log_dir_must_be_one_that_we_may_make(invoke, monkeypatch, tmp_path):
    assert invoke("--log-dir new/logs true").output.log_dir == "new/logs"
    assert not (tmp_path / "new").exists()
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root may write anywhere.
    assert f"{str(tmp_path)!a} is not a folder that we may write in" in invoke("--log-dir a/b true")


def test_a_flag_overrides_its_variables_bad_value(invoke):
    env = {"PET_TEE": "yes", "PET_SIGNALS_TO_HANDLE": "SIGNOPE", "PET_SHUTDOWN_TIMEOUT": "soon"}
    job = invoke("--tee 1 --signals-to-handle SIGUSR1 --grace 5 true", env)
    assert (job.output.tee.of(0), job.stopping.grace) == (OUT, 5)
    assert job.stopping.signals_to_handle == {signal.SIGUSR1}


@pytest.mark.parametrize(
    ("line", "env", "named"),
    [
        ("--monitor_interval 5", {}, "--monitor-interval"),
        ("--monitor_interval 1e-1", {}, "--monitor-interval"),
        ("", {"PET_START_METHOD": "fork"}, "PET_START_METHOD"),
        ("--event-log-handler console", {}, "use --log-format json"),
        ("", {"TORCHELASTIC_HEALTH_CHECK_PORT": "80"}, "use --health-addr"),
        ("", {"TORCHELASTIC_ENABLE_FILE_TIMER": "1"}, "use --hang-timeout"),
        (f"{TWO_NODES} --local-addr 127.0.0.2", {}, "only under --rdzv-backend c10d"),
    ],
)
def test_a_good_value_that_has_no_effect_is_named_and_the_job_runs(
    invoke, caplog, line, env, named
):
    job = invoke(f"{line} true", env)
    assert (job.command.leaders.words, job.meeting.local_addr) == (["true"], None)
    assert named in caplog.text


def test_asking_for_what_we_do_anyway_is_no_warning(invoke, caplog):
    env = {"LOGLEVEL": "INFO", "PET_RUN_PATH": "0", "PET_VIRTUAL_LOCAL_RANK": "0"}
    line = "--start-method spawn --event-log-handler null --logs-specs default -r 0"
    assert invoke(f"{line} --rdzv-conf store_type=TCP true", env).command.nproc == 1
    assert "ignoring" not in caplog.text


@pytest.mark.parametrize(
    ("line", "env", "grace"),
    [
        ("", {}, 30),
        ("--serve", {}, 30),
        ("", {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "60"}, 60),
        ("--serve", {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "60"}, 60),
        ("", {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "60", "PET_SHUTDOWN_TIMEOUT": "0"}, 0),
        ("--shutdown_timeout 0", {"PET_SHUTDOWN_TIMEOUT": "60"}, 0),
        ("--grace 0", {"PET_SHUTDOWN_TIMEOUT": "60"}, 0),
        ("--grace 5 --shutdown-timeout 5", {}, 5),
    ],
)
def test_the_grace(invoke, line, env, grace):
    assert invoke(f"{line} true", env).stopping.grace == grace


def test_signals_are_named_in_any_usual_way(invoke):
    job = invoke("--signals-to-handle 'SIGTERM, usr2,SIGTERM,' true")
    assert job.stopping.signals_to_handle == {signal.SIGTERM, signal.SIGUSR2}


@pytest.mark.parametrize(
    ("line", "tee", "redirects"),
    [
        ("", [NONE, NONE], [NONE, NONE]),
        ("-t 1 -r 3", [OUT, OUT], [ERR, ERR]),
        ("-t 1:2,12:3 -r 0:1", [NONE, ERR], [OUT, NONE]),
    ],
)
def test_which_streams_go_where(invoke, line, tee, redirects):
    output = invoke(f"--nproc 2 {line} true").output
    assert [output.tee.of(n) for n in (0, 1)] == tee
    assert [tuple(s for s in BOTH if output.is_redirected(s, n)) for n in (0, 1)] == redirects


@pytest.mark.parametrize(
    ("line", "variable", "template"),
    [("--log_l 'flag '", "pet ", "flag "), ("", "pet ", "pet "), ("", "", "oldest ")],
)
def test_which_prefix_template_wins(invoke, line, variable, template):
    env = {
        "PET_LOG_LINE_PREFIX_TEMPLATE": variable,
        "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "oldest ",
    }
    assert invoke(f"{line} true", env).output.log_line_prefix_template == template


def test_filters(invoke):
    env = {"PET_DUPLICATE_STDERR_FILTERS": "a,,b,,,c", "PET_LOCAL_RANKS_FILTER": "0, 2"}
    output = invoke("--duplicate_stdout_filters 'loss, lr' true", env).output
    assert output.duplicate_stdout_filters == ("loss", " lr")
    assert output.duplicate_stderr_filters == ("a,b,", "c")
    assert output.local_ranks_filter == {0, 2}


@pytest.mark.parametrize(
    ("line", "env"),
    [
        ("--run-path --no-python -m train", {}),
        ("--no-py x.py", {"PET_RUN_PATH": "1"}),
        ("train", {"PET_RUN_PATH": "1"}),
    ],
)
def test_run_path_runs_a_script_under_python(invoke, line, env):
    assert invoke(line, env).command.leaders.words == [sys.executable, "-u", line.split()[-1]]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("train.py --lr 1", "train.py"),
        ("/venv/bin/python3.12 -u -X faulthandler a/train.py x", "a/train.py"),
        ("python -um pkg.train", "pkg.train"),
        ("python -mpkg.train x", "pkg.train"),
        ("/venv/bin/python -I -c pass", "python"),
        ("python", "python"),
        ("bash -euo pipefail run.sh x", "run.sh"),
        ("/bin/sh -ec true", "sh"),
        ("vllm serve model", "vllm"),
    ],
)
def test_a_command_is_called_by_its_script(command, name):
    assert program.script_name(tuple(command.split())) == name


@pytest.mark.parametrize(
    ("argument", "filled"),
    [
        ("--local_rank=${local_rank}", "--local_rank=7"),
        ("local_rank=${local_rank}", "local_rank=7"),
        ("gpu$local_rank.log", "gpu7.log"),
        ("echo $$ $local_ranks ${LOCAL_RANK} {local_rank}", None),
        ("local_rank=$RANK; echo ${local_rank}", None),
        ("for local_rank in 1 2; do echo $local_rank; done", None),
    ],
)
def test_the_local_rank_macro(argument, filled):
    assert _fill_local_rank(argument, 7) == (filled or argument)


def test_the_help_is_short_and_begins_with_what_a_training_job_needs():
    text = invoking.invoke("run", "--hel", env={"COLUMNS": "80"}).stdout
    flags = re.findall(r"(?m)^  (--[\w-]+)", text)
    assert flags[:3] == ["--max-restarts", "--hang-timeout", "--log-dir"]
    assert len(text.splitlines()) <= 2 * 24
    assert "--help-all" in text and "--tls-ca" not in text


def test_the_whole_help_has_every_flag_under_a_heading():
    text = invoking.invoke("run", "--help-all").stdout
    for heading, features in run.SECTIONS.items():
        section = text.split(f"\n{heading}:\n")[1].split("\n\n")[0]
        for field in (field for feature in features for field in dataclasses.fields(feature)):
            assert f"  --{field.name.replace('_', '-')}" in section or "flag" not in field.metadata


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ru", "run"),
        ("run --hang-t", "--hang-timeout"),
        ("run --nnodes 2 --nproc", "--nproc-per-node"),
        ("run --secret-file tra", "train.py"),
        ("run --nnodes 2 tra", "train.py"),
    ],
)
def test_bash_completes_a_line(tmp_path, typed, offered):
    (tmp_path / "train.py").touch()
    script = invoking.invoke("run", "--print-completion", "bash").stdout
    press_tab = f"""
        COMP_WORDS=(trio-replica {typed}) COMP_CWORD={len(typed.split())}
        $(complete -p trio-replica | sed 's/.*-F //; s/ .*//')
        echo "${{COMPREPLY[@]}}"
    """
    answer = subprocess.check_output(["bash"], input=script + press_tab, cwd=tmp_path, text=True)
    assert answer.split() == [offered]


@pytest.mark.parametrize("shell", ["zsh", "tcsh"])
def test_completion_for_other_shells(shell):
    result = invoking.invoke("run", "--print_completion", shell)
    assert result.exit_code == 0
    assert "trio-replica" in result.stdout and "hang-timeout" in result.stdout


def test_completion_without_shtab_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "shtab", None)
    result = invoking.invoke("run", "--print-completion", "bash")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "pip install shtab" in result.stderr


def test_no_variable_turns_a_job_into_a_completion_script(invoke):
    assert invoke("true", {"PET_PRINT_COMPLETION": "bash"}).command.typed == ("true",)


@pytest.mark.slow
async def test_with_a_virtual_local_rank_each_child_has_one_gpu_as_number_0(lab):
    script = "echo ${local_rank} $RANK $LOCAL_RANK $CUDA_VISIBLE_DEVICES"
    env = {"CUDA_VISIBLE_DEVICES": "5, GPU-ab,7"}
    node = await lab.run("--virtual_local_rank", "--nproc", 2, "sh", "-c", script, env=env)
    assert await node.exit_code() == 0
    assert sorted(node.out.splitlines()) == ["0 0 0 5", "1 1 0 GPU-ab"]


@pytest.mark.slow
async def test_the_leaders_local_addr_is_every_childs_master_addr(lab):
    line = ["--rdzv-backend=c10d", "sh", "-c", "echo $MASTER_ADDR"]
    nodes = [await lab.node(rank, 2, f"--local-addr=127.0.0.{2 + rank}", *line) for rank in (0, 1)]
    assert await exit_codes(nodes) == [0, 0]
    assert [node.out for node in nodes] == ["127.0.0.2\n"] * 2


def test_a_local_addr_is_the_names_most_useful_address(invoke, monkeypatch):
    found = [(0, 0, 0, "", (ip, 0)) for ip in ("127.0.1.1", "fe80::1%eth0", "fd00::1", "10.0.0.1")]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args: found)
    assert invoke("--local-addr node0 true").meeting.local_addr == "10.0.0.1"


def test_a_loopback_local_addr_is_not_used_on_another_host(caplog):
    worker = SimpleNamespace(is_leader=False, leader_host="10.0.0.1")
    offer = _Offer(1, 0, (1, 2), local_addr=(127, 0, 1, 1))
    assert _choose_master_addr(worker, offer) == "10.0.0.1"
    assert "means 127.0.1.1, which other hosts cannot reach" in caplog.text


def test_a_node_with_no_rank_can_lead_under_tls_only_with_a_certificate(invoke, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("a").private_key_and_cert_chain_pem.write_to_path(tmp_path / "cert")
    line = "--addr 127.0.0.1:7000 --nnodes 2 --rank auto --tls-ca ca"
    either, worker = invoke(f"{line} --tls-cert cert true"), invoke(f"{line} true")
    assert either.leader_tls and either.worker_tls and worker.worker_tls
    assert worker.leader_tls is None
