"""The Kubernetes examples: their schemas, and their commands on hosts that stand in for pods."""

import json
import os
import re
import signal
import sys
import time
from types import SimpleNamespace

import pytest

from tests.cluster.namespaces import HANG_SECONDS, open_network
from tests.cluster.stand_ins import DEPLOY, path_with_stand_ins
from trio_replica._cli import run, torchrun_values

pytestmark = pytest.mark.cluster

# Keeps the engines' logs off the standard output that `Process` would have to read.
START = """
import json, os, sys
os.dup2(2, 1)
os.chdir(sys.argv[1])
os.execvpe(*json.loads(sys.argv[2]))
"""
ASK = """
import http.client, sys
host, port, path, *body = sys.argv[1:]
try:
    client = http.client.HTTPConnection(host, port)
    client.request("POST" if body else "GET", path, *body)
    print(client.getresponse().status)
except OSError:
    print(0)
"""


def load(name):
    import yaml

    return {part["kind"]: part for part in yaml.safe_load_all((DEPLOY / name).read_text())}


@pytest.mark.parametrize("name", sorted(path.name for path in DEPLOY.glob("*.yaml")))
def test_schemas(name):
    from kubernetes_validate import validate

    for kind, resource in load(name).items():
        if kind == "LeaderWorkerSet":  # No package carries its schema, so check the pods in it.
            template = resource["spec"]["leaderWorkerTemplate"]["workerTemplate"]
            resource = {"apiVersion": "v1", "kind": "PodTemplate", "template": template}
        validate(resource, "1.33", strict=True)


@pytest.mark.parametrize("name", sorted(path.name for path in DEPLOY.glob("*.yaml")))
def test_the_kubelet_waits_for_longer_than_a_stop_can_take(name):
    manifest = load(name)
    if "Job" in manifest:
        pod = manifest["Job"]["spec"]["template"]["spec"]
    else:
        pod = manifest["LeaderWorkerSet"]["spec"]["leaderWorkerTemplate"]["workerTemplate"]["spec"]
    (container,) = pod["containers"]
    _, _, *words = container["command"] + container["args"]
    given = SimpleNamespace(**run.command.make_context("run", words).params)
    longest_stop = torchrun_values.grace(given) + (given.drain_timeout if given.serve else 0)
    assert pod["terminationGracePeriodSeconds"] > longest_stop


def start_pod(host, pod, injected, image):
    """Do as the kubelet does: fill in `env`, then expand $(NAME) in the command."""
    (container,) = pod["containers"]
    env = injected | {entry["name"]: f"some-{entry['name']}" for entry in container["env"]}
    words = container["command"] + container["args"]
    argv = [re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], word) for word in words]
    env["PATH"] = image["PATH"]
    return host.python("-c", START, image["cwd"], json.dumps([argv[0], argv, env]))


@pytest.fixture
def image(tmp_path):
    return {"PATH": path_with_stand_ins(tmp_path), "cwd": tmp_path}


def ask(host, *request):
    return int(host.run(sys.executable, "-c", ASK, host.ip, *map(str, request)))


@pytest.mark.parametrize("name", ["vllm-lws.yaml", "sglang-lws.yaml"])
def test_a_leader_worker_set_serves_and_drains(name, image):
    manifest = load(name)
    group = manifest["LeaderWorkerSet"]["spec"]["leaderWorkerTemplate"]
    pod = group["workerTemplate"]["spec"]
    (container,) = pod["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    readiness, liveness = (
        container[f"{kind}Probe"]["httpGet"] for kind in ("readiness", "liveness")
    )
    with open_network() as network:
        hosts, pods = network.add_hosts(group["size"]), []
        for index, host in enumerate(hosts):
            host.set_names({"set-0.set.default": hosts[0].ip})
            injected = {
                "LWS_LEADER_ADDRESS": "set-0.set.default",
                "LWS_GROUP_SIZE": str(group["size"]),
                "LWS_WORKER_INDEX": str(index),
            }
            pods.append(start_pod(host, pod, injected, image))

        deadline = time.monotonic() + HANG_SECONDS
        for host in hosts:
            while ask(host, ports[readiness["port"]], readiness["path"]) != 200:
                assert time.monotonic() < deadline
                time.sleep(0.2)
            assert ask(host, ports[liveness["port"]], liveness["path"]) == 200
        api = ports[manifest["Service"]["spec"]["ports"][0]["targetPort"]]
        request = json.dumps({"model": "Qwen/Qwen3-235B-A22B", "prompt": "Hello"})
        assert ask(hosts[0], api, "/v1/completions", request) == 200

        for process in pods:
            os.kill(process.pid, signal.SIGTERM)
        assert [process.wait() for process in pods] == [0] * len(pods)


def test_an_indexed_job_runs_to_completion(image):
    manifest = load("indexed-job.yaml")
    job = manifest["Job"]["spec"]
    pod = job["template"]["spec"]
    assert pod["subdomain"] == manifest["Service"]["metadata"]["name"]
    first_pod = f"{manifest['Job']['metadata']['name']}-0.{pod['subdomain']}"
    (image["cwd"] / "train.py").write_text(
        "import os\nopen('done-{RANK}-of-{WORLD_SIZE}'.format(**os.environ), 'w').close()\n"
    )
    with open_network() as network:
        hosts, pods = network.add_hosts(job["completions"]), []
        for index, host in enumerate(hosts):
            host.set_names({first_pod: hosts[0].ip})
            pods.append(start_pod(host, pod, {"JOB_COMPLETION_INDEX": str(index)}, image))
        assert [process.wait() for process in pods] == [0, 0, 0]
    done = {path.name for path in image["cwd"].glob("done-*")}
    assert done == {f"done-{rank}-of-24" for rank in range(24)}
