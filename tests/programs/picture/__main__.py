"""Draw docs/testing/timeline.png: python -m tests.programs.picture

The example launcher runs on four nodes. One of them freezes, and all restart. This needs Chromium
and Pillow.
"""

import io
import runpy
import signal
import tempfile
from pathlib import Path

import trio
from PIL import Image

from trio_replica.testing import open_simulation, run

from .browser import open_browser

DOCS = Path(__file__).parents[3] / "docs"


async def engine(process):
    with trio.open_signal_receiver(signal.SIGTERM) as signals:
        await trio.sleep(3)
        await process.stdout.send_all(b"ready\n")
        await anext(signals)


async def story(page):
    main = runpy.run_path(str(DOCS / "examples" / "launcher.py"))["main"]
    async with open_simulation(4) as sim:
        sim.program("engine", engine)
        nodes = [sim.start(rank, main, "engine") for rank in range(4)]
        await trio.sleep(20)
        nodes[2].freeze(14)
        await trio.sleep(30)
    sim.timeline(page)


with tempfile.TemporaryDirectory() as directory, open_browser() as browser:
    page = Path(directory, "timeline.html")
    run(story, page, seed=7)
    browser.show(page, 1100, 1235)
    shot = Image.open(io.BytesIO(browser.screenshot()))
    shot.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(
        DOCS / "testing" / "timeline.png", optimize=True
    )
