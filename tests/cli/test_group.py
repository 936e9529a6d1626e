import subprocess
import sys
from importlib.metadata import version

import click
import pytest
from click.testing import CliRunner

from trio_replica._cli import main


def test_help_lists_the_commands_without_importing_them():
    result = subprocess.run(
        [sys.executable, "-v", "-m", "trio_replica", "--help"], capture_output=True, text=True
    )
    assert result.returncode == 0
    assert "import 'trio_replica._cli'" in result.stderr
    assert "import 'trio_replica._cli." not in result.stderr
    for name in "demo", "run", "status", "engine":
        assert f"\n  {name} " in result.stdout


def test_version():
    output = CliRunner().invoke(main, ["--version"]).output
    assert output == f"trio-replica {version('trio-replica')}\n"


def test_a_helper_module_is_not_a_command():
    result = CliRunner().invoke(main, ["_demo_rank"])
    assert result.exit_code == 2
    assert "No such command" in result.output


@pytest.mark.parametrize("name", ["run", "engine"])
def test_help_shows_every_option_under_a_heading(name):
    command = main.get_command(None, name)
    text = CliRunner().invoke(main, [name, "--help"]).output
    shown = [p for p in command.params if isinstance(p, click.Option) and not p.hidden]
    assert all(flag in text for param in shown for flag in param.opts)
    assert all(f"\n{title}:\n" in text for title in command._sections.values())
    assert "\nOptions:\n" not in text
