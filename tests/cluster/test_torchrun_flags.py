"""Our reading of torchrun's flags and variables, checked against the torchrun that is installed.

`.ci/run` runs this file a second time, with the source of a newer torchrun laid over the installed
PyTorch. `TORCHRUN_VERSION` then says which to expect.
"""

import ast
import dataclasses
import importlib.metadata
import json
import logging
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
import trio

from tests.commands.launcher import harness
from tests.commands.launcher.conftest import invoke as invoke
from trio_replica_commands.launcher import torchrun

pytestmark = pytest.mark.cluster

PAGE = Path(__file__).parents[2] / "docs/launcher/torchrun.md"
# A value for each flag that differs from its default. Any other flag is tried with "7".
VALUES = {
    "--nnodes": "3",
    "--node-rank": "1",
    "--master-addr": "127.0.0.7",
    "--master-port": "7000",
    "--rdzv-endpoint": "127.0.0.7:7000",
    "--rdzv-backend": "c10d",
    "--rdzv-conf": "timeout=7",
    "--local-addr": "127.0.0.7",
    "--start-method": "fork",
    "--event-log-handler": "console",
    "--redirects": "3",
    "--tee": "3",
    "--numa-binding": "node",
    "--signals-to-handle": "SIGUSR1",
}
# Under a scheduler's variables there is a rendezvous for the flags to change.
SCHEDULED = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}

# The variables in torchrun's source that change nothing in a `Job` and need no warning.
MET_ELSEWHERE = {
    "OMP_NUM_THREADS": "the children inherit it",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "the children inherit it",
    "CUDA_VISIBLE_DEVICES": "the children inherit it",
    "USE_LIBUV": "only a child that hosts a store reads it",
    "TORCH_WORKER_SERVER_SOCKET": "only the children read it",
    "TORCHELASTIC_ERROR_FILE": "it is written when the job fails",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "it counts only for a Python command",
    "TORCH_ELASTIC_WORKER_IDENTICAL": "it saves a step that we do not have",
    "TORCHELASTIC_ETCD_BINARY_PATH": "only PyTorch's test server reads it, and etcd is refused",
}


@pytest.fixture(scope="module")
def parser():
    from torch.distributed.run import get_args_parser

    return get_args_parser()


def long_flags(action):
    return [flag for flag in action.option_strings if flag.startswith("--")]


def flags_of(parser):
    """Each flag's usual spelling, and what argparse knows of it."""
    return {long_flags(action)[0]: action for action in parser._actions if action.option_strings}


def variables_read_by_torchrun():
    import torch.distributed

    folder = Path(torch.distributed.__file__).parent
    files = [folder / "run.py", *folder.glob("launcher/*.py"), *folder.glob("elastic/**/*.py")]
    names = set()
    for file in files:
        nodes = list(ast.walk(ast.parse(file.read_text())))
        assigned = {
            ast.unparse(node.targets[0]): node.value
            for node in nodes
            if isinstance(node, ast.Assign)
        }
        for node in nodes:
            match node:
                case ast.Call(func, [key, *_]) if re.search(
                    r"getenv$|environ\.get$", ast.unparse(func)
                ):
                    pass
                case ast.Subscript(value, key) if ast.unparse(value) == "os.environ":
                    pass
                case _:
                    continue
            while isinstance(key, ast.Name) and key.id in assigned:
                key = assigned[key.id]
            # A constant that is imported from another file is named after its variable.
            names.add(key.value if isinstance(key, ast.Constant) else ast.unparse(key))
    return {name for name in names if name.isupper()}


@pytest.fixture
def outcome(invoke, caplog):
    """The settings that a line comes to, or `None` if it is refused; and what we said of it."""
    caplog.set_level(logging.WARNING)

    def outcome(line, env=()):
        caplog.clear()
        outer = SCHEDULED | {"PYTHON_EXEC": "false"} | dict(env)
        result = invoke(f"{line} train.py", outer)
        if isinstance(result, str):
            assert "No such option" not in result
            return None, result
        job = dataclasses.asdict(result)
        # That the children inherit a variable does not count as an effect.
        job["command"]["environ"] = dict(job["command"]["environ"].items() - outer.items())
        return job, caplog.text

    return outcome


def test_we_know_exactly_torchruns_flags(parser):
    expected = {*torchrun.FLAGS, "--help"}
    version = os.environ.get("TORCHRUN_VERSION") or importlib.metadata.version("torch")
    if version.startswith("2.13."):
        expected -= torchrun.NEW_IN_2_14
    assert set(flags_of(parser)) == expected


def test_every_flag_and_its_variable_is_honoured_or_named(parser, outcome):
    from torch.distributed.argparse_util import check_env, env

    plain, said = outcome("")
    assert plain is not None and outcome("") == (plain, said)
    for flag, action in flags_of(parser).items():
        if flag in ("--help", "--print-completion"):
            # These start no job, and have no variable.
            assert not isinstance(action, (env, check_env))
            continue
        value = "" if action.nargs == 0 else VALUES.get(flag, "7")
        # This one says nothing new of a script that Python runs anyway.
        rest = "--no-python" if flag == "--run-path" else ""
        without, _ = outcome(rest)
        for spelling in action.option_strings:
            job, said = outcome(f"{spelling} {value} {rest}")
            assert job not in (None, without) or flag in said, f"{spelling} is ignored in silence"
        variable = f"PET_{action.dest.upper()}"
        job, said = outcome(rest, {variable: value or "1"})
        assert job not in (None, without) or variable in said, f"{variable} is ignored in silence"


def test_every_other_variable_is_honoured_or_named(outcome):
    variables = variables_read_by_torchrun()
    assert {"PYTHON_EXEC", "TORCHELASTIC_TIMER_FILE", *MET_ELSEWHERE} <= variables
    plain, _ = outcome("")
    for variable in variables - set(MET_ELSEWHERE):
        job, said = outcome("", {variable: "1"})
        assert job is not None
        assert job != plain or variable in said, f"{variable} is ignored in silence"


def test_the_manual_has_every_flag_and_variable(parser):
    words = set(re.findall(r"[\w-]+", PAGE.read_text()))
    assert {*flags_of(parser), *variables_read_by_torchrun()} - words == set()


def test_every_abbreviation_that_torchrun_takes_means_the_same(parser):
    actions = flags_of(parser)
    spellings = {name: flag for flag, action in actions.items() for name in long_flags(action)}
    for prefix in {name[:end] for name in spellings for end in range(3, len(name) + 1)}:
        meanings = {spellings[match[1]] for match in parser._get_option_tuples(prefix)}
        if len(meanings) == 1:
            assert torchrun.spell_out(prefix.replace("_", "-")) == meanings.pop()


def test_every_key_that_torchrun_reads_from_rdzv_conf_is_accepted(outcome):
    from torch.distributed.elastic import rendezvous

    folder = Path(rendezvous.__file__).parent
    names = "c10d_rendezvous_backend", "dynamic_rendezvous", "static_tcp_rendezvous"
    source = "".join((folder / f"{name}.py").read_text() for name in names)
    keys = set(re.findall(r'params\.(?:config\.)?(?:get\w*\(|config\[)"(\w+)"', source))
    keys |= {f"{name}_timeout" for name in re.findall(r'_get_timeout\(params, "(\w+)"', source)}
    assert {"read_timeout", "close_timeout", "store_type", "timeout", "rank"} <= keys
    for key in keys:
        job, said = outcome(f"--rdzv-conf {key}={'tcp' if key == 'store_type' else 1}")
        assert job is not None, said


def test_output_flags_are_read_as_torchrun_reads_them(parser, invoke):
    from torch.distributed.elastic.multiprocessing.api import Std, to_map

    line = "--nproc-per-node 3 -t 0:1,2:3 --duplicate-stdout-filters 'a,,b,,,c, d' x.py"
    theirs, ours = parser.parse_args(shlex.split(line)), invoke(line).output
    assert list(ours.duplicate_stdout_filters) == theirs.duplicate_stdout_filters
    codes = [
        ("stdout" in streams) + 2 * ("stderr" in streams) for streams in map(ours.tee.of, range(3))
    ]
    assert dict(enumerate(codes)) == to_map(Std.from_str(theirs.tee), 3)


def test_a_template_may_use_every_name_that_torchrun_fills_in():
    from torch.distributed.elastic.agent.server import local_elastic_agent

    source = Path(local_elastic_agent.__file__).read_text()
    names = {
        keyword.arg
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".safe_substitute")
        for keyword in node.keywords
    }
    assert {"rank"} <= names <= {"rank", "local_rank", "role_name", "hostname"}


async def test_a_role_gives_the_prefix_that_it_gives_in_torchrun(lab, tmp_path):
    line = ["--master-addr=127.0.0.1", f"--master-port={lab.reserve_port()}", "--nproc-per-node=2"]
    line += ["--role=node0:", "--tee=3", f"--log-dir={tmp_path}", "--no-python", "echo", "hello"]
    for launcher in ["torch.distributed.run"], ["trio_replica", "run"]:
        node = await lab.spawn([sys.executable, "-m", *launcher, *line])
        assert await node.exit_code() == 0
        assert sorted(node.out.splitlines()) == ["[node0:0]:hello", "[node0:1]:hello"]


# PyTorch chooses the CPUs from this machine's real topology. Only the GPUs are made up, under the
# names of 2.13 and of 2.14.
TWO_GPUS = """
import torch.numa.binding as binding
binding._get_gpu_count = binding._get_device_count = lambda: 2
binding._get_numa_node_index_for_gpu_index = lambda gpu_index: 0
binding._get_numa_node_index_for_device_index = lambda device_index: 0
binding._get_logical_cpu_indices_sharing_same_physical_core_as = lambda logical_cpu_index: {
    logical_cpu_index
}
"""


async def test_numa_binding_keeps_each_child_on_the_cpus_that_pytorch_chooses(lab, tmp_path):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("two children need a CPU each")
    await trio.Path(tmp_path, "sitecustomize.py").write_text(TWO_GPUS)
    python = trio.Path(tmp_path, "python")
    path = f"{tmp_path}${{PYTHONPATH:+:$PYTHONPATH}}"  # The PyTorch under test may be on ours.
    await python.write_text(f'#!/bin/sh\nPYTHONPATH={path} exec {sys.executable} "$@"\n')
    await python.chmod(0o755)
    child = harness.python("import os; os.write(1, b'%a\\n' % sorted(os.sched_getaffinity(0)))")
    line = ["--numa-binding=exclusive", "--nproc-per-node=2", *child]
    node = await lab.run(*line, env={"PYTHON_EXEC": str(python)})
    assert await node.exit_code() == 0
    first, second = (set(json.loads(line)) for line in node.out.splitlines())
    assert first and second and not first & second


async def test_record_writes_a_childs_error_file(lab, tmp_path):
    code = (
        "from torch.distributed.elastic.multiprocessing.errors import record\n"
        "record(lambda: int('batch'))()"
    )
    node = await lab.run("--log-dir", tmp_path, sys.executable, "-c", code)
    assert await node.exit_code() == 1
    (file,) = await trio.Path(tmp_path).glob("**/error.json")
    assert json.loads(await file.read_text())["message"]["message"].startswith("ValueError")
