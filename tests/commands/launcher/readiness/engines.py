"""Things to probe."""

import trio

from tests.commands.launcher.harness import python
from trio_replica_commands import http


class Engine:
    """The HTTP side of an engine, which the test controls. It is no child of the launcher."""

    status = 503
    text = ""

    async def start(self, nursery, tls=None):
        (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
        self.port = listener.socket.getsockname()[1]
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.port}/health"
        if tls:
            listener = trio.SSLListener(listener, tls, https_compatible=True)
        await nursery.start(http.serve, [listener], self.answer)
        return self

    async def answer(self, exchange):
        self.asked, self.path, self.body = exchange, exchange.path, exchange.take_body()
        await exchange.respond(self.status, self.text)


def server(port, host="127.0.0.1", before="pass"):
    """A child that answers any GET with 200. It shares its port if it can, as vLLM does."""
    return python(f"""
import os, socket, time
print("up", os.getpid())
{before}
listener = socket.create_server(("{host}", {port}), reuse_port=True)
print("listening")
while True:
    with listener.accept()[0] as client:
        if client.recv(9999):
            client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n")
""")


def once_there_is(path):
    return f"while not os.path.exists('{path}'): time.sleep(0.01)"
