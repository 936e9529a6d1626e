"""Run the shipped manifests on a real Kubernetes in a QEMU guest, and do them harm.

The first run builds the guest, which takes root. The manual says what else it needs.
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
    parser = argparse.ArgumentParser("python -m tests.programs.kubernetes", description=__doc__)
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
