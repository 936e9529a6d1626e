"""Measure trio-replica beside its peers: python -m tests.programs.benchmarks [CASE...]"""

import argparse
import compileall
import logging
import os
import socket
import subprocess
import sys
from pathlib import Path

from tests.programs.benchmarks import report
from tests.programs.benchmarks.cases import CASES


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.programs.benchmarks")
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default, all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", metavar="FOLDER", type=Path, help="draw `recovery` and `scale`")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")

    # In namespaces of our own, every port is free, and no peer reaches out or outlives us.
    if "TRIO_REPLICA_BENCHMARK_NAMESPACE" not in os.environ:
        os.environ["TRIO_REPLICA_BENCHMARK_NAMESPACE"] = "1"
        unshare = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        unshare += ["--map-root-user"] if os.geteuid() else []
        os.execvp(
            "unshare", [*unshare, sys.executable, "-m", "tests.programs.benchmarks", *sys.argv[1:]]
        )
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # All workers share one address here, and `connect` crawls once half of its ports are taken.
    Path("/proc/sys/net/ipv4/ip_local_port_range").write_text("12000 65535")
    socket.sethostname("localhost")
    os.environ["TRIO_REPLICA_NO_SECRET"] = "1"  # No peer has one.
    os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"
    logging.getLogger("trio_replica").setLevel(logging.ERROR)

    compileall.compile_dir("src", quiet=1)  # As pip would have, and did for the peers.

    samples = {}
    for name in options.cases or CASES:
        for work, unit, system, value in CASES[name](options.rounds):
            print(f"{work}: {system}: {report.figure(value)} {unit}", file=sys.stderr)
            samples.setdefault((work, unit), {}).setdefault(system, []).append(value)
    print(report.table(samples))
    if options.plot:
        report.plot(samples, options.plot)


if __name__ == "__main__":
    main()
