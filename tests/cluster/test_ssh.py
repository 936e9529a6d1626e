"""The manual's script for bare machines, with real ssh between hosts in network namespaces."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.cluster.lines import block_with
from tests.cluster.namespaces import HANG_SECONDS
from tests.cluster.stand_ins import DEPLOY, path_with_stand_ins
from tests.commands.launcher.harness import alive
from tests.docs import pages

pytestmark = pytest.mark.cluster

RECIPE = (DEPLOY / "over-ssh.sh").read_text()
EXEC = "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"
SSHD = 'mount -t tmpfs none /run && mkdir /run/sshd && exec /usr/sbin/sshd -D -f "$1" -E "$2"'

# It prints more as it saves than any buffer on the way to a dead connection could hold.
TRAIN = """
import json, os, pathlib, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
said = {"what": "up", "pid": os.getpid(), "rank": os.environ["RANK"], "argv": sys.argv[1:]}
os.write(1, json.dumps(said).encode() + b"\\n")
if not sys.argv[1:]:
    signal.sigwait([signal.SIGTERM])
    print(("x" * 999 + "\\n") * 8000)
    pathlib.Path("saved-" + os.environ["RANK"]).touch()
"""


def wait_until(condition):
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Site:
    """Two nodes that run sshd, and a desk from which to start jobs. They share one folder."""

    def __init__(self, network, folder):
        self.nodes = network.add_hosts(2)
        self.desk = network.add_host("desk")
        self.folder = folder / "my job"
        self.folder.mkdir()
        (self.folder / "over-ssh.sh").write_text(RECIPE)
        (self.folder / "train.py").write_text(TRAIN)
        self._path = path_with_stand_ins(folder)
        self._configure_ssh(folder)
        for node in self.nodes:
            log = folder / f"sshd-{node.name}"
            log.touch()
            node.python("-c", EXEC, "sh", "-c", SSHD, "sh", folder / "sshd_config", log)
            wait_until(lambda log=log: "Server listening" in log.read_text())

    def _configure_ssh(self, folder):
        for key in "host_key", "user_key":
            keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key]
            subprocess.run(keygen, check=True)
        (folder / "known_hosts").write_text("* " + (folder / "host_key.pub").read_text())
        python_path = os.pathsep.join(filter(None, sys.path))
        (folder / "sshd_config").write_text(f"""
            HostKey {folder}/host_key
            AuthorizedKeysFile {folder}/user_key.pub
            AuthenticationMethods publickey
            StrictModes no
            PidFile none
            Subsystem sftp internal-sftp -d {folder}
            SetEnv "PATH={self._path}" "HOME={folder}" "PYTHONPATH={python_path}"
        """)
        (folder / "ssh_config").write_text(f"""
            IdentityFile {folder}/user_key
            IdentityAgent none
            UserKnownHostsFile {folder}/known_hosts
        """)
        for name in "ssh", "scp":
            script = f'#!/bin/sh\nexec /usr/bin/{name} -F {folder}/ssh_config "$@"\n'
            (folder / name).write_text(script)
            (folder / name).chmod(0o755)

    def start(self, *args, patience=600):
        """Return the script's process, and what each child said as it started."""
        output = self.folder / "output"
        output.touch()
        env = [f"PATH={self._path}", f"PATIENCE={patience}", f"TMPDIR={self.folder}"]
        script = self.desk.python(
            *("-c", EXEC, "env", "--default-signal", "-C", self.folder, *env),
            *("sh", "-c", 'exec bash over-ssh.sh "$@" >output', "sh"),
            *("node0", "node1", "--", "train.py", *args),
        )

        def said():
            return [line for line in output.read_text().splitlines() if line.endswith("]}")]

        wait_until(lambda: len(said()) == 2)
        return script, [json.loads(line) for line in said()]

    def check_that_the_job_saves_and_ends(self, children):
        wait_until(lambda: not any(alive(child["pid"]) for child in children))
        assert {path.name for path in self.folder.glob("saved-*")} == {"saved-0", "saved-1"}
        for node in self.nodes:
            log = self.folder / f"trio-replica.{node.name}.log"
            wait_until(lambda log=log: "first failure" in log.read_text())
            assert "the launcher got SIGTERM" in log.read_text()
            wait_until(lambda node=node: not any("trio_replica" in c for c in commands_on(node)))


def pids_on(host):
    return list(map(int, subprocess.check_output(["ip", "netns", "pids", host.id]).split()))


def command_of(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def commands_on(host):
    return [command_of(pid) for pid in pids_on(host)]


@pytest.fixture
def site(network, tmp_path):
    site = Site(network, tmp_path)
    yield site
    for node in site.nodes:  # Each session has left the group of the sshd that we started.
        for pid in pids_on(node):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def test_a_job_runs_to_its_end_with_its_arguments_whole(site):
    arguments = ["two words", "it's $HOME", ""]
    script, children = site.start(*arguments)
    assert script.wait() == 0
    assert sorted(child["rank"] for child in children) == ["0", "1"]
    assert [child["argv"] for child in children] == [arguments] * 2


def test_a_killed_client_ends_the_job(site):
    script, children = site.start()
    (client,) = (pid for pid in pids_on(site.desk) if "\0node1\0on_node" in command_of(pid))
    os.kill(client, signal.SIGKILL)
    site.check_that_the_job_saves_and_ends(children)
    assert script.wait() != 0


def test_ctrl_c_waits_for_the_nodes_to_stop(site):
    script, children = site.start()
    os.killpg(script.pid, signal.SIGINT)
    assert script.wait() == -signal.SIGINT
    assert not any(alive(child["pid"]) for child in children)
    site.check_that_the_job_saves_and_ends(children)


def test_a_killed_script_ends_the_job(site):
    script, children = site.start()
    os.kill(script.pid, signal.SIGKILL)
    script.wait()
    site.check_that_the_job_saves_and_ends(children)


def test_a_silently_cut_connection_ends_the_job(site, network):
    script, children = site.start(patience=3)
    network.unplug(site.desk)
    site.check_that_the_job_saves_and_ends(children)
    assert script.wait() == 255


def test_the_manuals_line_copies_the_secret(site, tmp_path):
    secret, home = Path(".config/trio-replica/secret"), tmp_path / "home-at-the-desk"
    (home / secret).parent.mkdir(parents=True)
    (home / secret).touch(0o600)
    (home / secret).write_text("ours")
    line = block_with(pages.ROOT / "docs/library/security.md", "scp")
    env = {"HOME": str(home), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run(site.desk.command("sh", "-c", line), env=env, check=True, timeout=HANG_SECONDS)
    assert (tmp_path / secret).read_text() == "ours"  # That is the nodes' home.
    assert (tmp_path / secret).stat().st_mode & 0o777 == 0o600
