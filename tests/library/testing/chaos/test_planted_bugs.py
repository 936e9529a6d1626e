"""The bugs of `python -m tests.programs.planted` still fit the example launchers."""

import pytest

from tests.programs.planted.bugs import BUGS
from tests.programs.planted.judging import SPARES, failure_of

each_bug = pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.name)


@each_bug
def test_a_bug_applies_and_compiles(bug):
    assert callable(bug.plant().main)


@pytest.mark.parametrize("old", ["no such text", "import "], ids=["missing", "repeated"])
def test_a_replacement_must_match_exactly_once(old):
    with pytest.raises(ValueError, match="no longer applies"):
        BUGS[0]._replace(replacements=[(old, "")]).plant()


@pytest.mark.slow
@each_bug
@pytest.mark.parametrize("spares", SPARES)
def test_a_bug_needs_a_fault_to_show(bug, spares, monkeypatch):
    monkeypatch.setattr(f"test_{bug.launcher}.FAULTS", [])
    assert failure_of(bug.launcher, 0, spares, bug=bug) is None
