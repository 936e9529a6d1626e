import subprocess
import sys

import pytest

from tests.launcher.conftest import lab  # noqa: F401

RELEASE = "669df439447f5611f9a9e0f6d5e45c4019cb9892"


@pytest.fixture(scope="session")
def release(pytestconfig, tmp_path_factory):
    """A folder for PYTHONPATH that holds the release, installed from this repository's history."""
    folder = tmp_path_factory.mktemp("release")
    archive, installed = folder / "release.tar.gz", folder / "installed"
    git = ["git", "-C", pytestconfig.rootpath, "archive", "--prefix=release/", "-o", archive]
    if subprocess.run([*git, RELEASE]).returncode:
        pytest.fail(f"git cannot export {RELEASE}; in a shallow clone, run `git fetch --unshallow`")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", installed]
    subprocess.run([*pip, archive], check=True)
    return installed
