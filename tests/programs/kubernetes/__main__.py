"""Run the shipped manifests on a real Kubernetes in a QEMU guest, and do them harm.

On x86-64 Debian, as root, with `micromamba` on the path:

    apt-get install qemu-system-x86 qemu-utils mmdebstrap e2fsprogs openssl gcc
    python -m tests.programs.kubernetes
    python -m tests.programs.kubernetes --manifests vllm-lws.yaml --scenarios rollout

The first run builds the guest from Debian's and conda-forge's packages, and keeps it in `--cache`,
which takes 2.3 GB. The guest has no way out. Each run copies in the checkout's code, reads the
manifests, and changes only their image, GPUs, memory and processes per node. It exits with 1 if a
scenario fails. Two runs of two `--manifests` each can share a cache that has been built. Side by
side on two AMD EPYC cores they take 8 minutes, so CI leaves them out.

The guest has one emulated CPU, and its clock advances a nanosecond for each instruction. Times are
by that clock, so they depend little on the machine. The faults follow one another, so a Job's
back-off grows as they go. A Job's worker is deleted three times over.

Besides the faults that the manual lists, it checks that a replica assembles when workers start
before their leader, that no probe kills a server's pods while they get 0.1% of a CPU for 45 s, and
that a caller from another namespace, with no secret or key, is refused.

Some parts are not real. This program places the pods, and imitates LeaderWorkerSet's controller,
without `maxSurge`. The lost node is a Node with no kubelet, so its pod never ran. The API server
accepts the NetworkPolicies, but nothing enforces them.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.cluster.stand_ins import DEPLOY
from tests.programs.kubernetes import building, scenarios
from tests.programs.kubernetes.cluster import Cluster, Namespace
from tests.programs.kubernetes.guest import boot
from tests.programs.kubernetes.waiting import Failure
from tests.programs.kubernetes.workloads import Server, workload_for

MANIFESTS = sorted(path.name for path in DEPLOY.glob("*.yaml"))
SCENARIOS = ["starved", *scenarios.SCENARIOS]


def read_options():
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "trio-replica-guest")
    parser = argparse.ArgumentParser(
        "python -m tests.programs.kubernetes",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--cache", type=Path, default=cache, help="where the built guest is kept")
    add("--logs", type=Path, help="where the pods' output goes; by default a new temporary folder")
    add("--manifests", nargs="+", choices=MANIFESTS, default=MANIFESTS)
    add("--scenarios", nargs="*", choices=SCENARIOS, default=SCENARIOS, help="after the start")
    return parser.parse_args()


def run_manifest(cluster, name, chosen, logs):
    """Return how many scenarios have failed."""
    stem = name.removesuffix(".yaml")
    namespace = Namespace(cluster, stem, logs / f"{stem}.log")
    workload = workload_for(name)(namespace, name)

    def passes(title, act, *arguments):
        began = time.monotonic()
        namespace.note(f"===== {title}")
        try:
            verdict, account = "ok", act(*arguments)
        except Failure as failure:
            verdict, account = "FAILED", failure
        seconds = time.monotonic() - began
        print(f"{verdict:6} {stem:16} {title:14} {seconds:4.0f} s  {account}", flush=True)
        return verdict == "ok"

    starves = "starved" in chosen and isinstance(workload, Server)  # A Job has no probes.
    has_started = passes("start", scenarios.start, workload, starves)
    failed = int(not has_started)
    for title, scenario in scenarios.SCENARIOS.items():
        if title not in chosen or not scenario.applies(workload):
            continue
        if has_started and (not failed or workload.is_well()):
            failed += not passes(title, scenarios.play, scenario, workload)
        else:
            print(f"{'-':6} {stem:16} {title:14} not run, after that failure", flush=True)
    namespace.close()
    return failed


def main():
    options = read_options()
    logs = options.logs or Path(tempfile.mkdtemp(prefix="kubernetes-logs-"))
    logs.mkdir(parents=True, exist_ok=True)
    cache = options.cache.resolve()
    system = building.build_system(cache)
    began = time.monotonic()
    print(f"the logs are in {logs}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        disk, certificate = building.build_code(cache, Path(folder))
        with boot(system, disk, certificate, logs / "console.log") as guest:
            cluster = Cluster(guest)
            cluster.wait_until_up()
            print(f"the guest is up after {time.monotonic() - began:.0f} s", flush=True)
            names = dict.fromkeys(options.manifests)
            failed = sum(run_manifest(cluster, name, options.scenarios, logs) for name in names)
    print(f"{failed} failed, in {(time.monotonic() - began) / 60:.1f} minutes")
    return 1 if failed else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    sys.exit(main())
