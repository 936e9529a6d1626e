"""A standby's connection to its launcher: lines of JSON over a socket."""

from __future__ import annotations

import _thread
import array
import json
import os
import select
import socket
from contextlib import suppress
from typing import Any


class Connection:
    def __init__(self, descriptor: int) -> None:
        self.turn: dict[str, Any] | None = None  # The `argv` and `environ` to go on with,
        self.descriptors = array.array("i")  # and the standard output and error.
        self.socket = socket.socket(fileno=descriptor)
        self.socket.set_inheritable(False)
        self.socket.setblocking(True)
        self._unread = b""
        self._is_listening = _thread.allocate_lock()  # An import's threads may import too.
        self.plan = self._receive()

    def tell(self, what: str, **facts: object) -> None:
        with suppress(OSError):
            self.socket.sendall(json.dumps({"type": what, **facts}).encode() + b"\n")

    def listen(self, seconds: float) -> None:
        """After the plan the launcher says only one thing, which is that our turn has come."""
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        with self._is_listening:
            if not self.turn and (self._unread or poll.poll(seconds * 1000)):
                self.turn = self._receive()
                self.tell("Taken")

    def _receive(self) -> Any:
        while b"\n" not in self._unread:
            data, extras, _, _ = self.socket.recvmsg(1 << 16, socket.CMSG_SPACE(2 * 4))
            if not data:
                os._exit(1)
            self._unread += data
            for _, _, descriptors in extras:
                self.descriptors.frombytes(descriptors)
        line, _, self._unread = self._unread.partition(b"\n")
        return json.loads(line)
