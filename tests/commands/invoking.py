"""Running a command inside the test's own process."""

import contextlib
import io
import os
from dataclasses import dataclass
from unittest import mock

from trio_replica_commands import run_command


@dataclass
class Result:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr


def invoke(*words, env=None):
    stdout, stderr, exit_code = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.dict(os.environ, env or {}),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        try:
            run_command(words)
        except SystemExit as exit:
            exit_code = exit.code or 0
    return Result(exit_code, stdout.getvalue(), stderr.getvalue())
