"""The Kubernetes examples: their schemas, and their commands on hosts that stand in for pods."""

import json
import os
import signal
import sys
import time
from types import SimpleNamespace

import pytest

from tests.cluster.manifests import (
    command_of,
    first_pod_of,
    load,
    pod_of,
    pods_in,
    resources_in,
    templates_in,
)
from tests.cluster.namespaces import HANG_SECONDS, open_network
from tests.cluster.stand_ins import CLIENT, DEPLOY, path_with_stand_ins
from trio_replica_commands.engine.dialects import BEHAVIOURS, Dialect
from trio_replica_commands.launcher import run
from trio_replica_commands.launcher.readiness import ReadinessOptions
from trio_replica_commands.launcher.server_policy import ServingOptions
from trio_replica_commands.launcher.stopping import StoppingOptions

pytestmark = pytest.mark.cluster

MANIFESTS = sorted(path.name for path in DEPLOY.glob("*.yaml"))
SERVERS = [name for name in MANIFESTS if name != "indexed-job.yaml"]
# No kubelet probes here, so the drain need not wait for one.
SHORT_DRAIN_DELAY = 5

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


@pytest.mark.parametrize("name", MANIFESTS)
def test_schemas(name):
    from kubernetes_validate import validate

    for resource in resources_in(name):
        # No package carries this one's schema, so check the pods in it.
        if resource["kind"] == "LeaderWorkerSet":
            (template,) = templates_in([resource])
            resource = {"apiVersion": "v1", "kind": "PodTemplate", "template": template}
        validate(resource, "1.33", strict=True)


@pytest.mark.parametrize("name", MANIFESTS)
def test_the_kubelet_waits_for_longer_than_a_stop_can_take(name):
    for pod in pods_in(name):
        given = launchers_options(pod)
        drain = given.drain_delay + given.drain_timeout if given.serve else 0
        assert pod["terminationGracePeriodSeconds"] > drain + given.grace


@pytest.mark.parametrize("name", SERVERS)
def test_the_probe_does_work_and_outwaits_a_busy_engine(name):
    given = launchers_options(pods_in(name)[0])
    engine = BEHAVIOURS[Dialect.VLLM if "vllm" in name else Dialect.SGLANG]
    assert given.probe.endswith("/health_generate") or engine.health_generates
    assert given.probe_timeout > engine.health_timeout


@pytest.mark.parametrize("name", SERVERS)
def test_a_draining_leader_serves_until_its_readiness_probe_has_failed(name):
    leader = pods_in(name)[0]
    probe = leader["containers"][0]["readinessProbe"]
    seconds_to_notice = probe["periodSeconds"] * probe["failureThreshold"]
    assert launchers_options(leader).drain_delay > seconds_to_notice


@pytest.mark.parametrize("name", MANIFESTS)
def test_the_network_policy_covers_every_pod_and_lets_in_no_other_namespace(name):
    manifest = load(name)
    policy = manifest["NetworkPolicy"]["spec"]
    selector = policy["podSelector"]["matchLabels"]
    for resource in resources_in(name):
        for template in templates_in([resource]):
            controllers_label = {
                "Job": "batch.kubernetes.io/job-name",
                "LeaderWorkerSet": "leaderworkerset.sigs.k8s.io/name",
            }.get(resource["kind"])
            labels = {controllers_label: resource["metadata"]["name"]}
            labels |= template.get("metadata", {}).get("labels", {})
            assert selector.items() <= labels.items()

    among_themselves, *others = policy["ingress"]
    assert among_themselves == {"from": [{"podSelector": {"matchLabels": selector}}]}
    for rule in others:
        assert rule["from"] == [{"podSelector": {}}]
        assert {port["port"] for port in rule["ports"]} == {"api", "health"}


def test_the_two_deployments_differ_only_in_rank():
    leader, worker = (command_of(pod, {})[0] for pod in pods_in("vllm-deployments.yaml"))
    differences = [pair for pair in zip(leader, worker, strict=True) if pair[0] != pair[1]]
    assert differences == [("--rank=0", "--rank=auto")]


def launchers_options(pod):
    (container,) = pod["containers"]
    line = container["command"] + container["args"]
    words = line[line.index("run") + 1 :]
    given, _ = run.read_line(words)
    features = ServingOptions, ReadinessOptions, StoppingOptions
    options = {name: value for each in features for name, value in vars(given.read(each)).items()}
    return SimpleNamespace(**options)


def start_pod(host, pod, injected, image):
    argv, env = command_of(pod, injected)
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
    command = container["command"]
    command.insert(command.index("--"), f"--drain-delay={SHORT_DRAIN_DELAY}")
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
        client = hosts[1].python(CLIENT, hosts[0].ip, api, launchers_options(pod).drain_delay)
        client.expect("streaming")

        # The kubelet sends SIGTERM before the pod has left the Service's endpoints.
        for process in pods:
            os.kill(process.pid, signal.SIGTERM)
        while ask(hosts[0], ports[readiness["port"]], readiness["path"]) == 200:
            assert time.monotonic() < deadline
        request = json.dumps({"prompt": "Hello", "max_tokens": 1})
        late = ask(hosts[0], api, "/v1/completions", request)
        assert {"late": late, "in flight": client.expect("ended")["whole"]} == {
            "late": 200,
            "in flight": True,
        }
        assert [process.wait() for process in pods] == [0] * len(pods)


def run_indexed_job(image, script):
    """Return the pods' exit codes."""
    manifest = load("indexed-job.yaml")
    pod = pod_of(manifest)
    assert pod["subdomain"] == manifest["Service"]["metadata"]["name"]
    first_pod = first_pod_of(manifest)
    (image["cwd"] / "train.py").write_text(script)
    with open_network() as network:
        hosts, pods = network.add_hosts(manifest["Job"]["spec"]["completions"]), []
        for index, host in enumerate(hosts):
            host.set_names({first_pod: hosts[0].ip})
            pods.append(start_pod(host, pod, {"JOB_COMPLETION_INDEX": str(index)}, image))
        return [process.wait() for process in pods]


def test_an_indexed_job_runs_to_completion(image):
    script = "import os\nopen('done-{RANK}-of-{WORLD_SIZE}'.format(**os.environ), 'w').close()\n"
    assert run_indexed_job(image, script) == [0, 0, 0]
    done = {path.name for path in image["cwd"].glob("done-*")}
    assert done == {f"done-{rank}-of-24" for rank in range(24)}


def test_an_indexed_job_replaces_a_pod_that_never_finishes_terminating():
    job = load("indexed-job.yaml")["Job"]["spec"]
    assert job["podReplacementPolicy"] == "TerminatingOrFailed"
    assert "podFailurePolicy" not in job  # The API server refuses the two together.
    # Without these, one lost pod would end the others, or they would wait for it in vain.
    assert "--replace-preempted" in job["template"]["spec"]["containers"][0]["command"]
    assert job["maxFailedIndexes"] == 0
