"""The lines that the manual shows for several hosts, read from its pages and run on two hosts.

Only the sizes are changed, and the programs are small ones that say where they run.
"""

import json
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass

import trio

from tests.cluster.manifests import command_of, first_pod_of, load, pod_of, pods_in
from tests.cluster.namespaces import open_network
from tests.cluster.stand_ins import DEPLOY, path_with_stand_ins
from tests.commands.launcher.harness import exit_codes
from tests.docs import pages
from trio_replica import Rendezvous

README = pages.ROOT / "README.md"
LAUNCHER = pages.ROOT / "docs/launcher/README.md"
TABLE = re.findall(r"^\|.*\| `(trio-replica .*)` \|$", LAUNCHER.read_text(), re.MULTILINE)
DEPLOYING = pages.ROOT / "docs/launcher/deploying.md"
LWS_LEADER = "set-0.set.default"

# One write, so that the lines of a node's two children cannot mix.
JOB = """
import os
os.write(1, "RANK {RANK} of {WORLD_SIZE} runs\\n".format(**os.environ).encode())
"""
SERVER = f"""{JOB}
import http.server
open("health", "w").close()
http.server.HTTPServer(("", 8000), http.server.SimpleHTTPRequestHandler).serve_forever()
"""
AROUND_THE_BLOCK = """
import sys, trio
rank = int(sys.argv[1])
async def load_weights(rank): print("rank", rank, "loads", flush=True)
async def work(what):
    print(what, flush=True)
    await trio.sleep_forever()
async def serve_api(): await work("the API runs")
async def run_shard(): await work("a shard runs")
{block}
trio.run(launch)
"""


# What shows that a line has done its work


async def trains(site):
    assert await exit_codes(site.nodes) == [0, 0]
    each = 2 if "--nproc-per-node" in site.form.line(0) else 1
    for number, node in enumerate(site.nodes):
        ranks = range(number * each, (number + 1) * each)
        assert sorted(node.out.splitlines()) == [f"RANK {r} of {2 * each} runs" for r in ranks]


async def serves(site):
    for rank, node in enumerate(site.nodes):
        await node.says(f"RANK {rank} of 2 runs")
        await node.says("every node is ready")


async def is_in_the_block(site):
    for rank, work in enumerate(["the API runs", "a shard runs"]):
        await site.nodes[rank].says(f"rank {rank} loads\n{work}\n")


def completes(port, ready="every node is ready"):
    async def check(site):
        await site.nodes[0].says(ready)
        answer = await site.post(port, "/v1/completions", prompt="Hello", max_tokens=3)
        assert answer["usage"]["completion_tokens"] == 3  # Each has passed through both ranks.

    return check


async def completes_as_llama_cpp(site):
    await site.nodes[0].says("every node is ready")
    answer = await site.post(8080, "/completion", prompt="Hello", n_predict=3)
    assert answer["tokens_predicted"] == 3
    # The server would answer without its worker too.
    assert site.leader.ip in site.worker.run("ss", "-Htn", "state", "established", "sport = :50052")


# What schedulers set


def nothing(rank):
    return {}


def slurm(rank):
    return {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NODELIST": "node[0-1]",
        "SLURM_STEP_NUM_NODES": "2",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_PROCID": str(rank),
        "SLURM_LOCALID": "0",
        "SLURMD_NODENAME": f"node{rank}",
    }


def open_mpi(rank):
    return {
        "OMPI_COMM_WORLD_RANK": str(rank),
        "OMPI_COMM_WORLD_SIZE": "2",
        "OMPI_COMM_WORLD_LOCAL_RANK": "0",
        "OMPI_COMM_WORLD_LOCAL_SIZE": "1",
        "PMIX_NAMESPACE": "7",
    }


def leader_worker_set(rank):
    return {"LWS_LEADER_ADDRESS": LWS_LEADER, "LWS_GROUP_SIZE": "2", "LWS_WORKER_INDEX": str(rank)}


def indexed_job(rank):
    return {"JOB_COMPLETION_INDEX": str(rank)}


SLURMS_PORT = Rendezvous.from_env(slurm(0)).port


# The forms


@dataclass
class Form:
    """`text` is for a shell. The workers dial `leader` at `port`."""

    text: str
    check: Callable = trains
    variables: Callable = nothing
    program: str = JOB
    leader: str = "node0"
    port: int = 29600
    workers_text: str | None = None

    def line(self, rank):
        return shrunk(self.workers_text if rank and self.workers_text else self.text)


def shrunk(text):
    return re.sub(r"((?:nnodes|nproc-per-node)[ =])\d+", r"\g<1>2", text)


def only(found):
    (one,) = found
    return one


def from_table(words):
    return only(line for line in TABLE if words in line)


def block_with(page, words):
    return only(block.code for block in pages.blocks(page) if words in block.code)


def after(starter, text):
    """What `srun` or `mpirun` starts on each node."""
    return re.search(rf"^{starter} .*?(trio-replica run .*)", text, re.MULTILINE | re.DOTALL)[1]


def with_a_secret(variables):
    return lambda rank: variables(rank) | {"TRIO_REPLICA_SECRET": "the job's own"}


def library(call, variables=nothing, **where):
    block = block_with(README, "async def launch").replace("open_replica()", shrunk(call))
    program = AROUND_THE_BLOCK.format(block=block)
    line, workers = "python serve.py 0", "python serve.py 1"
    return Form(line, is_in_the_block, variables, program, workers_text=workers, **where)


def pod(name, injected, check, leader):
    spec = pod_of(load(name))
    line = shlex.join(command_of(spec, injected(0))[0])
    return Form(line, check, lambda rank: command_of(spec, injected(rank))[1], leader=leader)


def deployments(name):
    (leader, env), (worker, _) = (command_of(spec, {}) for spec in pods_in(name))
    lines = {"text": shlex.join(leader), "workers_text": shlex.join(worker)}
    return Form(check=completes(8000), variables=lambda rank: env, leader="vllm-blue", **lines)


def readme_forms():
    call = only(re.findall(r'`(open_replica\("node0.*?\))`', README.read_text()))
    engine = from_table("trio-replica engine")
    return {
        "the library": library(call),
        "the library with no rank": library(call.replace("rank=rank", 'rank="auto"')),
        "the library under a scheduler": library("open_replica()", slurm, port=SLURMS_PORT),
        "--rank auto": Form(from_table("--rank auto")),
        "c10d": Form(block_with(README, "c10d"), port=29500),
        "--warm": Form(from_table("--warm"), trains, slurm, port=SLURMS_PORT),
        "--hang-timeout": Form(
            from_table("--hang-timeout"), trains, leader_worker_set, leader=LWS_LEADER
        ),
        "--serve": Form(
            from_table("--serve"), serves, leader_worker_set, SERVER, leader=LWS_LEADER
        ),
        "engine": Form(
            engine,
            completes(8000, ready="serves the API"),
            port=29501,
            workers_text=engine.replace("--node-rank 0", "--node-rank 1 --headless"),
        ),
    }


def deploying_forms():
    srun = after("srun", block_with(DEPLOYING, "srun "))
    sbatch = after("srun", (DEPLOY / "vllm.sbatch").read_text())
    mpirun = after("mpirun", block_with(DEPLOYING, "mpirun "))
    llama_cpp = only(re.findall(r"^# +(MODEL=.*)", (DEPLOY / "llama-cpp.sh").read_text(), re.M))
    llama_cpp = llama_cpp.replace("llama-cpp.sh", shlex.quote(str(DEPLOY / "llama-cpp.sh")))
    script = (DEPLOY / "over-ssh.sh").read_text()
    ssh = f'hosts=(node0 node1); {re.search(r"^line=.*", script, re.M)[0]}; exec "${{line[@]}}"'
    first_pod = first_pod_of(load("indexed-job.yaml"))
    return {
        "vllm-lws.yaml": pod("vllm-lws.yaml", leader_worker_set, completes(8000), LWS_LEADER),
        "sglang-lws.yaml": pod("sglang-lws.yaml", leader_worker_set, completes(30000), LWS_LEADER),
        "indexed-job.yaml": pod("indexed-job.yaml", indexed_job, trains, first_pod),
        "vllm-deployments.yaml": deployments("vllm-deployments.yaml"),
        "vllm.sbatch": Form(sbatch, completes(8000), with_a_secret(slurm), port=SLURMS_PORT),
        "llama-cpp.sh": Form(f"env {llama_cpp}", completes_as_llama_cpp),
        "srun": Form(srun, trains, slurm, port=SLURMS_PORT),
        "mpirun": Form(mpirun, trains, open_mpi),
        "over-ssh.sh": Form(
            shlex.join(["bash", "-c", ssh, "bash", "--nproc-per-node", "8", "train.py"]),
            variables=with_a_secret(nothing),
        ),
    }


# Running them


class Site:
    """Two hosts for one form. They share a folder, and a home that is empty at first."""

    def __init__(self, lab, network, folder, form):
        self.network, self.form, self.home = network, form, folder / "home"
        self.leader, self.worker = self._hosts = network.add_hosts(2)
        self.nodes = [None, None]
        self._lab, self._folder = lab, folder
        network.add_name(form.leader, self.leader)
        self.home.mkdir(parents=True)
        for name in "train.py", "serve.py":
            (folder / name).write_text(form.program)
        # With XDG_CONFIG_HOME empty, the secret goes under HOME, as it does for most users.
        self._env = {"HOME": str(self.home), "XDG_CONFIG_HOME": ""}
        self._env["PATH"] = path_with_stand_ins(folder)

    async def type(self, host, line, **variables):
        command = host.command("sh", "-c", f"exec {line}")
        return await self._lab.spawn(command, env=self._env | variables, cwd=self._folder)

    async def start(self, rank, **variables):
        variables |= self.form.variables(rank)
        self.nodes[rank] = await self.type(self._hosts[rank], self.form.line(rank), **variables)
        return self.nodes[rank]

    async def check(self):
        await self.form.check(self)

    async def post(self, port, path, **body):
        request = [f"http://{self.leader.ip}:{port}{path}", "-d", json.dumps(body)]
        client = await self._lab.spawn(self.worker.command("curl", "-fsS", *request))
        assert await client.exit_code() == 0, client
        return json.loads(client.out)


async def side_by_side(lab, folder, forms, scenario):
    """Take every form through `scenario` at once, each in a network of its own.

    They spend most of their time waiting. The error names each form that failed.
    """
    failures = []

    async def run(name, form, folder):
        with open_network() as network:
            site = Site(lab, network, folder, form)
            try:
                await scenario(site)
            except Exception as error:
                error.add_note(
                    f"The form: {name}\nLeader: {site.nodes[0]}\nWorker: {site.nodes[1]}"
                )
                failures.append((name, error))

    async with trio.open_nursery() as nursery:
        for number, (name, form) in enumerate(forms.items()):
            nursery.start_soon(run, name, form, folder / str(number))
    if failures:
        names, errors = zip(*failures, strict=True)
        raise ExceptionGroup(f"these forms failed: {', '.join(names)}", errors)
