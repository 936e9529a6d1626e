import subprocess
import sys
from importlib.metadata import version

from tests.commands.invoking import invoke


def test_help_lists_the_commands_without_importing_them():
    result = subprocess.run(
        [sys.executable, "-v", "-m", "trio_replica", "--help"], capture_output=True, text=True
    )
    assert result.returncode == 0
    assert "import 'trio_replica_commands'" in result.stderr
    assert "import 'trio_replica_commands." not in result.stderr
    for name in "demo", "run", "status", "engine":
        assert f"\n  {name} " in result.stdout


def test_version():
    assert invoke("--version").stdout == f"trio-replica {version('trio-replica')}\n"


def test_a_helper_module_is_not_a_command():
    result = invoke("demo_rank")
    assert result.exit_code == 2
    assert "No such command" in result.stderr


def test_a_misspelt_command_gets_a_suggestion():
    assert "Did you mean status?" in invoke("staus").stderr


def test_no_command_shows_the_help_and_is_no_success():
    result = invoke()
    assert result.exit_code == 2
    assert "\n  run " in result.stderr
