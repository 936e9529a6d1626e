"""A FastAPI server that stops serving as soon as any of its workers is lost.

Run `python fastapi_server.py PORT` on every node. Rank 0 serves, and the others answer it.
A loss ends the lifespan, and the requests in flight get `RankLost`, which becomes a 503.
"""

import asyncio
import sys
from contextlib import asynccontextmanager

import trio
import uvicorn
from fastapi import FastAPI, HTTPException, Request

from trio_replica import RankLost, Rendezvous
from trio_replica.aio import open_replica


@asynccontextmanager
async def lifespan(app):
    try:
        async with open_replica() as replica:
            yield {"prompts": replica.channel("prompts")}
            replica.shutdown("the server has stopped")
        app.state.exit_code = 0
    finally:
        server.should_exit = True  # uvicorn would go on serving after its lifespan had ended.


app = FastAPI(lifespan=lifespan)
app.state.exit_code = 1


@app.get("/generate")
async def generate(prompt: str, request: Request):
    try:
        return await request.state.prompts.ask(prompt)
    except (RankLost, trio.ClosedResourceError) as error:
        raise HTTPException(503, str(error)) from None


async def work():
    async with open_replica() as replica:
        async for message in replica.channel("prompts"):
            print("working on", ascii(message.value), flush=True)
            await message.reply(message.value.upper())


if Rendezvous.from_env().is_leader:
    server = uvicorn.Server(uvicorn.Config(app, port=int(sys.argv[1])))
    server.run()
    sys.exit(app.state.exit_code)
else:
    asyncio.run(work())
