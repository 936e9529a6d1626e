"""Fuzz the parsers with atheris: `python -m tests.programs.fuzz [--seconds 600] [PARSER...]`.

An input that breaks a parser is saved in the current directory as `crash-*` or `timeout-*`.
"""

import argparse
import multiprocessing
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["trio_replica", "ipaddress"]):
    from tests.programs.fuzz.targets import TARGETS


def fuzz(name, seconds, corpus):
    """Never returns: libFuzzer ends the process, which is why each parser gets its own."""
    check, seeds = TARGETS[name]
    for number, seed in enumerate(seeds):
        Path(corpus, str(number)).write_bytes(seed)
    flags = [f"-max_total_time={seconds}", "-max_len=8192", "-timeout=20", "-print_final_stats=1"]
    atheris.Setup([name, corpus, *flags], check)
    atheris.Fuzz()


def survives(name, seconds):
    with tempfile.TemporaryDirectory() as corpus:
        child = multiprocessing.get_context("fork").Process(
            target=fuzz, args=(name, seconds, corpus)
        )
        child.start()
        child.join()
    return child.exitcode == 0


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.programs.fuzz", description=__doc__)
    parser.add_argument("parsers", nargs="*", help=f"of {', '.join(TARGETS)}; all by default")
    parser.add_argument("--seconds", type=int, default=600, help="for each parser")
    args = parser.parse_args()
    if unknown := set(args.parsers) - TARGETS.keys():
        parser.error(f"no such parser: {', '.join(sorted(unknown))}")
    if failed := [name for name in args.parsers or TARGETS if not survives(name, args.seconds)]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
