"""Mistakes that people make in launchers, as edits to the examples in docs/examples.

Each needs a fault to show. They are chosen for being realistic, and not for being found: do not
fit a bug to chaos, or add a check to an example's test for the sake of one bug.
"""

import types
from pathlib import Path
from typing import NamedTuple

EXAMPLES = Path(__file__).parents[3] / "docs" / "examples"


class Bug(NamedTuple):
    name: str
    launcher: str  # the name of a module in EXAMPLES
    what_goes_wrong: str
    replacements: list[tuple[str, str]]  # Each old text must occur exactly once.

    def plant(self):
        """Return a new module, which is the launcher with this bug."""
        source = (EXAMPLES / f"{self.launcher}.py").read_text()
        for old, new in self.replacements:
            count = source.count(old)
            if count != 1:
                raise ValueError(
                    f"the bug {self.name} no longer applies: {self.launcher}.py has {old!r} "
                    f"{count} times. Update it in tests/programs/planted/bugs.py"
                )
            source = source.replace(old, new)
        module = types.ModuleType(self.launcher)
        exec(compile(source, f"<{self.launcher}.py with {self.name}>", "exec"), vars(module))
        return module


_RUN_REPLICA = (
    "            await run_replica(partial(serve, command, reloads), max_restarts=3, stop=stop)\n"
)

BUGS = [
    Bug(
        "leaked-child",
        "launcher",
        "The engine lasts as long as the launcher, so a restart starts a second one beside it.",
        [
            ("import os\n", "import contextlib\nimport os\n"),
            (
                "        async with trio.open_nursery() as nursery:\n",
                "        children = contextlib.AsyncExitStack()\n"
                "        async with trio.open_nursery() as nursery, children:\n",
            ),
            ("partial(serve, command,", "partial(serve, children, command,"),
            ("def serve(command,", "def serve(children, command,"),
            (
                "    async with open_child(command, env=env, stdout=PIPE) as engine, ",
                "    child = open_child(command, env=env, stdout=PIPE)\n"
                "    engine = await children.enter_async_context(child)\n"
                "    async with ",
            ),
        ],
    ),
    Bug(
        "forgotten-stop",
        "launcher",
        "SIGTERM goes to the latest replica, which between attempts is one that has ended.",
        [
            (
                "            nursery.start_soon(on_signals, signals, "
                "{SIGTERM: stop.set, SIGHUP: reloads.release})\n",
                "            actions = {SIGTERM: stop.set, SIGHUP: reloads.release}\n"
                "            nursery.start_soon(on_signals, signals, actions)\n",
            ),
            (
                _RUN_REPLICA,
                "            async def attempt(replica):\n"
                "                actions[SIGTERM] = replica.request_stop\n"
                "                await serve(command, reloads, replica)\n"
                "            await run_replica(attempt, max_restarts=3, stop=stop)\n",
            ),
        ],
    ),
    Bug(
        "ignored-kill",
        "launcher",
        "Only a positive exit code counts as a failure, so nobody notices a killed engine.",
        [("elif code != 0 or not draining.is_set():", "elif code > 0:")],
    ),
    Bug(
        "shutdown-on-crash",
        "launcher",
        "Cleanup calls shutdown(), so an engine's crash ends the job as if it were done.",
        [
            (
                "        code = await engine.wait()\n",
                "        try:\n"
                "            code = await engine.wait()\n"
                "        finally:\n"
                '            replica.shutdown("the engine has gone")\n',
            )
        ],
    ),
    Bug(
        "held-port",
        "launcher",
        "Each attempt starts a metrics server that outlives it, so the next finds the port taken.",
        [
            (
                _RUN_REPLICA,
                "            async def metrics(stream):\n"
                '                await stream.send_all(b"up 1\\n")\n'
                "            async def attempt(replica):\n"
                "                await nursery.start(trio.serve_tcp, metrics, 9100)\n"
                "                await serve(command, reloads, replica)\n"
                "            await run_replica(attempt, max_restarts=3, stop=stop)\n",
            )
        ],
    ),
    Bug(
        "stale-channel",
        "launcher",
        "The channel for progress is opened once, so later attempts use that of an ended replica.",
        [
            ("partial(serve, command,", "partial(serve, {}, command,"),
            ("def serve(command,", "def serve(channels, command,"),
            (
                'progress, commands = replica.channel("progress"), replica.channel("commands")\n',
                'progress = channels.setdefault("progress", replica.channel("progress"))\n'
                '    commands = replica.channel("commands")\n',
            ),
        ],
    ),
    Bug(
        "shielded-goodbye",
        "http_launcher",
        "A worker's cleanup signs off with the leader, shielded and with no timeout, so it "
        "hangs if the leader is what was lost.",
        [
            (
                "            finally:\n                self.replica = None\n",
                "            finally:\n"
                "                self.replica = None\n"
                "                if not replica.is_leader:\n"
                "                    with trio.CancelScope(shield=True):\n"
                "                        await sign_off(replica)\n",
            ),
            (
                "async def load_shard(",
                "async def sign_off(replica):\n"
                '    request = f"DELETE /ranks/{replica.rank} HTTP/1.0\\r\\n\\r\\n"\n'
                "    try:\n"
                "        stream = await trio.open_tcp_stream(replica.leader_host, 8000)\n"
                "        async with stream:\n"
                "            await stream.send_all(request.encode())\n"
                "            await stream.receive_some()\n"
                "    except (OSError, trio.BrokenResourceError):\n"
                "        pass\n"
                "async def load_shard(",
            ),
        ],
    ),
    Bug(
        "torn-checkpoint",
        "http_launcher",
        "The state is written in place, so a leader that dies in mid-write leaves half a file.",
        [
            ("import sys\n", "import sys\nimport time\n"),
            ('with temporary.open("w") as file:', 'with state_file.open("w") as file:'),
            (
                '        json.dump({"serial": serial}, file)\n',
                '        text = json.dumps({"serial": serial})\n'
                "        file.write(text[:6])\n"
                "        time.sleep(0.5)  # The disk is slow.\n"
                "        file.write(text[6:])\n",
            ),
            ("    temporary.replace(state_file)\n", ""),
        ],
    ),
    Bug(
        "unbalanced-outages",
        "http_launcher",
        "Every failure counts as an outage and every recovery ends one, so after a second "
        "failure during a restart the node answers 503 for good.",
        [
            ("run_replica(service.attempt,", "run_replica(service.counted_attempt,"),
            (
                "        self.in_flight = 0\n",
                "        self.in_flight = 0\n"
                "        self.outages = 0\n"
                "    async def counted_attempt(self, replica):\n"
                "        try:\n"
                "            await self.attempt(replica)\n"
                "        finally:\n"
                "            self.outages += 1\n",
            ),
            (
                "            self.replica = replica\n",
                "            self.replica = replica\n"
                "            self.outages = max(0, self.outages - 1)\n",
            ),
            ("if replica is None:", "if replica is None or self.outages:"),
        ],
    ),
    Bug(
        "stale-lock",
        "http_launcher",
        "A lock file guards against two launchers on a host, so one that was killed keeps its "
        "replacement from starting.",
        [
            ("import sys\n", "import socket\nimport sys\n"),
            (
                "async def main(corpus, state_file, bind):\n",
                "async def main(corpus, state_file, bind):\n"
                '    lock = Path(f"{state_file}.{socket.gethostname()}.lock")\n'
                '    lock.open("x").close()\n'
                "    try:\n"
                "        await locked_main(corpus, state_file, bind)\n"
                "    finally:\n"
                "        lock.unlink()\n"
                "async def locked_main(corpus, state_file, bind):\n",
            ),
        ],
    ),
    Bug(
        "abandoned-request",
        "http_launcher",
        "A request's work runs in the attempt's nursery, so if a loss cancels the work, the "
        "handler waits for ever.",
        [
            (
                "            self.replica = replica\n",
                "            self.replica, self.nursery = replica, nursery\n",
            ),
            (
                "        try:\n"
                '            parts = await replica.channel("count")'
                ".ask(word, to=range(replica.nnodes))\n",
                "        parts, done = {}, trio.Event()\n"
                "        async def work():\n"
                '            channel = replica.channel("count")\n'
                "            parts.update(await channel.ask(word, to=range(replica.nnodes)))\n"
                "            done.set()\n"
                "        try:\n"
                "            self.nursery.start_soon(work)\n"
                "            await done.wait()\n",
            ),
        ],
    ),
    Bug(
        "cached-rank",
        "http_launcher",
        "The shard stays loaded to make restarts quick, so a node that returns under another "
        "rank answers from the wrong one.",
        [
            (
                "        self.in_flight = 0\n",
                "        self.in_flight = 0\n        self.shard = None\n",
            ),
            (
                "        shard = await load_shard(self.corpus, replica.rank, replica.nnodes)\n",
                "        if self.shard is None:\n"
                "            self.shard = await load_shard(\n"
                "                self.corpus, replica.rank, replica.nnodes\n"
                "            )\n"
                "        shard = self.shard\n",
            ),
        ],
    ),
    Bug(
        "blocking-lookup",
        "launcher",
        "A worker resolves the leader's name for its engine on the event loop, so slow DNS stops "
        "its heartbeats, and one failure uses up every restart.",
        [
            ("import sys\n", "import socket\nimport sys\n"),
            ("import open_child,", "import Rendezvous, open_child,"),
            (
                "    env = os.environ | ",
                "    master = replica.address\n"
                "    if not replica.is_leader:\n"
                "        master = socket.gethostbyname(Rendezvous.from_env().host)\n"
                "    env = os.environ | ",
            ),
            ('"MASTER_ADDR": replica.leader_host', '"MASTER_ADDR": master'),
        ],
    ),
    Bug(
        "skipped-broadcast",
        "launcher",
        "Each process agrees on the engines' port only once, so a replacement waits in a "
        "broadcast that the survivors skip, and never starts its engine.",
        [
            ("partial(serve, command,", "partial(serve, {}, command,"),
            ("def serve(command,", "def serve(settings, command,"),
            (
                "    env = os.environ | ",
                '    if "MASTER_PORT" not in settings:\n'
                '        port = os.environ.get("MASTER_PORT", "29500")\n'
                "        port = await replica.broadcast(port if replica.is_leader else None)\n"
                '        settings["MASTER_PORT"] = port\n'
                "    env = os.environ | settings | ",
            ),
        ],
    ),
    Bug(
        "partial-sum",
        "http_launcher",
        "The shards have five seconds to answer and nothing checks that all did, so a slow one "
        "is left out of a count that is given as complete.",
        [
            (
                "        try:\n"
                '            parts = await replica.channel("count")'
                ".ask(word, to=range(replica.nnodes))\n"
                "        except (RankLost, trio.ClosedResourceError):\n",
                "        parts, lost = {}, False\n"
                "        async def ask(rank):\n"
                '            parts.update(await replica.channel("count").ask(word, to=rank))\n'
                "        try:\n"
                "            with trio.move_on_after(5):\n"
                "                async with trio.open_nursery() as nursery:\n"
                "                    for rank in range(replica.nnodes):\n"
                "                        nursery.start_soon(ask, rank)\n"
                "        except* (RankLost, trio.ClosedResourceError):\n"
                "            lost = True\n"
                "        if lost:\n",
            )
        ],
    ),
    Bug(
        "workers-stop-first",
        "http_launcher",
        "A worker stops serving its shard as soon as a stop is requested, so the requests in "
        "flight hang until the drain times out, and then fail.",
        [
            (
                '                replica.shutdown("drained")\n',
                '                replica.shutdown("drained")\n'
                "            nursery.cancel_scope.cancel()\n",
            )
        ],
    ),
    # These four were planted later, without sight of how chaos picks its faults.
    Bug(
        "unwatched-load",
        "launcher",
        "The launcher waits for the engine to be ready before it watches for an exit, so one "
        "that dies while loading is never noticed.",
        [
            (
                "        code = await engine.wait()\n",
                "        await ready.wait()\n"
                '        await progress.send(f"serving as pid {engine.pid}", to=0)\n'
                "        code = await engine.wait()\n",
            )
        ],
    ),
    Bug(
        "impatient-restart",
        "launcher",
        "The time to re-form allows for the engines' cleanup but not for replacing a node, so "
        "an outage of a minute on one node ends the launchers on all.",
        [("max_restarts=3, stop=stop)", "max_restarts=3, restart_timeout=30, stop=stop)")],
    ),
    Bug(
        "late-reply",
        "http_launcher",
        "Replies do not say which request they answer, so one that comes after its request "
        "timed out is added to the next request's count.",
        [
            (
                "        self.in_flight = 0\n",
                "        self.in_flight = 0\n        self.one_at_a_time = trio.Lock()\n",
            ),
            ('shard, replica.channel("count"), nursery)', "shard, replica, nursery)"),
            ("def serve_shard(shard, channel,", "def serve_shard(shard, replica,"),
            ("async for message in channel:", 'async for message in replica.channel("count"):'),
            (
                "await message.reply(shard[message.value])",
                'await replica.channel("parts").send(shard[message.value], to=0)',
            ),
            (
                '            parts = await replica.channel("count")'
                ".ask(word, to=range(replica.nnodes))\n"
                "        except (RankLost, trio.ClosedResourceError):\n",
                "            parts = {}\n"
                "            async with self.one_at_a_time:\n"
                "                with trio.fail_after(3):\n"
                "                    ranks = range(replica.nnodes)\n"
                '                    await replica.channel("count").send(word, to=ranks)\n'
                "                    while len(parts) < replica.nnodes:\n"
                '                        part = await replica.channel("parts").receive()\n'
                "                        parts[part.sender] = part.value\n"
                "        except (\n"
                "            RankLost, trio.ClosedResourceError,\n"
                "            trio.EndOfChannel, trio.TooSlowError,\n"
                "        ):\n",
            ),
        ],
    ),
    Bug(
        "saved-on-exit",
        "http_launcher",
        "The serial number is kept in memory and saved as the attempt ends, so a leader that is "
        "killed saves nothing, and its replacement gives out the same numbers again.",
        [
            (
                "            self.replica = replica\n",
                "            if replica.is_leader:\n"
                "                self.serial = load_serial(self.state_file)\n"
                "            self.replica = replica\n",
            ),
            ("run_replica(service.attempt,", "run_replica(service.saving_attempt,"),
            (
                "        self.in_flight = 0\n",
                "        self.in_flight = 0\n"
                "        self.serial = None\n"
                "    async def saving_attempt(self, replica):\n"
                "        try:\n"
                "            await self.attempt(replica)\n"
                "        finally:\n"
                "            if self.serial is not None:\n"
                "                save_serial(self.state_file, self.serial)\n",
            ),
            (
                "        async with self.state_lock:\n"
                "            serial = await trio.to_thread.run_sync("
                "next_serial, self.state_file)\n",
                "        serial = self.serial = self.serial + 1\n",
            ),
            ("def next_serial(", "def load_serial("),
            ("    serial = 1\n", "    serial = 0\n"),
            (
                '["serial"] + 1\n',
                '["serial"]\n    return serial\ndef save_serial(state_file, serial):\n',
            ),
            ("        os.close(directory)\n    return serial\n", "        os.close(directory)\n"),
        ],
    ),
]
