"""What is done to a running workload. Each scenario leaves it well, for the next one.

A scenario may return a remark. `play` measures the outage, and judges it.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from tests.programs.kubernetes.cluster import MERGE, NODE, Namespace, Pod
from tests.programs.kubernetes.waiting import expect, wait_until
from tests.programs.kubernetes.workloads import (
    API_KEY,
    APP,
    SECRET,
    Job,
    LeaderWorkerSet,
    Server,
    Workload,
    fit_to_the_guest,
)

# Kubernetes' default probe gives up after 30 s.
STARVED_SECONDS = 45
ONE_THOUSANDTH_OF_A_CPU = "1000 1000000"


def start(workload, starves):
    """Start the pods out of order. With two groups, the last one has its leader first."""
    namespace = workload.namespace

    def is_late(pod):
        if isinstance(workload, LeaderWorkerSet) and pod.name.split("-")[1] != "0":
            return not workload.is_leader(pod)
        return workload.is_leader(pod)

    def is_waiting(pod):
        return pod.container.get("started") and "trio-replica:" in namespace.output(pod)

    def early_pods_wait():
        pods = workload.pods()
        return len(pods) == workload.count and all(is_late(pod) or is_waiting(pod) for pod in pods)

    namespace.choose_node = lambda pod: None if is_late(pod) else NODE
    workload.create()
    wait_until("the early pods wait for the others", early_pods_wait)
    first_pods = {pod.uid for pod in workload.pods()}
    namespace.choose_node = lambda pod: NODE
    if starves:
        starve(workload)
    wait_until("every pod is well", workload.is_well)
    workload.begin_load()
    workload.wait_until_well()
    survivors = {pod.uid for pod in workload.pods() if not pod.restarts}
    expect(survivors == first_pods, "a pod was restarted or replaced during the start")
    return f"two pods had 0.1% of a CPU for {STARVED_SECONDS} s" if starves else ""


def starve(workload):
    """Starve a worker that has passed its startup probe, and its leader, which has not."""
    namespace, worker = workload.namespace, workload.workers()[0]
    namespace.set_cpu_quota(worker, ONE_THOUSANDTH_OF_A_CPU)
    wait_until("the leader runs", lambda: workload.leader_of(worker).is_running)
    leader = workload.leader_of(worker)
    namespace.set_cpu_quota(leader, ONE_THOUSANDTH_OF_A_CPU)
    workload.guest.sleep(STARVED_SECONDS)
    for pod in worker, leader:
        now = namespace.last_seen[pod.uid]
        expect(now.is_running and not now.restarts, f"{pod.name} was killed while it was starved")
        namespace.set_cpu_quota(pod, "max")


def wait_until_replaced(workload, pods):
    """Wait until these containers have ended, and the workload is well without them."""
    old = {pod.container["containerID"] for pod in pods}

    def have_ended():
        running = [pod for pod in workload.namespace.pods() if pod.is_running]
        return old.isdisjoint(pod.container["containerID"] for pod in running)

    wait_until(f"{', '.join(pod.name for pod in pods)} have ended", have_ended)
    workload.wait_until_well()


def save_until_the_replacement_is_there(workload, pod, remove):
    """A Job replaces a pod while it still saves. That must not cost the replacement its life."""
    namespace = workload.namespace
    mark = f"{APP}/slow-save-{pod.resource['spec']['hostname']}"
    known = set(namespace.last_seen)
    workload.guest.run(f"touch {mark}")
    remove()

    def replacement():
        new = (each for each in namespace.pods() if each.uid not in known)
        has_met = "standing by|listening|waiting for"
        return next((each for each in new if re.search(has_met, namespace.output(each))), None)

    new = wait_until("the replacement waits", replacement)
    expect("saved" not in namespace.output(pod), "the save ended too soon to overlap")
    workload.guest.run(f"rm {mark}")
    wait_until_replaced(workload, [pod])
    expect("saved" in namespace.output(pod), f"{pod.name} did not finish its save")
    expect(new.uid in {each.uid for each in workload.pods()}, "the first replacement has ended")


def deleted_worker(workload):
    namespace = workload.namespace
    if not isinstance(workload, Job):
        worker = workload.workers()[0]
        namespace.delete("Pod", worker.name)
        wait_until_replaced(workload, [worker])
        return ""

    (leader,) = workload.leaders()
    slow = workload.workers()[0]
    save_until_the_replacement_is_there(workload, slow, lambda: namespace.delete("Pod", slow.name))
    for index in 1, 0:
        worker = workload.workers()[index]
        namespace.delete("Pod", worker.name)
        wait_until_replaced(workload, [worker])
    expect(workload.leaders()[0].uid == leader.uid, "the leader's pod was replaced too")
    return "three times"


def killed_leader(workload):
    leader = workload.leaders()[0]
    workload.namespace.kill(leader)
    if workload.kind == "Deployment":  # Its container would come back in the same pod.
        workload.namespace.delete("Pod", leader.name)
    wait_until_replaced(workload, [leader])
    address = workload.leaders()[0].address
    expect(address != leader.address, "the leader came back at its old address")
    return f"from {leader.address} to {address}"


def eviction(workload):
    namespace, leader = workload.namespace, workload.leaders()[0]

    def evict():
        wait_until("the eviction is allowed", lambda: namespace.evict(leader), interval=2)

    if isinstance(workload, Job):
        save_until_the_replacement_is_there(workload, leader, evict)
        return "of the leader"
    other_leaders = workload.leaders()[1:]
    evict()
    for other in other_leaders:
        expect(not namespace.evict(other), "a drain of nodes may evict both groups at once")
    wait_until_replaced(workload, [leader])
    return "of the leader" + "; the other group's was refused" * len(other_leaders)


def out_of_memory(workload):
    namespace = workload.namespace
    # In a Job, this is the index that has lost the fewest pods, and has the shortest back-off.
    worker = workload.workers()[-1 if isinstance(workload, Job) else 0]
    leader, began = workload.leader_of(worker), workload.guest.now
    namespace.exhaust_memory(worker)
    wait_until(
        "Kubernetes reports OOMKilled",
        lambda: "OOMKilled" in str(namespace.last_seen[worker.uid].container),
    )
    wait_until_replaced(workload, [worker])
    account = namespace.output(leader, since=began)
    expect("OOMKilled" in account, f"the leader's log does not mention OOMKilled:\n{account}")
    return "the leader's log says to look for OOMKilled"


def rollout(workload):
    old = workload.pods()
    workload.roll_out()
    wait_until_replaced(workload, old)


def lost_node(workload):
    """The leader's next pod lands on a node that has no kubelet, and so can never confirm its end.

    This program says once what that kubelet would have said, and then falls silent. The pod's dead
    address stays under the leader's name for good.
    """
    namespace, cluster = workload.namespace, workload.namespace.cluster
    node = f"lost-{namespace.name}"
    (leader,) = workload.leaders()
    namespace.choose_node = lambda pod: None
    namespace.delete("Pod", leader.name)

    def successors():
        return [pod for pod in workload.leaders() if pod.uid != leader.uid]

    (pod,) = wait_until("the leader has a new pod", successors)
    ready = {"conditions": [{"type": "Ready", "status": "True"}]}
    cluster.call("POST", "/api/v1/nodes", {"metadata": {"name": node}, "status": ready})
    namespace.choose_node = lambda pod: node
    wait_until("it is placed", lambda: "nodeName" in namespace.last_seen[pod.uid].resource["spec"])
    namespace.choose_node = lambda pod: NODE
    status = {"phase": "Running", "podIP": "10.245.0.2", "podIPs": [{"ip": "10.245.0.2"}]}
    cluster.call("PATCH", namespace.path("Pod", f"{pod.name}/status"), {"status": status}, MERGE)
    lost = workload.guest.now
    wait_until_replaced(workload, [leader])
    expect(pod.uid in {each.uid for each in namespace.pods()}, "the stranded pod has gone")
    # The old leader may have served for a while yet, so look for the end of the longest pause.
    pauses = itertools.pairwise([lost, *(when for when in workload.successes() if when > lost)])
    _, back = max(pauses, key=lambda pause: pause[1] - pause[0])
    return f"work went on {back - lost:.0f} s after the node fell silent"


def stranger(workload):
    """Call from another namespace. Nothing in the guest enforces the NetworkPolicy."""
    ours = workload.namespace
    script = f"trio-replica status --timeout 60 {workload.leaders()[0].address} || true"
    if isinstance(workload, Server):
        script += f"; python3 ask.py {workload.api_name}.{ours.name} {workload.api_port}"
    guess = {"name": "TRIO_REPLICA_SECRET", "value": "another-teams-secret"}
    container = {"name": "main", "command": ["sh", "-c", f"{script}; echo the end"], "env": [guess]}
    spec = {"containers": [container], "restartPolicy": "Never"}
    fit_to_the_guest(spec)

    theirs = Namespace(ours.cluster, f"beside-{ours.name}", ours.log_path)
    pod = Pod(
        theirs.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "x"}, "spec": spec})
    )
    wait_until("the stranger has called", lambda: "the end" in theirs.output(pod))
    theirs.close()
    output = theirs.output(pod)
    expect(re.search("Error: .*secret", output), f"the launcher did not refuse it:\n{output}")
    logs = "".join(line.text for line in ours.lines)
    expect(SECRET not in logs and API_KEY not in logs, "a pod's log has the secret or the key")
    if not isinstance(workload, Server):
        return "the launcher refused it"
    expect("status 401" in output, f"the API did not refuse it:\n{output}")
    return "the launcher refused it, and the API gave 401"


def finish(workload):
    def wait_for_one_of(*wanted):
        def found():
            return {each["type"] for each in workload.status().get("conditions", [])} & set(wanted)

        return wait_until(f"the Job is {' or '.join(wanted)}", found, interval=1)

    workload.guest.run(f"touch {APP}/finish")
    outcome = wait_for_one_of("SuccessCriteriaMet", "FailureTarget")
    expect(outcome == {"SuccessCriteriaMet"}, "the Job has failed")
    # A Job is not complete while a pod is terminating, as one on a lost node is for good.
    for pod in workload.namespace.pods():
        if pod.resource["spec"]["nodeName"] != NODE:
            workload.namespace.delete("Pod", pod.name, gracePeriodSeconds=0)
    wait_for_one_of("Complete")
    return f"the Job is complete, having lost {workload.status().get('failed', 0)} pods"


@dataclass
class Scenario:
    act: Callable
    applies: Callable = lambda workload: True
    # With warning, and with another group to take the requests, not one of them may fail.
    gives_warning: bool = True
    is_measured: bool = True


SCENARIOS = {
    "stranger": Scenario(stranger, is_measured=False),
    "deleted-worker": Scenario(deleted_worker),
    "killed-leader": Scenario(killed_leader, gives_warning=False),
    "eviction": Scenario(eviction),
    "out-of-memory": Scenario(out_of_memory, gives_warning=False),
    "rollout": Scenario(rollout, lambda workload: isinstance(workload, Server)),
    # Kubernetes never replaces a StatefulSet's pod on a lost node, whatever the manifest says.
    "lost-node": Scenario(lost_node, lambda workload: not isinstance(workload, LeaderWorkerSet)),
    "finish": Scenario(finish, lambda workload: isinstance(workload, Job), is_measured=False),
}
# How long requests may go on failing after a crash, while the Service still lists the dead group.
STALE_SECONDS = 30


def play(scenario: Scenario, workload: Workload):
    """Return an account of what happened."""
    began = workload.guest.now
    remark = scenario.act(workload)
    if not scenario.is_measured:
        return remark

    successes = [when for when in workload.successes() if when > began]
    pause = max(after - before for before, after in itertools.pairwise([began, *successes]))
    account = [f"longest pause {pause:.0f} s"]
    failures = [(when, how) for when, how in workload.failures() if when >= began]
    if isinstance(workload, Server):
        account.append(f"{len(failures)} of {len(failures) + len(successes)} requests failed")
    if failures and (workload.has_another_group or scenario.act is rollout):
        seconds = failures[-1][0] - began
        hows = dict(Counter(how for _, how in failures))
        complaint = f"{account[-1]}, the last after {seconds:.0f} s: {hows}"
        expect(not scenario.gives_warning and seconds < STALE_SECONDS, complaint)
    return "; ".join(filter(None, [*account, remark]))
