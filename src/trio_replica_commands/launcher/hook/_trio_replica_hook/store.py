"""Hosts PyTorch's store for the launcher, under the children's Python. See `launcher/store.py`.

Standard input is a Unix socket to the launcher, which sends one byte at a time. With a listening
socket attached, it asks for a new store on that. With none, it asks that the store be closed.
Each line that we send back is `found`, `absent`, `idle`, or the error with which we end.
"""

import array
import importlib.util
import os
import re
import resource
import runpy
import socket
from contextlib import suppress


def has_a_fit_pytorch() -> bool:
    """Answer without the import, since the children's start waits for this."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    facts = runpy.run_path(os.path.join(os.path.dirname(spec.origin), "version.py"))
    release = [int(number) for number in re.findall("[0-9]+", facts["__version__"])[:2]]
    return release >= [2, 1]  # An older store cannot take over a socket.


def host(launcher: socket.socket) -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # Each RANK takes one or more.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    tcp_store = importlib.import_module("torch.distributed").TCPStore
    launcher.sendall(b"idle\n")
    stores: list[object] = []
    while True:
        request, attached, _, _ = launcher.recvmsg(1, socket.CMSG_SPACE(4))
        if not request:
            return
        if not attached:
            stores.clear()  # This returns once the server has closed its port and its clients.
            launcher.sendall(b"idle\n")
            continue
        listener = socket.socket(fileno=array.array("i", attached[0][2])[0])
        port = listener.getsockname()[1]
        options = {"is_master": True, "master_listen_fd": listener.detach()}
        stores.append(tcp_store("127.0.0.1", port, **options))


def main() -> None:
    launcher = socket.socket(fileno=0)
    launcher.setblocking(True)
    try:
        if has_a_fit_pytorch():
            launcher.sendall(b"found\n")
            host(launcher)
        else:
            launcher.sendall(b"absent\n")
    except Exception as error:
        text = " ".join(f"{type(error).__name__}: {error}".split())
        launcher.sendall(text.encode("ascii", "backslashreplace") + b"\n")


if __name__ == "__main__":
    main()
