"""The shipped manifests, as they run in the guest: which pod is which, and when all is well."""

import re

import yaml

from tests.cluster.manifests import templates_in
from tests.cluster.stand_ins import DEPLOY
from tests.programs.kubernetes import leader_worker_set
from tests.programs.kubernetes.building import PODS_IMAGE
from tests.programs.kubernetes.waiting import expect, wait_until

SECRET, API_KEY = "the-replicas-own-secret", "the-key-to-the-api"
APP = "/opt/run/app"
# Where the guest keeps what would be in an image.
MOUNTS = {"/usr": "/usr", "/usr/local": "/opt/run/local", "/app": APP}


def read(text):
    resources = list(yaml.safe_load_all(text))
    for template in templates_in(resources):
        fit_to_the_guest(template["spec"])
    return resources


def fit_to_the_guest(pod):
    """Change the image, the GPUs and the sizes, and nothing else."""
    (container,) = pod["containers"]
    container |= {"image": PODS_IMAGE, "imagePullPolicy": "Never"}
    container["resources"] = {"limits": {"memory": "200Mi"}}
    container["command"] = [
        re.sub(r"(?<=^--nproc-per-node=)\d+", "1", word) for word in container["command"]
    ]
    for number, (inside, outside) in enumerate(MOUNTS.items()):
        name = f"image-{number}"
        pod.setdefault("volumes", []).append({"name": name, "hostPath": {"path": outside}})
        container.setdefault("volumeMounts", []).append({"name": name, "mountPath": inside})


def workload_for(name):
    kinds = {resource["kind"] for resource in read((DEPLOY / name).read_text())}
    (workload,) = (each for each in (Job, LeaderWorkerSet, Deployments) if each.kind in kinds)
    return workload


class Workload:
    kind: str

    def __init__(self, namespace, name):
        self.namespace, self.guest = namespace, namespace.cluster.guest
        self.text = (DEPLOY / name).read_text()
        self.resources = read(self.text)
        (self.main, *_) = (each for each in self.resources if each["kind"] == self.kind)

    def create(self):
        for name, data in {
            "trio-replica": {"secret": SECRET},
            "model-api": {"key": API_KEY},
        }.items():
            secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}}
            self.namespace.apply(secret | {"stringData": data})
        for resource in self.resources:
            self.apply(resource)

    def apply(self, resource):
        self.namespace.apply(resource)

    def pods(self):
        return [pod for pod in self.namespace.pods() if not pod.is_leaving]

    def leaders(self):
        return [pod for pod in self.pods() if self.is_leader(pod)]

    def workers(self):
        return [pod for pod in self.pods() if not self.is_leader(pod)]

    def leader_of(self, worker):
        (leader,) = self.leaders()
        return leader

    def is_well(self):
        pods = self.pods()
        return len(pods) == self.count and all(pod.is_running for pod in pods)

    def wait_until_well(self):
        """Wait for every pod, and then for work that was done after that."""
        wait_until("every pod is well", self.is_well)
        since = self.guest.now

        def works():
            return sum(when > since for when in self.successes()) >= 3 and self.is_well()

        wait_until("work is done", works)

    def begin_load(self):
        pass

    def failures(self):
        return []


class Job(Workload):
    kind = "Job"
    has_another_group = False

    @property
    def count(self):
        return self.main["spec"]["completions"]

    def is_leader(self, pod):
        return pod.labels["batch.kubernetes.io/job-completion-index"] == "0"

    def successes(self):
        return [line.when for line in self.namespace.lines if line.text == "step\n"]

    def status(self):
        return self.namespace.get("Job", self.main["metadata"]["name"])["status"]


class Server(Workload):
    def begin_load(self):
        """Keep asking the Service from the node, as a gateway would."""
        self._answers = []
        (service,) = (
            self.namespace.get("Service", resource["metadata"]["name"])
            for resource in self.resources
            if resource["kind"] == "Service" and "ports" in resource["spec"]
        )
        self.api_name, self.api_port = (
            service["metadata"]["name"],
            service["spec"]["ports"][0]["port"],
        )
        script = f"python3 {APP}/ask.py {service['spec']['clusterIP']} {self.api_port} {API_KEY}"
        self.namespace.in_background(self._read_answers, script)

    def _read_answers(self, script):
        with self.guest.start(script) as lines:
            for line in lines:
                if not self.namespace.controllers:  # It has been closed.
                    return
                self._answers.append((self.guest.now, line.strip()))
                if line != "whole\n":
                    self.namespace.note(f"a request failed: {line}")
        expect(False, "the load has ended")

    def successes(self):
        return [when for when, answer in self._answers if answer == "whole"]

    def failures(self):
        return [(when, answer) for when, answer in self._answers if answer != "whole"]


class LeaderWorkerSet(Server):
    kind = "LeaderWorkerSet"
    is_leader = staticmethod(leader_worker_set.is_leader)
    # This is what is promised, so a manifest of one group fails the scenarios.
    has_another_group = True

    @property
    def count(self):
        return self.main["spec"]["replicas"] * self.main["spec"]["leaderWorkerTemplate"]["size"]

    def apply(self, resource):
        if resource["kind"] == self.kind:
            self._controller = leader_worker_set.Controller(self.namespace, resource)
            self.namespace.controllers.append(self._controller.reconcile)
        else:
            super().apply(resource)

    def leader_of(self, worker):
        (leader,) = (pod for pod in self.leaders() if worker.name.startswith(f"{pod.name}-"))
        return leader

    def is_well(self):
        return super().is_well() and all(pod.is_ready and not pod.restarts for pod in self.pods())

    def roll_out(self):
        (template,) = templates_in([self.main])
        template["spec"]["containers"][0]["env"].append({"name": "RELEASE", "value": "2"})
        self._controller.update(self.main)


class Deployments(Server):
    kind = "Deployment"
    has_another_group = False

    @property
    def count(self):
        return sum(each["spec"]["replicas"] for each in self.resources if each["kind"] == self.kind)

    def is_leader(self, pod):
        return pod.labels["role"] == "leader"

    def workers(self):
        """Those that have a seat come first."""
        return sorted(super().workers(), key=self.is_spare)

    def is_spare(self, pod):
        news = re.findall("standing by|every node is ready", self.namespace.output(pod))
        return news[-1:] == ["standing by"]

    def is_well(self):
        pods = self.pods()
        has_a_spare = any(map(self.is_spare, pods))
        return super().is_well() and all(pod.is_ready for pod in pods) and has_a_spare

    def roll_out(self):
        """As the manifest's comment says, apply a copy. Delete the first once that serves."""
        old, self.resources = self.resources, read(self.text.replace("blue", "green"))
        for resource in self.resources:
            self.apply(resource)
        wait_until("both groups serve", lambda: sum(pod.is_ready for pod in self.leaders()) == 2)
        for resource in old:
            if "blue" in resource["metadata"]["name"]:
                self.namespace.delete(resource["kind"], resource["metadata"]["name"])
