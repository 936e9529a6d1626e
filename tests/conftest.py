import compileall
import os
import signal
import tempfile

import pytest


def pytest_addoption(parser):
    parser.addoption("--cluster", action="store_true", help="also run the tests marked cluster")
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--rewrite-transcripts", action="store_true", help="record them afresh")


def pytest_configure(config):
    # A script's background jobs inherit these as ignored, and so would every process that we test.
    for number, usual in (
        (signal.SIGINT, signal.default_int_handler),
        (signal.SIGQUIT, signal.SIG_DFL),
    ):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, usual)
    # Hundreds of child processes import the package, and may be told not to cache its bytecode.
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(config.rootpath / "src", quiet=1)


@pytest.fixture(scope="session", autouse=True)
def _temporary_folder_for_subprocesses():
    """A launcher that gets SIGKILL, as many do here, cannot remove its temporary folder."""
    # pytest's own folders have paths that are too long for Unix sockets, and are private.
    with (
        tempfile.TemporaryDirectory(prefix="tests-", ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        os.chmod(folder, 0o1777)
        patch.setenv("TMPDIR", folder)
        yield


@pytest.fixture(scope="session", autouse=True)
def _a_secret_of_our_own(tmp_path_factory):
    """The default secret is made on first use, and must not land in the user's real home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.delenv("TRIO_REPLICA_SECRET", raising=False)
        patch.delenv("TRIO_REPLICA_NO_SECRET", raising=False)
        yield


def pytest_collection_modifyitems(config, items):
    reasons = {
        "cluster": "needs root and cluster software: see .ci/run, pass --cluster",
        "slow": "takes long: pass --slow",
    }
    for marker, reason in reasons.items():
        if not config.getoption(f"--{marker}"):
            for item in items:
                if item.get_closest_marker(marker):
                    item.add_marker(pytest.mark.skip(reason=reason))
    for item in items:
        if missing := _missing_variables(item):
            item.add_marker(pytest.mark.skip(reason=f"set {' and '.join(missing)}: see its file"))


def _missing_variables(item):
    names = [name for mark in item.iter_markers("needs_variables") for name in mark.args]
    return [name for name in names if not os.environ.get(name)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    must_run = item.get_closest_marker("cluster") and item.config.getoption("--cluster")
    if report.skipped and must_run and not _missing_variables(item):
        report.outcome = "failed"
        report.longrepr = f"a cluster test may not be skipped under --cluster: {report.longrepr}"
    return report
