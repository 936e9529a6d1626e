"""An imitation of LeaderWorkerSet's controller, which neither Debian nor conda-forge has.

Like the real one, it makes a StatefulSet of leaders, and for each leader a StatefulSet of workers
that the leader's pod owns. Kubernetes' own controllers do the rest. What the real one's webhook
writes into each pod comes from the pod's index here. Only the settings that we ship are imitated.
"""

import copy
import hashlib
import json

from tests.programs.kubernetes.waiting import expect

NAME, REVISION, WORKER_INDEX, GROUP_INDEX = (
    f"leaderworkerset.sigs.k8s.io/{label}"
    for label in ("name", "template-revision-hash", "worker-index", "group-index")
)
POD_INDEX = "apps.kubernetes.io/pod-index"
# The real controller follows owner references to learn this.
LEADER_UID = "leader-uid"


def is_leader(pod):
    return pod.labels.get(WORKER_INDEX) == "0"


def group_of(pod):
    return int(pod.labels[POD_INDEX if is_leader(pod) else GROUP_INDEX])


class Controller:
    def __init__(self, namespace, resource):
        self._namespace = namespace
        self._name = resource["metadata"]["name"]
        self._templates = {}  # By revision.
        self._leaders_with_workers = set()
        self._applied = None
        self.update(resource)
        headless = {"clusterIP": "None", "publishNotReadyAddresses": True}
        spec = headless | {"selector": {NAME: self._name}}
        namespace.apply(
            {"apiVersion": "v1", "kind": "Service", "metadata": {"name": self._name}, "spec": spec}
        )

    def update(self, resource):
        spec = resource["spec"]
        group = spec["leaderWorkerTemplate"]
        rollout = spec["rolloutStrategy"]["rollingUpdateConfiguration"]
        settings = spec["startupPolicy"], group["restartPolicy"], rollout["maxSurge"]
        is_imitated = settings == ("LeaderCreated", "RecreateGroupOnPodRestart", 0)
        expect(is_imitated and "leaderTemplate" not in group, "these settings are not imitated")
        self.groups, self.size = spec["replicas"], group["size"]
        self._max_unavailable = rollout["maxUnavailable"]
        revision = hashlib.sha256(json.dumps(group).encode()).hexdigest()[:10]
        self._templates[revision] = group["workerTemplate"]
        self.revision = revision

    def reconcile(self):
        pods = self._namespace.pods()
        self._apply_leaders(pods)
        for leader in filter(is_leader, pods):
            if leader.is_leaving:
                continue
            if any(pod.is_leaving or pod.restarts for pod in members(leader, pods)):
                same = {"preconditions": {"uid": leader.uid}}
                self._namespace.delete("Pod", leader.name, propagationPolicy="Foreground", **same)
            elif leader.uid not in self._leaders_with_workers:
                self._create_workers(leader)

    def _apply_leaders(self, pods):
        """A rollout goes from the last group to the first, by lowering the partition."""
        revision = self.revision
        done = {
            group_of(leader)
            for leader in filter(is_leader, pods)
            if leader.labels[REVISION] == revision
            and sum(pod.is_ready for pod in members(leader, pods)) == self.size
        }
        to_do = self.groups
        while to_do - 1 in done:
            to_do -= 1
        partition = max(0, to_do - self._max_unavailable) if self._applied else 0
        if self._applied and self._applied[0] == revision and self._applied[1] <= partition:
            return
        variables = {"GROUP": None, "LWS_WORKER_INDEX": "0"}
        leaders = self._stateful_set(self._name, {WORKER_INDEX: "0"}, revision, variables)
        leaders["spec"]["replicas"] = self.groups
        leaders["spec"]["updateStrategy"] = {"rollingUpdate": {"partition": partition}}
        self._namespace.apply(leaders)
        self._applied = revision, partition

    def _create_workers(self, leader):
        group = str(group_of(leader))
        labels = {GROUP_INDEX: group, LEADER_UID: leader.uid}
        variables = {"GROUP": group, "LWS_WORKER_INDEX": None}
        workers = self._stateful_set(leader.name, labels, leader.labels[REVISION], variables)
        workers["spec"] |= {"replicas": self.size - 1, "ordinals": {"start": 1}}
        owner = {"apiVersion": "v1", "kind": "Pod", "name": leader.name, "uid": leader.uid}
        owner |= {"controller": True, "blockOwnerDeletion": True}
        workers["metadata"]["ownerReferences"] = [owner]
        # This is refused, and tried again, until the last leader's workers have been collected.
        self._namespace.cluster.call("POST", self._namespace.path("StatefulSet"), workers)
        self._leaders_with_workers.add(leader.uid)

    def _stateful_set(self, name, labels, revision, variables):
        """A variable that is None gets the pod's index."""
        labels = labels | {NAME: self._name}
        variables = variables | {
            "LWS_LEADER_ADDRESS": f"{self._name}-$(GROUP).{self._name}.{self._namespace.name}",
            "LWS_GROUP_SIZE": str(self.size),
        }
        index = {"valueFrom": {"fieldRef": {"fieldPath": f"metadata.labels['{POD_INDEX}']"}}}
        template = copy.deepcopy(self._templates[revision])
        metadata = template.setdefault("metadata", {})
        metadata["labels"] = metadata.get("labels", {}) | labels | {REVISION: revision}
        template["spec"]["containers"][0]["env"][:0] = [
            {"name": variable} | (index if value is None else {"value": value})
            for variable, value in variables.items()
        ]
        return {
            "apiVersion": "apps/v1",
            "kind": "StatefulSet",
            "metadata": {"name": name},
            "spec": {
                "serviceName": self._name,
                "podManagementPolicy": "Parallel",
                "selector": {"matchLabels": labels},
                "template": template,
            },
        }


def members(leader, pods):
    return [leader] + [pod for pod in pods if pod.labels.get(LEADER_UID) == leader.uid]
