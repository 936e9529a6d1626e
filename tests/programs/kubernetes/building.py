"""The guest's two disks: a system that is built once, and the code that is copied for each run."""

import compileall
import hashlib
import io
import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path
from py_compile import PycInvalidationMode

REPOSITORY = Path(__file__).parents[3]
INSIDE = Path(__file__).with_name("inside")
TOOLS = "qemu-system-x86_64", "qemu-img", "mmdebstrap", "mke2fs", "micromamba", "openssl", "gcc"

DEBIAN = (
    "linux-image-cloud-amd64,kmod,containerd,runc,containernetworking-plugins,iptables,iproute2,"
    "conntrack,procps,curl,util-linux,mount,python3,hostname"
)
PYTHON = "3.11"  # Debian 12's
KUBERNETES = "1.34.3"
SERVERS = "etcd", "kube-apiserver", "kube-controller-manager", "kube-proxy", "kubelet"
PODS_IMAGE = "localhost/stand-in:test"

# All else that the guest does is on the second disk, so changing it needs no new system.
FIRST_PROCESS = """#!/bin/sh
export PATH=/usr/sbin:/usr/bin
mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev
modprobe -a virtio_pci virtio_blk && mount /dev/vda /opt/run && exec bash /opt/run/init.sh
"""
# A pod's sandbox only has to wait, and to go when it is told to.
PAUSE = """
#include <signal.h>
#include <unistd.h>
static void leave(int number) { _exit(0); }
int main(void) { signal(SIGTERM, leave); for (;;) pause(); }
"""
COMMAND = """#!/usr/bin/python3
import sys
from trio_replica_commands import main
sys.exit(main())
"""
SGLANG = """import os, sys
os.execvp("trio-replica", ["trio-replica", "engine", "-m", "sglang.launch_server", *sys.argv[1:]])
"""


def run(*words, **options):
    subprocess.run([str(word) for word in words], check=True, timeout=1800, **options)


def once(path, make):
    """Have `make` fill `path`, unless it has done so before. Interrupted work is done again."""
    mark = path.with_name(f"{path.name}.done")
    if not (mark.exists() and path.exists()):
        print(f"building {path}", flush=True)
        shutil.rmtree(path, ignore_errors=True)
        make(path)
        mark.touch()
    return path


def build_system(cache):
    """Return a folder with `kernel` and `disk`."""

    def make(folder):
        if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
            sys.exit(f"Install {', '.join(missing)} first; see --help.")
        conda = once(cache / "conda", from_conda(f"kubernetes-server={KUBERNETES}", "etcd"))
        dns = once(cache / "conda-dns", from_conda("coredns"))
        root = once(cache / "rootfs", from_debian)

        for name in "kubernetes", "run":
            (root / "opt" / name).mkdir(exist_ok=True)
        for program in [conda / "bin" / name for name in SERVERS] + [dns / "bin" / "coredns"]:
            shutil.copy(program, root / "opt" / "kubernetes")
        write_program(root / "opt" / "init", FIRST_PROCESS)
        folder.mkdir()
        shutil.copy(max(root.glob("boot/vmlinuz-*")), folder / "kernel")
        make_disk(root, folder / "disk", 6 * 2**30)

    cache.mkdir(parents=True, exist_ok=True)
    return once(cache / "system", make)


def from_conda(*packages):
    return lambda path: run(
        "micromamba", "create", "-y", "-p", path, "-c", "conda-forge", *packages
    )


def from_debian(path):
    unread = [f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "locale", "man")]
    run("mmdebstrap", "--variant=apt", f"--include={DEBIAN}", *unread, "bookworm", path)


def build_code(cache, folder):
    """Return a disk with this checkout's code, scripts and images, and the API's certificate."""
    root = folder / "code"
    shutil.copytree(INSIDE, root)
    install_project(cache, root / "local")
    write_images(root)
    run(
        *shlex.split("openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"),
        *shlex.split("-subj /CN=guest -days 2 -addext subjectAltName=IP:127.0.0.1,IP:10.200.0.1"),
        *("-keyout", root / "tls.key", "-out", root / "tls.crt"),
        capture_output=True,
    )
    make_disk(root, folder / "code.disk", 256 * 2**20)
    return folder / "code.disk", root / "tls.crt"


def install_project(cache, local):
    """Fill the folder that pods see as /usr/local."""
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    needs = project["dependencies"]

    def download(path):
        for_the_guest = f"--python-version={PYTHON}", "--only-binary=:all:"
        run(sys.executable, "-m", "pip", "install", "-q", *for_the_guest, "--target", path, *needs)

    digest = hashlib.sha256(repr(needs).encode()).hexdigest()[:8]
    packages = local / "lib" / f"python{PYTHON}" / "dist-packages"
    for source in once(cache / f"python-{digest}", download), REPOSITORY / "src":
        unwanted = shutil.ignore_patterns("__pycache__", "_tests")
        shutil.copytree(source, packages, ignore=unwanted, dirs_exist_ok=True)
    metadata = f"Metadata-Version: 2.1\nName: trio-replica\nVersion: {project['version']}\n"
    write(packages / f"trio_replica-{project['version']}.dist-info" / "METADATA", metadata)
    write(packages / "sglang" / "launch_server.py", SGLANG)
    write_program(local / "bin" / "trio-replica", COMMAND)
    (local / "bin" / "vllm").symlink_to("trio-replica")  # as in the Dockerfile
    # Compiling in the guest is some twenty times slower.
    compileall.compile_dir(packages, quiet=1, invalidation_mode=PycInvalidationMode.UNCHECKED_HASH)


def write_images(root):
    """Hashing an image is slow under emulation, so the pods' is bare, and /usr is mounted in it."""
    pause, bare = root.with_name("pause"), root.with_name("bare")
    pause.mkdir()
    run("gcc", "-static", "-Os", "-xc", "-", "-o", pause / "pause", input=PAUSE.encode())
    write_image(root / "pause.tar", "localhost/pause:test", pause, {"Entrypoint": ["/pause"]})

    write(bare / "etc" / "passwd", "root:x:0:0::/root:/bin/sh\n")
    for name in "root", "tmp":
        (bare / name).mkdir()
    for name in "bin", "lib", "lib64":
        (bare / name).symlink_to(f"usr/{name}")
    settings = {"Env": ["PATH=/usr/local/bin:/usr/bin"], "WorkingDir": "/app"}
    write_image(root / "stand-in.tar", PODS_IMAGE, bare, settings)


def write_image(path, tag, folder, settings):
    """Write an image of one layer, as `docker save` would."""
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as archive:
        archive.add(folder, ".")
    digest = hashlib.sha256(layer.getvalue()).hexdigest()
    layers = {"type": "layers", "diff_ids": [f"sha256:{digest}"]}
    config = {"architecture": "amd64", "os": "linux", "config": settings, "rootfs": layers}
    index = [{"Config": "config.json", "RepoTags": [tag], "Layers": ["layer.tar"]}]
    members = {
        "layer.tar": layer.getvalue(),
        "config.json": json.dumps(config).encode(),
        "manifest.json": json.dumps(index).encode(),
    }
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def make_disk(folder, path, size):
    path.touch()
    os.truncate(path, size)
    run("mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", "-d", folder, path)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_program(path, text):
    write(path, text)
    os.chmod(path, 0o755)
