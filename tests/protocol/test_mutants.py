"""The command's own verdicts. Planting every bug takes too long for this suite."""

import pytest

from tests.programs.mutants import __main__ as mutants
from tests.programs.mutants.__main__ import SOURCE, Check
from tests.programs.mutants.bugs import MUTANTS, Mutant

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant.bug)
def test_every_bug_can_still_be_planted(mutant):
    compile(mutant.plant((SOURCE / mutant.file).read_text()), mutant.file, "exec")


def test_every_bug_names_a_check_that_exists():
    names = {name for check in mutants.CHECKS for name in (check.name, *check.parts)}
    assert {mutant.caught_by for mutant in MUTANTS} <= names


def test_a_bug_that_its_usual_search_misses_gets_the_others():
    [mutant] = [mutant for mutant in MUTANTS if "with a seat empty" in mutant.bug]
    failures = mutants.trial(SOURCE, mutant._replace(caught_by="late leader"), mutants.CHECKS)
    assert list(failures) == ["search"]
    assert "FAILED search 'assembly'" in failures["search"]


def test_a_stale_patch_fails_the_command(monkeypatch):
    monkeypatch.setattr(mutants, "MUTANTS", [Mutant("stale", "_errors.py", "no such text", "")])
    with pytest.raises(SystemExit, match="'stale' no longer applies"):
        mutants.main([])


@pytest.mark.parametrize(
    ("check", "complaint"),
    [
        (Check("blind check", "keyword", "FAILED"), "no check caught 'teardown waits"),
        (Check("strict check", "no_such_module", "No module"), "with no bug planted"),
        (Check("faulty check", "no_such_module", "FAILED"), "faulty check broke down"),
    ],
    ids=["survivor", "unmutated", "accident"],
)
def test_a_useless_check_fails_the_command(monkeypatch, check, complaint):
    monkeypatch.setattr(mutants, "CHECKS", [check])
    with pytest.raises(SystemExit, match=complaint):
        mutants.main(["--only", "teardown waits"])


def test_a_bug_that_the_search_misses_fails_the_command(monkeypatch):
    search = mutants.CHECKS[0]
    blind = search._replace(command="keyword")
    other = Check("other check", "tests.programs.search --only assembly", search.sign_of_a_catch)
    monkeypatch.setattr(mutants, "CHECKS", [blind, other])
    with pytest.raises(SystemExit, match=r"^FAILED: the search missed 'the leader assembles[^;]*$"):
        mutants.main(["--only", "with a seat empty"])
