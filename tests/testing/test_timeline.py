import logging
import sys

import pytest
import trio

from tests.programs.picture.browser import chromium
from trio_replica import open_replica
from trio_replica.testing import open_simulation, run

MARKUP = "</style></script></pre><script>document.write('RAN'+'IT')</script><img src=x>\x1b\ud800"


async def hostile():
    async def node():
        async with open_replica(secret="hush") as replica:
            print("printed", ascii(MARKUP))
            logging.getLogger("test").warning("logged %s", MARKUP[:-1])
            sim.note(f"noted {MARKUP}")
            await replica.barrier()
            replica.fail(MARKUP[:-1])

    async with open_simulation(2) as sim:
        for rank in range(2):
            sim.start(rank, node)
        await trio.sleep(5)
    return sim


def test_output_is_shown_as_text_and_stays_out_of_the_trace(tmp_path, capsys, caplog):
    before = logging.Logger.callHandlers, sys.stdout.write
    sim = run(hostile, seed=1)
    assert (logging.Logger.callHandlers, sys.stdout.write) == before
    assert capsys.readouterr().out.count("printed") == caplog.text.count("logged") == 2
    assert "printed" not in str(sim.trace) and "logged" not in str(sim.trace)
    sim.timeline(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    for word in "printed", "logged", "noted", 'href="#cause"', 'id="cause"', "&lt;script&gt;":
        assert word in page
    for markup in "<script", "<img", "\x1b":
        assert markup not in page


async def test_a_flood_gives_a_small_page_that_keeps_the_cause(autojump_clock, tmp_path):
    async with open_simulation(16) as sim:
        nodes = [sim.start(rank, trio.sleep_forever) for rank in range(16)]
        for step in range(3000):
            sim.heal()
            sim.note(f"step {step}")
            if step == 1500:
                nodes[9].crash()
        await trio.sleep(3000)
    sim.timeline(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert len(page) < 400_000
    for words in 'id="cause"', "node9 crashed", "rows left out", "step 2999", "50 min":
        assert words in page


@pytest.mark.cluster
def test_a_browser_shows_it_and_runs_and_requests_nothing(tmp_path):
    page = tmp_path / "page.html"
    run(hostile, seed=1).timeline(page)
    dom = chromium(page.as_uri(), "--dump-dom")
    assert 'id="cause"' in dom and "&lt;script&gt;" in dom
    for sign in "RANIT", "<script", "<img", "<iframe", "url(", "@import":
        assert sign not in dom

    # Even if markup did get through, the page's policy would keep it from running.
    page.write_text(page.read_text("utf-8") + MARKUP[:-2], "utf-8")
    assert "RANIT" not in chromium(page.as_uri(), "--dump-dom")
