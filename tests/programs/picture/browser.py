"""Headless Chromium, kept off the network."""

import base64
import contextlib
import json
import os
import shutil
import socket
import subprocess
import tempfile

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--hide-scrollbars",
    "--disable-lcd-text",
    "--remote-debugging-pipe",
]


@contextlib.contextmanager
def open_browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        raise FileNotFoundError("chromium is not on PATH: apt-get install chromium")
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []  # It refuses to start otherwise.
    ours, theirs = socket.socketpair()
    ours.settimeout(60)
    with ours, theirs, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        # Chromium reads commands from descriptor 3, and answers on 4.
        shell = ["sh", "-c", 'exec "$@" 3<&0 4<&0 </dev/null', "sh"]
        command = [*shell, program, *FLAGS, *as_root, f"--user-data-dir={profile}"]
        with subprocess.Popen(command, stdin=theirs, stderr=subprocess.DEVNULL) as process:
            theirs.close()
            try:
                yield Browser(ours)
            finally:
                process.terminate()


class Browser:
    """One tab, driven through the DevTools protocol."""

    def __init__(self, sock):
        self._sock = sock
        self._unread = b""
        self._session = {}
        self._events = []
        tab = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", **tab, flatten=True)
        self._call("Page.enable")

    def show(self, path, width=720, height=900):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self._call("Emulation.setDeviceMetricsOverride", **size)
        self._events.clear()
        self._call("Page.navigate", url=path.as_uri())
        while "Page.loadEventFired" not in self._events:
            self._receive()

    def evaluate(self, expression):
        answer = self._call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        """What each of these elements shows. A closed row shows only its summary."""
        return self.evaluate(f"[...document.querySelectorAll({selector!r})].map(e => e.innerText)")

    def box(self, selector, index=0):
        element = f"document.querySelectorAll({selector!r})[{index}]"
        return self.evaluate(f"{element}.getBoundingClientRect().toJSON()")

    def click(self, selector, index=0):
        """Press the mouse at the element's middle. Whatever is on top there gets the click."""
        element = f"document.querySelectorAll({selector!r})[{index}]"
        self.evaluate(f"{element}.scrollIntoView({{block: 'center'}})")
        box = self.box(selector, index)
        middle = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind in "mousePressed", "mouseReleased":
            self._call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **middle)

    def screenshot(self):
        return base64.b64decode(self._call("Page.captureScreenshot")["data"])

    def _call(self, method, **params):
        request = {"id": 1, "method": method, "params": params, **self._session}
        self._sock.sendall(json.dumps(request).encode() + b"\0")
        while "id" not in (message := self._receive()):
            pass
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            data = self._sock.recv(1 << 20)
            if not data:
                raise EOFError("Chromium has exited")
            self._unread += data
        data, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(data)
        self._events.append(message.get("method"))
        return message
