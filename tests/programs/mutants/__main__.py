"""Show that the checks can fail: python -m tests.programs.mutants

Plants each bug of bugs.py in a temporary copy of the source, and runs the search, the
fault simulation and the transcripts on it until one catches it. For a bug in admission it also
runs the tests of that. Exits with 1 if a bug survives them all,
if the search misses one in the code that it runs, if one can no longer be planted, or if a check
fails on a copy without one.

Each bug's `caught_by` names the search or check to try first. If that misses it, the rest are run,
so an outdated name costs only time.

The search is the quick one, and the simulation runs 100 seeds. For a bug in `_replica/`, it also
runs 200 that use channels.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tests.programs.mutants.bugs import MUTANTS
from tests.programs.search.__main__ import QUICK

ROOT = Path(__file__).parents[3]
SOURCE = ROOT / "src" / "trio_replica"
SEEDS = 100
PATIENCE_SECONDS = 600


class Check(NamedTuple):
    name: str
    command: str
    # Only a run that prints this has caught something. Any other failure is an accident.
    sign_of_a_catch: str
    runs: str | tuple[str, ...] = ""  # the parts of the source that it executes
    misses_nothing: bool = False  # whether it must catch every bug there, whatever the others do
    # Each is one piece of the command's work, which `--only` runs by itself.
    parts: tuple[str, ...] = ()

    def commands_for(self, mutant):
        if mutant and mutant.caught_by in self.parts:
            yield [*self.command.split(), "--only", mutant.caught_by]
        yield self.command.split()


CHECKS = (
    Check(
        "search",
        "tests.programs.search --quick",
        "FAILED search",
        runs=("_wire/", "_core/", "_seats/", "_services/"),
        misses_nothing=True,
        parts=tuple(bounds.name for bounds in QUICK),
    ),
    Check("simulation", f"tests.programs.faults --seeds {SEEDS}", "FAILED seed"),
    # Only one seed in five uses channels, and no other check runs their trio code.
    Check(
        "channels",
        f"tests.programs.faults --channels --seeds {2 * SEEDS}",
        "FAILED seed",
        runs="_replica/",
    ),
    Check(
        "admission",
        "pytest -qx --slow --tb=short -p no:cacheprovider "
        "tests/library/admission/test_dialling.py tests/library/admission/test_slow_assembly.py "
        "tests/library/wire/test_slow_ranks.py",
        "FAILED tests/",
        runs="_admission/",
    ),
    Check(
        "transcripts",
        "pytest -qx --tb=short -p no:cacheprovider tests/protocol/test_transcripts.py",
        "FAILED tests/protocol/test_transcripts.py::test_transcript[",
    ),
)


class Accident(Exception):
    """A check could not be run properly, so it shows nothing."""


def _python(folder, *arguments):
    environ = os.environ | {"PYTHONPATH": folder, "PYTEST_ADDOPTS": "--color=no"}
    try:
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environ,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise Accident(str(error)) from None


def _run(folder, check, mutant):
    for command in check.commands_for(mutant):
        run = _python(folder, "-m", *command)
        if run.returncode and check.sign_of_a_catch not in run.stdout:
            raise Accident(f"the {check.name} broke down on {mutant}:\n{run.stdout}")
        if run.returncode:
            return run.stdout
    return None


def trial(source, mutant, checks, *, every_check=False):
    """For each check that was run: its output if it failed, or else `None`."""
    if mutant:
        checks = [check for check in checks if mutant.file.startswith(check.runs)]
        checks.sort(key=lambda check: (not check.misses_nothing, check.name != mutant.caught_by))
    with tempfile.TemporaryDirectory(prefix="mutant-") as folder:
        copy = Path(shutil.copytree(source, Path(folder, source.name)))
        if mutant:
            (copy / mutant.file).write_text(mutant.plant((copy / mutant.file).read_text()))
        imported = _python(folder, "-c", "import trio_replica; print(trio_replica.__file__)")
        if imported.returncode or not imported.stdout.startswith(folder):
            raise Accident(f"the copy for {mutant} does not import:\n{imported.stdout}")
        failures = {}
        for check in checks:
            failures[check.name] = _run(folder, check, mutant)
            if failures[check.name] and not every_check:
                break
        return failures


def _row(first, cells):
    return f"{first:<56}" + "".join(f"{cell:<13}" for cell in cells).rstrip()


def judge(source, mutants, checks, *, verbose, every_check):
    """Print a row for each mutant, and return a complaint for each that got through."""
    for mutant in mutants:
        mutant.plant((source / mutant.file).read_text())
    for name, output in trial(source, None, checks).items():
        if output:
            raise Accident(f"with no bug planted, the {name} failed:\n{output}")
    names = [check.name for check in checks]
    print(_row("bug", names))
    print(_row("(none)", ["passes" for _ in names]), flush=True)
    complaints = []
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        results = pool.map(lambda it: trial(source, it, checks, every_check=every_check), mutants)
        for mutant, failures in zip(mutants, results, strict=True):
            cells = {name: "caught" if output else "missed" for name, output in failures.items()}
            print(_row(mutant.bug, [cells.get(name, "-") for name in names]), flush=True)
            if verbose:
                print(*filter(None, failures.values()), sep="\n")
            if not any(failures.values()):
                complaints.append(f"no check caught {mutant.bug!r}")
            complaints += [
                f"the {check.name} missed {mutant.bug!r}"
                for check in checks
                if check.misses_nothing and cells.get(check.name) == "missed"
            ]
    return complaints


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.programs.mutants", description=__doc__)
    parser.add_argument("--only", metavar="TEXT", help="plant the bugs so named; show the failures")
    parser.add_argument(
        "--every-check", action="store_true", help="go on after a check has caught the bug"
    )
    options = parser.parse_args(arguments)
    only, every_check = options.only, options.every_check
    if not (mutants := [mutant for mutant in MUTANTS if (only or "") in mutant.bug]):
        parser.error(f"no bug in tests/programs/mutants/bugs.py has {only!r} in its name")
    try:
        with tempfile.TemporaryDirectory(prefix="mutants-") as folder:
            # Or an edit to the source meanwhile might fail a check, and pass for a catch.
            source = Path(shutil.copytree(SOURCE, Path(folder, SOURCE.name)))
            complaints = judge(
                source, mutants, CHECKS, verbose=only is not None, every_check=every_check
            )
    except (Accident, ValueError) as error:
        sys.exit(f"FAILED: {error}")
    if complaints:
        sys.exit("FAILED: " + "; ".join(complaints))
    print(f"Caught {len(mutants)} of {len(mutants)}, in {sum(os.times()[:4]):.0f} s of CPU time.")


if __name__ == "__main__":
    main()
