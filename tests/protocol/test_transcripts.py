"""Each scenario gives the recorded messages at the recorded times, whatever trio's task order."""

from pathlib import Path

import pytest

from tests.protocol.transcripts_runner import replay

FOLDER = Path(__file__).parent / "transcripts"
TRANSCRIPTS = sorted(FOLDER.glob("*.txt"))


@pytest.mark.parametrize("path", TRANSCRIPTS, ids=lambda path: path.stem)
def test_transcript(path, request):
    if request.config.getoption("--rewrite-transcripts"):
        path.write_text(replay(path.read_text()))
    recorded = path.read_text()
    for seed in range(3):
        assert replay(recorded, seed=seed) == recorded, "if intended: pytest --rewrite-transcripts"


def test_the_index_lists_every_transcript():
    index = (FOLDER / "README.md").read_text()
    assert TRANSCRIPTS
    assert [path.name for path in TRANSCRIPTS if f"]({path.name})" not in index] == []


def test_a_replay_ignores_the_recorded_output():
    recorded = (FOLDER / "crash.txt").read_text()
    tampered = recorded.replace('"kind":"disconnected"', '"kind":"left"')
    assert tampered != recorded
    assert replay(tampered) == recorded
