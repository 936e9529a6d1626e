"""The guest's Kubernetes: its API, and a namespace whose pods are placed, watched and harmed."""

import http.client
import json
import ssl
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass

from tests.programs.kubernetes.waiting import PATIENCE, Failure, expect, wait_until

NODE = "guest"
MERGE, APPLY = "application/merge-patch+json", "application/apply-patch+yaml"
VERSIONS = {
    "Deployment": "apps/v1",
    "StatefulSet": "apps/v1",
    "Job": "batch/v1",
    "NetworkPolicy": "networking.k8s.io/v1",
    "PodDisruptionBudget": "policy/v1",
}


class Refused(Failure):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class Cluster:
    def __init__(self, guest):
        self.guest = guest
        self._tls = ssl.create_default_context(cafile=guest.certificate)
        self._idle = []  # A handshake is dear under emulation, so connections are kept.

    def _connect(self, timeout=PATIENCE):
        address = "127.0.0.1", self.guest.api_port
        return http.client.HTTPSConnection(*address, timeout=timeout, context=self._tls)

    def _send(self, connection, method, path, body=None, kind="application/json"):
        headers = {"Authorization": f"Bearer {self.guest.token}", "Content-Type": kind}
        connection.request(method, path, body and json.dumps(body), headers)
        return connection.getresponse()

    def call(self, method, path, *content):
        try:
            connection = self._idle.pop()
            response = self._send(connection, method, path, *content)
        except (IndexError, OSError):  # None is idle, or the server has closed it.
            connection = self._connect()
            response = self._send(connection, method, path, *content)
        answer = json.load(response)
        self._idle.append(connection)
        if response.status >= 400:
            raise Refused(response.status, f"{method} {path}: {answer['message']}")
        return answer

    def follow(self, path):
        """Yield the lines of an answer that goes on until its subject or the guest has gone."""
        gone = suppress(OSError, http.client.HTTPException)
        with closing(self._connect(timeout=None)) as connection, gone:
            response = self._send(connection, "GET", path)
            if response.status == 200:
                yield from response

    def wait_until_up(self):
        def has_a_node():
            # While the guest boots, QEMU accepts connections and leaves them unanswered.
            with closing(self._connect(timeout=10)) as connection, suppress(OSError):
                return self._send(connection, "GET", f"/api/v1/nodes/{NODE}").status == 200

        wait_until("the node has registered", has_a_node, interval=3)
        threading.Thread(target=self.guest.follow_clock, daemon=True).start()
        wait_until("the guest tells the time", lambda: self.guest.now)


@dataclass(frozen=True)
class Pod:
    """A pod as it was last seen."""

    resource: dict

    @property
    def name(self):
        return self.resource["metadata"]["name"]

    @property
    def uid(self):
        return self.resource["metadata"]["uid"]

    @property
    def labels(self):
        return self.resource["metadata"].get("labels", {})

    @property
    def address(self):
        return self.resource["status"].get("podIP")

    @property
    def container(self):
        return self.resource["status"].get("containerStatuses", [{}])[0]

    @property
    def is_running(self):
        return "running" in self.container.get("state", {})

    @property
    def is_ready(self):
        return self.container.get("ready", False) and not self.is_leaving

    @property
    def restarts(self):
        return self.container.get("restartCount", 0)

    @property
    def is_leaving(self):
        has_ended = self.resource["status"]["phase"] in ("Failed", "Succeeded")
        return has_ended or "deletionTimestamp" in self.resource["metadata"]

    @property
    def cgroup(self):
        identifier = self.container["containerID"].removeprefix("containerd://")
        return f"/sys/fs/cgroup/kubepods/burstable/pod{self.uid}/{identifier}"


@dataclass(frozen=True)
class Line:
    when: float
    uid: str
    text: str


class Namespace:
    """Keeps its pods' states and output, so that a scenario can look without loading the guest.

    `choose_node` stands in for the scheduler. A pod for which it gives None stays pending.
    """

    def __init__(self, cluster, name, log_path):
        self.cluster, self.name = cluster, name
        self.choose_node = lambda pod: NODE
        self.controllers = [self._place_pods]
        self.lines = []
        self.last_seen = {}  # By uid, with the pods that have gone.
        self._present = {}
        self._followed, self._placed = set(), set()
        self.log_path = log_path
        self._is_closed = False
        self._error = None
        cluster.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        self.in_background(self._watch_pods)
        self.in_background(self._run_controllers)

    # The API

    def path(self, kind, name=""):
        root = f"/apis/{VERSIONS[kind]}" if kind in VERSIONS else "/api/v1"
        plural = kind.lower().replace("policy", "policie") + "s"
        return f"{root}/namespaces/{self.name}/{plural}/{name}".rstrip("/")

    def get(self, kind, name):
        return self.cluster.call("GET", self.path(kind, name))

    def apply(self, resource):
        path = self.path(resource["kind"], resource["metadata"]["name"])
        options = "fieldManager=tests&force=true&fieldValidation=Strict"
        return self.cluster.call("PATCH", f"{path}?{options}", resource, APPLY)

    def delete(self, kind, name="", **options):
        options = {"propagationPolicy": "Background"} | options
        self.cluster.call("DELETE", self.path(kind, name), options)

    def evict(self, pod):
        """Return whether the disruption budget has allowed it."""
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        try:
            self.cluster.call("POST", self.path("Pod", f"{pod.name}/eviction"), eviction)
        except Refused as refusal:
            if refusal.status != http.HTTPStatus.TOO_MANY_REQUESTS:
                raise
            return False
        return True

    def close(self):
        self.controllers = []
        for kind in "Job", "StatefulSet", "Deployment", "Service":
            self.delete(kind)
        for pod in self.pods():
            with suppress(Refused):  # It has gone meanwhile.
                self.delete("Pod", pod.name, gracePeriodSeconds=0)
            if pod.is_running:
                self.cluster.guest.run(f"echo 1 > {pod.cgroup}/cgroup.kill || true")
        self._is_closed = True

    # What has been seen

    def pods(self):
        expect(not self._error, f"a thread of this program has failed: {self._error!r}")
        return sorted(self._present.copy().values(), key=lambda pod: pod.name)

    def output(self, pod, since=0):
        return "".join(
            line.text for line in self.lines if line.uid == pod.uid and line.when >= since
        )

    def note(self, text):
        with open(self.log_path, "a") as log:
            print(f"{self.cluster.guest.now:6.1f}", text.rstrip(), file=log)

    # Harm, done from the node

    def kill(self, pod):
        self.cluster.guest.run(f"echo 1 > {pod.cgroup}/cgroup.kill")

    def exhaust_memory(self, pod):
        """Add a process to the container that grows until the kernel steps in."""
        hog = f"echo $$ > {pod.cgroup}/cgroup.procs; exec tail /dev/zero"
        self.cluster.guest.run(f"sh -c '{hog}' || test $? = 137")

    def set_cpu_quota(self, pod, quota):
        self.cluster.guest.run(f"echo {quota} > {pod.cgroup}/cpu.max")

    # Threads

    def in_background(self, function, *arguments):
        def run():
            try:
                function(*arguments)
            except Exception as error:
                self._error = error

        threading.Thread(target=run, daemon=True).start()

    def _watch_pods(self):
        for line in self.cluster.follow(f"{self.path('Pod')}?watch=true&timeoutSeconds=86400"):
            event = json.loads(line)
            pod = Pod(event["object"])
            self.last_seen[pod.uid] = pod
            if event["type"] == "DELETED":
                del self._present[pod.uid]
            else:
                self._present[pod.uid] = pod
            state = pod.container.get("state")
            flags = f"ready={pod.is_ready} leaving={pod.is_leaving}"
            self.note(f"{event['type']} {pod.name} {pod.address} {flags} {state}")
            identifier = pod.container.get("containerID")
            if identifier and identifier not in self._followed:
                self._followed.add(identifier)
                self.in_background(self._read_output, pod)
        raise Failure("the watch on pods has ended")

    def _read_output(self, pod):
        for line in self.cluster.follow(self.path("Pod", f"{pod.name}/log?follow=true")):
            text = line.decode(errors="replace")
            self.lines.append(Line(self.cluster.guest.now, pod.uid, text))
            self.note(f"[{pod.name}] {text}")

    def _run_controllers(self):
        while not self._is_closed:
            for controller in self.controllers:
                try:
                    controller()
                except Refused as refusal:
                    # What a controller has seen may be out of date. It looks again next time.
                    if refusal.status not in (http.HTTPStatus.NOT_FOUND, http.HTTPStatus.CONFLICT):
                        raise
                    time.sleep(0.5)
            time.sleep(0.05)

    def _place_pods(self):
        for pod in self.pods():
            if pod.uid in self._placed or pod.is_leaving:
                continue
            node = self.choose_node(pod)
            if node:
                binding = {"metadata": {"name": pod.name, "uid": pod.uid}, "target": {"name": node}}
                self.cluster.call("POST", self.path("Pod", f"{pod.name}/binding"), binding)
                self._placed.add(pod.uid)
