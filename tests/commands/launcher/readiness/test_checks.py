"""Asking an engine once."""

import socket
import ssl
from contextlib import suppress
from functools import partial

import pytest
import trio
import trustme

from tests.commands.launcher.harness import alive, clean_environ
from tests.commands.launcher.readiness.engines import Engine
from trio_replica.launching import Address
from trio_replica_commands.launcher.readiness.checks import CheckFailed, CommandCheck, PortCheck
from trio_replica_commands.launcher.readiness.http_check import HttpCheck


async def problem_of(check):
    with trio.fail_after(60):
        try:
            await check.run()
        except CheckFailed as failure:
            return str(failure)


@pytest.fixture
def ask(invoke):
    async def ask(url, options=""):
        readiness = invoke(f"--probe {url} {options} true").readiness
        return await problem_of(HttpCheck(readiness, readiness.probe))

    return ask


async def serve_bytes(nursery, answer, tls=None):
    async def reply(stream):
        if tls:
            stream = trio.SSLStream(stream, tls, server_side=True)
        with suppress(trio.BrokenResourceError):
            request = await stream.receive_some()
            await stream.send_all(answer or request)

    (listener,) = await nursery.start(partial(trio.serve_tcp, reply, 0, host="127.0.0.1"))
    return f"127.0.0.1:{listener.socket.getsockname()[1]}"


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        (b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.0 200 OK\r\n\r\n", None),
        (b"HTTP/1.1 302 Found\r\n\r\n", "status 302; a redirect is not followed"),
        (b"HTTP/1.0 503 No\r\n\r\nLoading\n  model", "status 503 (Loading model)"),
        (b"HTTP/1.1 500 No\r\ncontent-length: 99\r\n\r\ncut", "status 500 (cut)"),
        (b"HTTP/1.0 500 No\r\n\r\n" + b"x" * 200_000, f"status 500 ({'x' * 300})"),
        (b"SSH-2.0\r\n\r\n", "bad HTTP"),
        (b"HTTP/1.1 200 OK\r\nendless: " + b"x" * 200_000, "bad HTTP"),
        (b"H", "the connection closed without an answer; if it speaks TLS, use https://"),
    ],
    ids=["hints", "redirect", "loading", "cut", "long", "not HTTP", "endless", "closed"],
)
async def test_what_a_server_may_answer(nursery, ask, answer, problem):
    found = await ask(f"http://{await serve_bytes(nursery, answer)}")
    assert (found and found[: len(problem)]) == problem


async def test_a_body_is_posted_with_the_headers(nursery, ask, monkeypatch):
    engine = await Engine().start(nursery)
    engine.status = 200
    monkeypatch.setenv("KEY", "s3cret\n")
    header = "--probe-header 'Authorization: Bearer ${KEY}'"
    assert await ask(engine.url, f"""--probe-body '{{"prompt": "né"}}' {header}""") is None
    asked = engine.asked
    assert (asked.method, engine.body.decode()) == ("POST", '{"prompt": "né"}')
    assert asked.headers["content-type"] == "application/json"
    assert asked.headers["authorization"] == "Bearer s3cret"


async def test_a_post_passes_only_once_its_whole_answer_has_come(nursery, ask):
    addr = await serve_bytes(nursery, b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
    assert await ask(f"http://{addr}") is None
    assert "incomplete" in await ask(f"http://{addr}", "--probe-body {}")


@pytest.mark.parametrize(
    "answer",
    [b"HTTP/1.0 401 No\r\n\r\nbad key s3cret", b"HTTP/1.0 200 OK\r\nbad key s3cret\r\n\r\n"],
    ids=["in the body", "in a malformed head"],
)
async def test_a_token_that_the_server_repeats_is_not_shown(nursery, ask, answer):
    url = f"http://{await serve_bytes(nursery, answer)}"
    assert "s3cret" in await ask(url)
    problem = await ask(url, "--probe-header 'X-Key: s3cret'")
    assert "s3cret" not in problem and "its text is not shown" in problem


async def test_a_private_certificate_is_explained_and_can_be_trusted(nursery, ask, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    certificate = authority.issue_cert("engine.example")
    certificate.configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "own.pem")
    url = "https://" + await serve_bytes(nursery, b"HTTP/1.0 200 OK\r\n\r\n", tls)
    named = "--probe-header 'Host: engine.example:8000'"

    assert "give --probe-ca FILE" in await ask(url)
    assert "--probe-header 'Host: NAME'" in await ask(url, "--probe-ca ca.pem")
    assert await ask(url, f"--probe-ca ca.pem {named}") is None
    assert await ask(url, f"--probe-ca own.pem {named}") is None


async def test_https_to_a_plain_server_says_so(nursery, ask):
    addr = await serve_bytes(nursery, b"HTTP/1.0 400 Bad\r\n\r\n")
    assert "if it speaks plain HTTP, use http://" in await ask(f"https://{addr}")


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        ("echo fine", None),
        ("echo one; echo no GPU >&2; exit 3", "exit code 3 (no GPU)"),
        ("kill -SEGV $$", "killed by SIGSEGV"),
        ("sleep 600 & exit 0", None),
    ],
)
async def test_a_command(command, problem):
    assert await problem_of(CommandCheck(command, clean_environ())) == problem


async def test_a_command_that_is_cut_short_leaves_nothing(tmp_path):
    pid = tmp_path / "pid"
    check = CommandCheck(f"sleep 600 & echo $! > {pid}; wait", clean_environ())
    async with trio.open_nursery() as nursery:
        nursery.start_soon(check.run)
        while not (pid.exists() and pid.read_text()):  # noqa: ASYNC110
            await trio.sleep(0.01)
        nursery.cancel_scope.cancel()
    assert not alive(int(pid.read_text()))


async def test_a_port_that_is_open_only_at_another_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        here, elsewhere = Address("127.0.0.1", port), Address("127.0.0.2", port)
        assert await problem_of(PortCheck(here, is_here=True)) is None
        problem = await problem_of(PortCheck(elsewhere, is_here=True))
        assert "open only at 127.0.0.1, so have the worker listen at {node_addr}" in problem
        assert "firewall" in await problem_of(PortCheck(elsewhere, is_here=False))
