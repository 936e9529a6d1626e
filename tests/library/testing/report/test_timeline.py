import logging
import re
import sys

import pytest
import trio

from tests.programs.picture.browser import open_browser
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


def page_of(story, directory):
    path = directory / "page.html"
    run(story, seed=1).timeline(path)
    return path


def saying(speak):
    """A story in which the only node runs `speak`."""

    async def story():
        async with open_simulation(1) as sim:
            await sim.start(0, speak).wait()
        return sim

    return story


def word(number):
    """A different word for each number, with no digit in it."""
    return "".join(chr(ord("a") + int(digit)) for digit in str(number))


def test_the_bound_keeps_the_rare_and_the_severe_and_says_what_it_left_out(tmp_path):
    async def speak():
        for number in range(3000):
            print(f"request {number} took {number % 40} ms: status {200 + 300 * (number == 1700)}")
            print(f"hello, {word(number)} {word(number)}s {word(number)}ed")
            if number in range(1000, 1500):
                print(f"WARNING {word(number)} is late")
            if number in range(2000, 2020):
                print(f"ERROR in request {number}")
            await trio.sleep(0.1)

    page = page_of(saying(speak), tmp_path).read_text("utf-8")
    assert len(page) < 500_000
    assert "request 1700 took 20 ms: status 500" in page
    assert all(f"ERROR in request {number}" in page for number in range(2000, 2020))
    left_out = sum(int(n.replace(",", "")) for n in re.findall(r"([\d,]+) rows? left out", page))
    assert left_out + page.count('<details class="row is-print') == 6520
    assert f"<dt>Left out<dd>{left_out:,} texts" in page


def test_a_burst_of_messages_shows_its_odd_one_and_counts_those_without_room(tmp_path):
    async def speak():
        async with open_replica(secret="hush") as replica:
            for number in range(3000):
                status = 500 if number == 2500 else 200
                await replica.all_gather(f"{number} status {status} {'.' * 100}")

    async def story():
        async with open_simulation(2, latency=1e-6) as sim:
            for node in [sim.start(rank, speak) for rank in range(2)]:
                await node.wait()
        return sim

    page = page_of(story, tmp_path).read_text("utf-8")
    assert re.search(r'<span class="text">[^<]*2500 status 500', page)
    assert "more texts left out" in page
    assert len(page) < 500_000


def test_the_page_says_what_the_recorder_did_not_keep(tmp_path, monkeypatch):
    async def speak():
        for _ in range(20):
            print("x" * 20_000)

    page = page_of(saying(speak), tmp_path).read_text("utf-8")
    assert f"{'x' * 10_000}... (cut at 10,000 characters)" in page
    assert "earliest records" not in page
    monkeypatch.setattr("trio_replica.testing._trace._MOST_OUTPUT_LINES", 10)
    assert "earliest records" in page_of(saying(speak), tmp_path).read_text("utf-8")


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser


@pytest.mark.cluster
def test_a_browser_shows_it_and_runs_and_requests_nothing(browser, tmp_path):
    page = page_of(hostile, tmp_path)
    browser.show(page)
    dom = browser.evaluate("document.documentElement.outerHTML")
    assert 'id="cause"' in dom and "&lt;script&gt;" in dom
    for sign in "RANIT", "<script", "<img", "<iframe", "url(", "@import":
        assert sign not in dom

    # Even if markup did get through, the page's policy would keep it from running.
    page.write_text(page.read_text("utf-8") + MARKUP[:-2], "utf-8")
    browser.show(page)
    assert "RANIT" not in browser.evaluate("document.documentElement.outerHTML")


@pytest.mark.cluster
@pytest.mark.parametrize("hosts", [6, 24, 40])
def test_half_a_laptops_window_is_enough_and_an_opened_row_is_whole(browser, tmp_path, hosts):
    line = " ".join(map(word, range(600)))

    async def speak():
        print(line)
        await trio.sleep_forever()

    async def story():
        async with open_simulation(hosts) as sim:
            nodes = [sim.start(rank, speak) for rank in range(hosts)]
            await trio.sleep(1)
            for node in nodes:
                node.crash()
        return sim

    browser.show(page_of(story, tmp_path), width=720)
    assert browser.evaluate("document.documentElement.scrollWidth") == 720
    visible = browser.evaluate("""{
        const text = document.querySelector(".is-print summary span:last-child:not(:has(*))");
        const range = document.createRange();
        [...text.textContent].filter((_, at) => {
            range.setStart(text.firstChild, at);
            range.setEnd(text.firstChild, at + 1);
            const box = range.getBoundingClientRect();
            return document.elementFromPoint(box.x + box.width / 2, box.y + 7) === text;
        }).length
    }""")
    assert visible >= 100
    browser.click(".is-print summary")
    [opened] = browser.texts(".is-print pre")
    assert line in opened
    assert all(f"node{rank}" in opened for rank in range(hosts))
    assert browser.box(".is-print pre")["right"] <= 720


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda sim, a, b: sim.partition(a, b), "partition between node37 and 63 hosts"),
        (lambda sim, a, b: sim.partition(a, b, one_way=True), "partition to node37 from 63 hosts"),
        (lambda sim, a, b: sim.partition(b, a, one_way=True), "partition from node37 to 63 hosts"),
        (lambda sim, a, b: sim.slow(a, b, latency=1), "between node37 and 63 hosts, latency 1 s"),
    ],
    ids=["both ways", "inwards", "outwards", "slow"],
)
def test_the_one_host_that_is_cut_off_has_a_lane_and_is_named(browser, tmp_path, fault, words):
    async def story():
        async with open_simulation(64) as sim:
            for rank in range(64):
                sim.start(rank, trio.sleep_forever)
            await trio.sleep(1)
            fault(sim, [rank for rank in range(64) if rank != 37], [37])
            await trio.sleep(15)
            sim.heal()
            sim.partition(range(32), range(32, 64))
            await trio.sleep(2)
        return sim

    browser.show(page_of(story, tmp_path))
    lane = browser.box("nav .name", browser.texts("nav .name").index("node37"))
    shades = browser.evaluate(
        "[...document.querySelectorAll('.span:is(.slow, .partition)')]"
        ".map(e => e.getBoundingClientRect().x)"
    )
    assert any(lane["left"] <= x < lane["right"] for x in shades)
    first, second = browser.texts(".is-fault summary")
    assert words in first and "for 15 s" in first
    assert "for 2 s, to the end" in second
    browser.click(".is-fault summary")
    opened = browser.texts(".is-fault pre")[0]
    assert len(set(re.findall(r"node\d+", opened))) == 64


@pytest.mark.cluster
def test_folding_hides_no_line_that_differs(browser, tmp_path):
    lines = [f"saw {word(number)}" for number in range(100)]
    lines += [f"status {500 if number == 60 else 200}" for number in range(120)]
    lines.insert(70, "ERROR the disk is full")

    async def speak():
        for line in lines:
            logging.getLogger("test").warning(line)
            await trio.sleep(0.1)

    browser.show(page_of(saying(speak), tmp_path))
    shown = browser.texts(".is-log summary")
    for line in lines:
        assert any(row.endswith(line) for row in shown), line
    assert sum("status 200" in row for row in shown) < 10


@pytest.mark.cluster
@pytest.mark.parametrize("barrier", ["partition", "power cut"])
@pytest.mark.parametrize(
    "link", [{"latency": 1.5}, {"bytes_per_second": 700}], ids=["on the wire", "in the buffer"]
)
def test_what_is_in_flight_when_the_path_closes_is_held(browser, tmp_path, barrier, link):
    async def listen():
        [listener] = await trio.open_tcp_listeners(80, host="0.0.0.0")
        async with listener, await listener.accept():
            await trio.sleep_forever()

    async def speak():
        async with await trio.open_tcp_stream("node0", 80) as stream:
            await trio.sleep(10)
            for name in b"early", b"late":
                await stream.send_all(name.ljust(1000))
                await trio.sleep(1)

    async def story():
        async with open_simulation(2) as sim:
            listener = sim.start(0, listen)
            await trio.sleep(1)
            sim.start(1, speak)
            await trio.sleep(5)
            sim.slow([0], [1], **link)
            await trio.sleep(7.2)
            if barrier == "partition":
                sim.partition([0], [1])
            else:
                listener.power_off()
            await trio.sleep(5)
        return sim

    browser.show(page_of(story, tmp_path))
    [arrived] = browser.texts(".is-message summary")
    message, close = browser.texts(".is-held summary")
    assert "early" in arrived and "late" in message and "close" in close
    dashes = "getComputedStyle(document.querySelector('.is-held .wire')).borderTopStyle"
    assert browser.evaluate(dashes) == "dashed"


@pytest.mark.cluster
def test_text_is_shown_as_typed_unless_it_could_mislead(browser, tmp_path):
    typed = "\t\u3000wide\u3000space, non\u200cjoiner, no\xa0break,  two spaces <b>&amp;</b>"

    async def speak():
        print(typed + "\u202e\u2066\x1b\r\x85\u2028")

    browser.show(page_of(saying(speak), tmp_path))
    browser.click(".is-print summary")
    for text in browser.texts(".is-print summary") + browser.texts(".is-print pre"):
        assert typed + r"\u202e\u2066\x1b\r\x85\u2028" in text


@pytest.mark.cluster
@pytest.mark.parametrize("width", [720, 1400])
def test_a_faults_diamond_jumps_to_its_row(browser, tmp_path, width):
    async def story():
        async with open_simulation(4) as sim:
            nodes = [sim.start(rank, trio.sleep_forever) for rank in range(4)]
            faults = [nodes[0].crash, nodes[1].freeze, nodes[2].power_off]
            for fault in [*faults, lambda: sim.partition([0, 1], [3])]:
                for number in range(60):
                    sim.note(word(number))
                await trio.sleep(5)
                fault()
            await trio.sleep(5)
        return sim

    browser.show(page_of(story, tmp_path), width)
    for index, words in enumerate(["crashed", "froze", "lost power", "partition between node3"]):
        browser.click(".overview a", index)
        [row] = browser.texts(":target")
        assert words in row
        assert 0 < browser.box(":target")["top"] < 900
