"""The pages of `analyze --html` and `simulate --html`, opened from a file in Chromium."""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

import ibwire
from ibwire.analysis.gateways import Gateway, Gateways, Load, Move, ServedHost, UnansweredRequest
from ibwire.analysis.jobs.report import Job, JobStep, Rank, Span
from ibwire.analysis.report import Percentiles, PsnTrace, Timelines
from ibwire.analysis.series import Series
from ibwire.cli.render.html.analysis import render_analysis_page
from ibwire.craft import Connection, End

from support import PCAPS, ibwire_command, needs_program
from support.in_process import ibwire_in_process

pytestmark = [needs_program("chromium"), needs_program("chromedriver")]

LOSS = PCAPS / "rxe-loss.pcap.gz"
GID = "2001:db8:1234:5678:9abc:def0:1234:5678"


class Browser:
    def __init__(self, driver, folder):
        self.driver = driver
        self.path = folder / "page.html"

    def open(self, report, name="capture.pcap"):
        self.path.write_text(render_analysis_page(report, name), "utf-8")
        self.load()

    def load(self):
        self.requests()
        self.driver.get(self.path.as_uri())

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent.trim())"
        return self.driver.execute_script(script, selector)

    def column(self, heading):
        return self.texts(f"#connections tbody td:nth-child({self.texts('#connections th').index(heading) + 1})")

    def sort_by(self, heading):
        self.driver.find_element("xpath", f"//*[@id='connections']//th/button[.='{heading}']").click()

    def point(self, plot, x, y):
        """Move the pointer to shares of a plot's width and height."""
        self.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", plot)
        x, y = (x - 0.5) * plot.rect["width"], (y - 0.5) * plot.rect["height"]
        ActionChains(self.driver, duration=0).move_to_element_with_offset(plot, round(x), round(y)).perform()

    def copy(self, selector):
        """Press the copy button beside some text with the keyboard, and return what is then pasted."""
        button = self.find(f"{selector} + .copy")
        button.send_keys(Keys.ENTER)
        WebDriverWait(self.driver, 5, 0.02).until(lambda _: button.text == "Copied")
        script = "return arguments[0].parentNode.appendChild(document.createElement('textarea'))"
        (box := self.driver.execute_script(script, button)).send_keys(Keys.CONTROL, "v")
        return self.driver.execute_script("arguments[0].remove(); return arguments[0].value", box)

    def select(self, selector, path):
        """Press a Packets button, and return the frames that the copied filter selects."""
        self.find(f"{selector} .packets").send_keys(Keys.ENTER)
        text = self.copy("dialog .filter")
        self.find("dialog .close").send_keys(Keys.ESCAPE)
        return list(ibwire.read(path, filter=text))

    def console(self):
        return [entry["message"] for entry in self.driver.get_log("browser")]

    def requests(self):
        """Since it was last asked."""
        events = [json.loads(entry["message"])["message"] for entry in self.driver.get_log("performance")]
        return [each["params"]["request"]["url"] for each in events if each["method"] == "Network.requestWillBeSent"]

    def is_drawn(self, figure, colour):
        """Whether a chart has a pixel in one of page.css's colours."""
        script = """
            const canvas = document.querySelectorAll("canvas")[arguments[0]];
            const wanted = getComputedStyle(document.body).getPropertyValue(arguments[1]).trim();
            const [r, g, b] = [1, 3, 5].map(at => parseInt(wanted.substr(at, 2), 16));
            // From a copy, as Chromium warns of a canvas that is read twice.
            const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
            copy.drawImage(canvas, 0, 0);
            const pixels = new Uint32Array(copy.getImageData(0, 0, canvas.width, canvas.height).data.buffer);
            return pixels.includes((0xff << 24 | b << 16 | g << 8 | r) >>> 0);
        """
        return self.driver.execute_script(script, figure, f"--{colour}")


@pytest.fixture(scope="module")
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    # Chromium's sandbox does not start as root, which CI is.
    for word in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--disable-gpu", "--window-size=1280,1100"):
        options.add_argument(word)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.fixture
def browser(chromium, tmp_path):
    """Whatever a test does, the console stays empty and the page asks for nothing but itself."""
    browser = Browser(chromium, tmp_path)
    yield browser
    assert browser.console() == []
    assert set(browser.requests()) <= {browser.path.as_uri()}


@pytest.fixture(scope="module")
def lossy():
    return ibwire.analyze(LOSS)


def with_connections(report, changes):
    (model,) = report.connections
    connections = [replace(model, number=place + 1, **change) for place, change in enumerate(changes)]
    return replace(report, connections=connections, ranking=range(len(connections)))


def test_the_command_writes_the_findings_and_marks_naks_and_resends(browser, lossy):
    ibwire_command("analyze", LOSS, "--html", browser.path)
    browser.load()
    assert browser.requests() == [browser.path.as_uri()]
    assert browser.texts("section:nth-child(2) article h3 code") == [finding.code for finding in lossy.findings]
    worst, shown = lossy.findings[0], browser.find("article").text
    assert all(part in shown for part in ("loss.nak", worst.message, worst.advice, str(worst.frames[0])))
    assert browser.column("Resent packets") == ["37"]
    assert browser.texts("figure h3") == ["PSN against time", "Throughput", "Latency"]
    assert all(browser.is_drawn(0, colour) for colour in ("line-0", "good", "warning", "error"))
    assert all(browser.is_drawn(figure, "line-0") for figure in (1, 2))


def test_the_time_axis_zooms(browser, lossy):
    browser.open(lossy)
    assert browser.texts("#timelines output")[0].endswith(" ms"), "it opens on the traffic, without the wait before it"
    browser.find(".zoom-reset").click()
    (whole,) = browser.texts("#timelines output")
    assert whole.endswith(" s")
    plot = browser.find(".u-over")
    ActionChains(browser.driver, duration=0).click_and_hold(plot).move_by_offset(60, 0).release().perform()
    assert browser.texts("#timelines output") != [whole]
    ActionChains(browser.driver, duration=0).double_click(plot).perform()
    assert browser.texts("#timelines output") == [whole]
    browser.find(".next").click()
    assert browser.texts("#timelines output") != [whole]
    assert browser.is_drawn(0, "error")


def test_the_reader_chooses_among_the_traces(browser, lossy):
    (trace,) = lossy.timelines.psns
    calm = trace._replace(sender=1, naks=Series("NAKs", [], []))
    browser.open(replace(lossy, timelines=lossy.timelines._replace(psns=(calm, trace))))
    assert not browser.is_drawn(0, "error")
    browser.find("option:nth-child(2)").click()
    assert browser.is_drawn(0, "error")


def test_figures_sort_as_numbers_and_the_unknown_come_last(browser, lossy):
    latencies = [Percentiles(*[ns] * 4) if ns else None for ns in (900, None, 2 * 10**9, 30_000, 4_000_000)]
    browser.open(with_connections(lossy, [{"latency_ns": each} for each in latencies]))
    browser.sort_by("Latency p99")
    assert browser.column("Latency p99") == ["2 s", "4 ms", "30 µs", "900 ns", ""]
    browser.sort_by("Latency p99")
    assert browser.column("#") == ["1", "4", "5", "3", "2"]


def test_sorting_and_filtering_see_the_rows_that_are_folded_away(browser, lossy):
    browser.open(with_connections(lossy, [{"messages": n, "service": "UC" if n == 30 else "RC"} for n in range(40)]))
    assert len(browser.column("#")) < 30
    browser.find("#connections input").send_keys("uc")
    assert browser.column("Messages") == ["30"]
    browser.find("#connections input").send_keys(Keys.BACKSPACE * 2)
    browser.sort_by("Messages")
    browser.find("#connections .more").click()
    assert browser.column("Messages") == [str(n) for n in reversed(range(40))]


def test_a_selected_connection_has_its_ladder(browser):
    report = ibwire.analyze(PCAPS / "rxe-rnr-nak.pcap", connection="192.0.2.1")
    browser.open(report)
    assert browser.texts("#ladder .rung b") == [step.kind for step in report.connections[0].ladder]
    assert "RNR NAK" in browser.texts(".leftward.error b")


def test_a_finding_has_its_ladder_with_the_requester_on_the_left(browser, lossy):
    browser.open(lossy)
    assert browser.texts(".finding .ladder th span") == ["192.0.2.1 QP 0x20", "192.0.2.2 QP 0x1f"]
    assert browser.texts(".finding .leftward b") == ["NAK"]
    assert browser.texts(".finding .rightward.warning b") == ["resend"]
    assert browser.find(".finding .rung").is_displayed()
    assert browser.texts(".named td:first-child") == ["55", "56"]
    assert not browser.texts(".omitted")
    ((finding, excerpt),) = lossy.timelines.excerpts.items()
    excerpts = {finding: excerpt._replace(steps=excerpt.steps[:1] + excerpt.steps[2:])}
    browser.open(replace(lossy, timelines=lossy.timelines._replace(excerpts=excerpts)))
    assert browser.texts(".rung")[1] == "other messages"


@pytest.mark.parametrize("options", [[], ["-Y", 'frame.number > 20 && frame.file != "it\'s"']])
def test_the_copied_commands_write_the_packets_whatever_the_file_is_called(browser, tmp_path, options):
    path = shutil.copy(LOSS, tmp_path / 'it\'s <b>$(touch ran) `x` & "y".pcap.gz')
    ibwire_command("analyze", path, "--html", browser.path, *options)
    browser.load()

    def count_written(selector):
        installed = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        subprocess.run(["sh", "-c", browser.copy(selector)], cwd=tmp_path, env=installed, check=True)
        return len(list(ibwire.read(tmp_path / "out.pcapng")))

    evidence = [frame.number for frame in ibwire.read(path, filter=browser.copy(".finding .filter"))]
    assert {34, 55, 56} <= set(evidence)
    assert count_written(".finding .rewrite") == len(evidence)
    browser.find("#connections .packets").click()
    analysed = ibwire.read(path, filter=" && ".join(["infiniband.bth", *options[1:]]))
    assert count_written("dialog .rewrite") == len(list(analysed))
    assert not (tmp_path / "ran").exists()


def test_copying_needs_no_clipboard_api(browser, lossy):
    browser.open(lossy)
    browser.driver.execute_script("Object.defineProperty(navigator, 'clipboard', {})")
    assert browser.copy(".finding .rewrite") == browser.texts(".finding .rewrite")[0]


def test_a_sorted_row_keeps_its_filter(browser):
    browser.open(report := ibwire.analyze(path := PCAPS / "rxe-allreduce-late.pcap.gz"))
    browser.find("#jobs th button").click()
    assert browser.select("#jobs tbody", path)[0].number == report.jobs[0].steps[-1].first_frame


def test_a_zoomed_chart_gives_the_packets_that_it_shows(browser, lossy):
    browser.open(lossy)
    browser.find(".zoom-reset").click()
    assert len(browser.select("figure", LOSS)) == len(list(ibwire.read(LOSS, filter="infiniband.bth")))
    browser.find(".next").click()
    numbers = [frame.number for frame in browser.select("figure", LOSS)]
    assert (55 in numbers, 149 in numbers, 1 in numbers) == (True, False, False)
    browser.open(ibwire.analyze(path := PCAPS / "pauses.pcap", link_rate="100G"))
    browser.find(".zoom-reset").click()
    assert [frame.number for frame in browser.select("figure", path)] == [1, 2, 3]


def test_with_several_taps_a_chart_has_no_filter(browser):
    browser.open(ibwire.analyze(taps={name: PCAPS / f"rxe-timeout-at-{name}.pcap.gz" for name in "ab"}))
    assert browser.texts("figure")
    assert not browser.texts("figure .packets")
    (frame,) = browser.select("#taps .table:last-child", PCAPS / "rxe-timeout-at-a.pcap.gz")
    assert str(frame.number) in browser.texts("#taps .table:last-child tbody tr:first-child td")


def test_flow_control_has_its_tables_and_its_timelines(browser):
    report = ibwire.analyze(PCAPS / "pauses.pcap", link_rate=100 * 10**9)
    credit = Series("port 0 VL 0", [0, 10_000, 20_000], [64, 0, 32])
    links = replace(
        report.links, credit_timelines=(credit,), credits=ibwire.analyze(PCAPS / "native.pcap").links.credits
    )
    browser.open(replace(report, links=links))
    assert browser.texts("nav a") == ["Findings", "Timelines", "Links"]
    assert browser.texts("#links h3") == ["Credit, in blocks of 64 bytes", "Pauses"]
    assert "20 µs" in browser.texts("#links td")
    assert browser.texts("figure h3") == ["Paused", "Credit on hand"]
    assert all(browser.is_drawn(figure, "line-0") for figure in (0, 1))


def test_rate_marks_cnps_and_pauses_share_a_cursor(browser, tmp_path):
    connection, packets = Connection(End("192.0.2.1", 0x11), End("192.0.2.2", 0x12), mtu=1024), []
    for start in (0, 10**8):
        write = connection.write(bytes(1 << 19), va=0, r_key=1)
        packets += [(start + 88 * at, each.replace({"ip.dsfield.ecn": 3})) for at, each in enumerate(write)]
        packets += [(start + 50_000, connection.cnp()), (start + 51_000, write.ack())]
    ibwire.write(tmp_path / "bursts.pcap", packets)
    report = ibwire.analyze(tmp_path / "bursts.pcap")
    pauses = Series("a switch", [4 * 10**7, 6 * 10**7, 10**8], [0.85, 0, 0])
    browser.open(replace(report, links=replace(report.links, pause_timelines=(pauses,))))
    assert browser.texts("figure h3")[1:5] == ["Throughput", "ECN marks", "CNPs", "Paused"]
    assert "The highest rate drawn is 93.4 Gb/s" in browser.texts("figure .note")[1]
    assert {"new, peak", "marked, peak", "CNPs, peak"} <= set(browser.texts(".u-label"))
    for x, paused in ((0.3, "0%"), (0.57, "85%")):
        browser.point(browser.find("figure:nth-of-type(2) .u-over"), x, 0.5)
        assert browser.texts("figure:nth-of-type(5) .u-value")[1] == paused


def make_job(ranks, steps=10, *, late=None, hung=None, name="node"):
    """Each step takes 1 ms, and the last is twice as long. Ranks send in its second half."""
    starts = range(0, steps * 10**6, 10**6)

    def list_spans(rank):
        for start in starts:
            if rank == late:
                yield Span(start, start + 500_000, "late")
            yield Span(start + 500_000, start + 10**6, "sending")
        if rank == hung:
            yield Span(steps * 10**6, 30 * 10**9, "hung")

    blame = (None, None, 0) if late is None else (late, f"{GID}:{late}", 500_000)
    return Job(
        "nccl",
        "2.20-2.23",
        2,
        "ring",
        tuple(Rank(rank, f"{GID}:{rank}", f"{name}{rank}", True, 0) for rank in range(ranks)),
        (),
        tuple(JobStep(start, 10**6 << (start == starts[-1]), 12 * 10**9, *blame, 1) for start in starts),
        0,
        tuple(tuple(list_spans(rank)) for rank in range(ranks)),
        has_own_ranks=True,
    )


def test_a_job_follows_the_findings_with_its_summary_and_steps(browser, lossy):
    browser.open(replace(lossy, jobs=(make_job(3, late=1),)))
    assert browser.texts("#findings + #jobs h2 + .note") == [
        "NCCL 2.20-2.23 ring, 3 ranks, 2 channels, 10 steps of typically 1 ms, bus bandwidth 12 GB/s"
    ]
    slowest = ["10", "0.009000", "2 ms", "12 GB/s", "500 µs", f"rank 1 · node1 · {GID}:1", "1", "Packets"]
    assert browser.texts("#jobs tbody tr:first-child td") == slowest
    browser.find("#jobs th button").click()
    assert browser.texts("#jobs tbody td:first-child") == [str(step) for step in range(10, 0, -1)]


@pytest.mark.parametrize("ranks", [3, 256])
def test_a_late_rank_is_drawn_and_the_pointer_explains_it(browser, lossy, ranks):
    late = ranks // 3
    browser.open(replace(lossy, jobs=(make_job(ranks, 1, late=late),)))
    assert [browser.is_drawn(0, colour) for colour in ("sending", "late", "error")] == [True, True, False]
    plot = browser.find(".ranks .u-over")
    browser.point(plot, 0.25, (late + 0.5) / ranks)
    assert browser.find(".tip").text == f"rank {late} · node{late} · {GID}:{late}\nlate for 500 µs, from 0 ns"
    browser.point(plot, 0.25, 0.9)
    assert browser.find(".tip").text.endswith("waiting or idle")
    browser.point(browser.find("#timelines .u-over"), 0.5, 0.5)
    assert not browser.find(".tip").is_displayed()


def test_a_hung_job_opens_on_its_work_and_zooms_with_the_other_charts(browser, lossy):
    browser.open(replace(lossy, jobs=(make_job(4, hung=2),)))
    assert browser.texts(".shown") == ["Showing 13.17 ms"] * 2
    assert browser.is_drawn(0, "error")
    plot = browser.find(".ranks .u-over")
    browser.point(plot, 0.1, 0.5)
    ActionChains(browser.driver, duration=0).click_and_hold().move_by_offset(60, 0).release().perform()
    (shown,) = set(browser.texts(".shown"))
    assert shown != "Showing 13.17 ms"
    assert not browser.is_drawn(0, "error")
    browser.find("#jobs .zoom-reset").click()
    assert browser.texts(".shown") == ["Showing 31.2 s"] * 2


def test_large_jobs_keep_the_page_small_and_the_rank_at_fault_in_it(browser, lossy):
    job = replace(make_job(400, 200, late=399), steps=make_job(1, 20_000).steps)
    finding = replace(lossy.findings[0], code="job.straggler", severity="warning", hosts=(job.ranks[399].address,))
    browser.open(replace(lossy, jobs=(job,) * 5, findings=(finding,)))
    assert browser.path.stat().st_size < 4_000_000
    assert browser.is_drawn(0, "late")
    for part in ("256 ranks that were at fault", "One step in 4 ", "300 slowest of 20,000", "And 2 more jobs"):
        assert part in browser.find("#jobs").text


def test_hostile_text_stays_text(browser, lossy):
    hostile = """</script></title><!--<i class="injected" title='{{ 7 * 7 }}'>&amp;\u202e\udc80"""
    shown = hostile[:-2] + r"\u202e\udc80"
    finding = replace(lossy.findings[0], code=hostile, message=hostile, advice=hostile)
    ends = tuple(replace(end, address=hostile) for end in lossy.connections[0].ends)
    step = replace(ibwire.analyze(LOSS, connection="192.0.2.1").connections[0].ladder[0], kind=hostile, note=hostile)
    report = with_connections(lossy, [{"ends": ends, "findings": (finding,), "ladder": (step,)}])
    job = make_job(3, late=1, name=hostile)
    timelines = lossy.timelines._replace(throughput=(Series(hostile, [1, 2], [3, 4]),))
    browser.open(replace(report, findings=(finding,), timelines=timelines, jobs=(job,)), hostile)
    browser.point(browser.find(".ranks .u-over"), 0.5, 0.5)
    assert browser.texts(".injected") == []
    for place in (
        "title",
        "h1",
        "article p",
        "dd",
        "#connections td",
        ".rung",
        ".ladder td:last-child",
        "option",
        ".u-label",
        ".tip",
        "#jobs td",
    ):
        assert any(shown in text for text in browser.texts(place)), place


def test_the_policy_stops_a_request(browser, lossy):
    browser.open(lossy)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/"
        script = "return fetch(arguments[0], {signal: AbortSignal.timeout(2000)}).catch(error => error.name)"
        assert browser.driver.execute_script(script, url) == "TypeError"
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert "Content Security Policy" in browser.console()[0]
    browser.requests()


def test_gateways_have_their_tables(browser, lossy):
    browser.open(replace(lossy, gateways=busy_gateways(2)))
    assert len(browser.texts("#gateways table")) == 5
    assert all(text in browser.find("#gateways").text for text in ("198.51.100.1", "LID 7", "1,234,567"))


def busy_gateways(count):
    load = Load("LID 7", 16, 200, 1234567, 10**12)
    gateway = Gateway("198.51.100.1", (ServedHost(GID, GID, 7, "LID 7", 1),) * count, (load,) * count, (load,) * count)
    unanswered = UnansweredRequest("arp", GID, GID, 10, tuple(range(4_000_000, 4_000_010)), 10**9, 10**9)
    move = Move(GID, "lid", "LID 7", "LID 8", (1, 2), 10**9, 10**6)
    return Gateways((), (gateway,), (unanswered,) * count, (move,) * count)


def test_the_page_stays_small_when_every_part_of_the_report_is_full(browser, lossy):
    """No part of a report grows with the packets, so this is as large as 5M of them can make it."""
    chance = random.Random(7)

    def series(points, largest):
        times = sorted(chance.randrange(3600 * 10**9) for _ in range(points))
        return Series("a series", times, sorted(chance.uniform(0, largest) for _ in times))

    (model,) = lossy.connections
    ends = tuple(replace(end, address=GID, qpn=0xABCDEF) for end in model.ends)
    model = replace(model, number=99_999, ends=ends, payload_bytes=10**12, findings=lossy.findings * 3)
    ladder = ibwire.analyze(LOSS, connection="192.0.2.1").connections[0].ladder * 300
    links = replace(
        lossy.links,
        pauses=ibwire.analyze(PCAPS / "pauses.pcap").links.pauses * 2000,
        credits=ibwire.analyze(PCAPS / "native.pcap").links.credits * 1000,
        pause_timelines=(series(1024, 1),) * 12,
        credit_timelines=(series(1024, 2048),) * 12,
    )
    trace = PsnTrace(1, 0, *[series(3000, 1 << 24)] * 4)
    report = replace(
        lossy,
        frames=5_000_000,
        findings=lossy.findings * 1000,
        connections=[replace(model, ladder=ladder)] * 4 + [model] * 99_996,
        ranking=range(100_000),
        links=links,
        gateways=busy_gateways(10_000),
        timelines=Timelines(
            (series(1000, 4e11),) * 4, (series(1000, 1e9),) * 2, (trace,) * 6, *[(series(1000, 200),) * 2] * 2
        ),
    )
    browser.open(report)
    assert browser.path.stat().st_size < 5_500_000
    assert "2,000 that fared worst or carried most, of 100,000" in browser.find("#connections .note").text
    assert len(browser.texts("canvas")) == 7


def test_simulate_plots_against_load_and_against_time(browser):
    tiny = "--nodes 4 --channels 1 --duration 40us --sweep-duration 20us --sweep-loads 10%,60% --jobs 1"
    assert ibwire_in_process("simulate", "compare", *tiny.split(), "--html", browser.path).returncode == 0
    browser.load()
    assert browser.texts("#sweeps h3")[::2] == [
        f"Latency of {each} traffic" for each in ("uniform", "benign", "adversarial")
    ]
    assert browser.texts("#timelines h3")[0] == "Benign latency in the transient"
    assert all(browser.is_drawn(figure, "line-2") for figure in (0, 1, 6))
    assert "Combined traffic" in browser.texts("#measurements h3")
