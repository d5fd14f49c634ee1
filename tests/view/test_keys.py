"""What a user does in `ibwire view`, by keys."""

import re
import threading

import pytest
from textual import events

import ibwire
from ibwire.analysis.browsing import results
from ibwire.cli.view.app import Viewer
from ibwire.cli.view.keys import ACTIONS, KEYS
from ibwire.cli.view.tasks import Tasks

from support import PCAPS, ROOT
from support.in_process import output_of
from support.viewing import in_event_loop, view

LOSS = PCAPS / "rxe-loss.pcap.gz"
every_size = pytest.mark.parametrize("size", [(80, 24), (120, 40), (200, 50)], ids=str)


def select(path, text):
    return [int(each) for each in output_of("dissect", path, "-Y", text, "-T", "fields", "-e", "frame.number").split()]


@every_size
@in_event_loop
async def test_from_a_finding_to_its_bytes(size):
    async with view(LOSS, size) as user:
        assert "350 frames · 1 warning" in user.read()
        assert "? keys  q quit  f filter" in user.read()
        await user.press("2")
        assert "loss.nak" in user.row
        assert "sent 2 NAKs" in user.read(user.panes.details)
        await user.press("enter")
        assert user.shown == select(LOSS, 'finding.code == "loss.nak"')
        await user.press("j")
        assert re.match(r"55 .* \[loss.nak\] RC Acknowledge", user.row)
        await user.choose_field("aeth.syndrome")
        assert "0x60 (NAK, PSN sequence error)" in user.row
        assert user.read_highlighted(user.panes.dump) == [["60", "`"]]
        assert "Bytes [54:55]  aeth.syndrome" in user.read()
        await user.press("backspace")
        assert "loss.nak" in user.row
        assert user.panes.side


@in_event_loop
async def test_the_panes_have_the_text_of_dissect():
    tree, dump = output_of("dissect", LOSS, "-V", "-x", "-Y", "frame.number == 55").strip().split("\n\n")
    async with view(LOSS, (200, 120), "frame.number == 55") as user:
        await user.press("e")
        assert [each.lstrip("▾ ") for each in user.read(user.panes.fields).strip().split("\n")] == [
            each.lstrip() for each in tree.split("\n")
        ]
        assert user.read(user.panes.dump).strip() == dump
        start = "55 1.219491000 192.0.2.2 192.0.2.1 RoCEv2 62 [loss.nak]"
        assert user.row.split() == (start + tree.splitlines()[1]).split()


@in_event_loop
async def test_moving():
    async with view(LOSS) as user:
        page = user.panes.packets.page_size
        steps = {"j": 2, "down": 3, "k": 2, "space": 2 + page, "b": 2, "G": 350, "pagedown": 350, "g": 1, "up": 1}
        for key, number in steps.items():
            await user.press(key)
            assert (user.frame, user.row.split()[0]) == (number, str(number)), key
        await user.press(*["space"] * 4, "right", "right")
        assert re.fullmatch(r".{,3}RC WRITE .* icrc=good", user.row)
        await user.press("h", "h", "G", "t")
        assert user.row.split()[:2] == ["350", output_of("dissect", LOSS, "-td").splitlines()[-1].split()[1][:-3]]
        await user.press("z")
        assert user.panes.packets.page_size == 19
        assert "Fields" not in user.read()
        await user.pilot.resize_terminal(20, 6)
        await user.press("z", "tab", "j", "2", "3")
        await user.pilot.resize_terminal(80, 24)
        await user.press("1")
        assert user.row.startswith("350")


@in_event_loop
async def test_the_mouse():
    async with view(LOSS) as user:
        await user.pilot.click("#packets", (5, 3))
        assert user.frame == 3
        await user.pilot.double_click("#fields", (5, 2))
        await user.settle()
        assert "ethernet.dst" in user.read()
        await user.pilot.click("#tabs", (15, 0))
        await user.settle()
        assert "loss.nak" in user.row
        await user.pilot.click("Input")
        assert user.panes.prompt.is_open


@in_event_loop
async def test_the_cursor_stays_on_its_field_and_a_header_stays_open():
    async with view(LOSS, filter_text="bth") as user:
        await user.choose_field("bth.psn")
        await user.press("right_square_bracket")
        assert user.row.split() == ["bth.psn", str(user.panes.frame["bth.psn"])]
        assert user.frame == select(LOSS, "bth")[1]
        await user.press("enter", "right_square_bracket")
        assert user.row.startswith("▸ Base Transport Header")
        assert "bth.opcode" not in user.read()


@in_event_loop
async def test_filters_select_what_dissect_does():
    async with view(LOSS) as user:
        for text in (
            "infiniband.bth.opcode == 17",
            "rdma.retransmission && frame.len > 1090",
            "finding.severity > info",
        ):
            await user.answer("f", text)
            assert user.shown == select(LOSS, text)
            assert f"{len(user.shown)} of 350 frames shown" in user.read()
        await user.press("j")
        number = user.frame
        await user.press("escape")
        assert (user.frame, user.panes.packets.count()) == (number, 350)
        await user.answer("ampersand", "bth.psn == 1")
        assert "No frame matches" in user.read()
        await user.press("j", "a", "r", "c", "equals_sign", "tab", "enter", "e", "backspace")
        assert user.frame == number
        await user.press("f", "up", "up")
        assert "Filter: finding.severity > info" in user.read()


@in_event_loop
async def test_a_wrong_filter_is_explained_and_can_be_mended():
    async with view(LOSS) as user:
        await user.answer("f", "bth.pns")
        assert "no field is called 'bth.pns'; did you mean bth.psn?\n    bth.pns\n    ^^^^^^^" in user.read()
        await user.press("backspace", "backspace", "s", "n", "enter")
        assert user.shown == select(LOSS, "bth.psn")


@in_event_loop
async def test_completion():
    async with view(LOSS) as user:
        await user.answer("f", "rdma.re", enter=False)
        assert re.search("rdma.retransmission +A request that was sent again", user.read())
        await user.press("t", "tab")
        for typed, tabs in (" && finding.co", 1), (' == "loss.na', 1), (" && bth.opcode == rc_rdma_write_l", 1):
            user.app.post_message(events.Paste(typed))
            await user.press(*["tab"] * tabs)
        text = user.panes.prompt.input.value
        assert text == 'rdma.retransmission && finding.code == "loss.nak" && bth.opcode == RC_RDMA_WRITE_LAST'
        await user.press("enter")
        assert user.shown == select(LOSS, text) != []


@in_event_loop
async def test_filtering_by_a_field_a_connection_or_a_message():
    async with view(LOSS) as user:
        await user.answer("colon", "56")
        await user.press("m")
        assert user.shown == select(LOSS, "rdma.message == 2")
        await user.press("c")
        assert user.shown == select(LOSS, "rdma.connection == 1")
        await user.choose_field("bth.psn")
        await user.press("equals_sign", "enter")
        assert (user.shown, user.frame) == ([34, 55, 56], 56)


@in_event_loop
async def test_search():
    naks = select(LOSS, "aeth.syndrome == 0x60")
    async with view(LOSS) as user:
        for text in ("psn sequence ERROR", "aeth.syndrome == 0x60"):
            await user.press("g")
            await user.answer("slash", text)
            assert user.frame == naks[0]
            await user.press("n")
            assert user.frame == naks[1]
            await user.press("n")
            assert f"Not found below: {text}" in user.read()
            await user.press("G", "N")
            assert user.frame == naks[1]
        await user.answer("f", "frame.number > 100")
        await user.press("g")
        await user.answer("ctrl+f", "[retransmission]")
        assert user.frame == select(LOSS, "frame.number > 101 && rdma.retransmission")[0]
        await user.answer("slash", "bth.pns == 3")
        assert "did you mean bth.psn?" in user.read().replace("\n", " ")
        await user.press("4")
        last = ibwire.messages(LOSS).collect().row(-1, named=True)
        await user.answer("slash", str(last["first_psn"]))
        assert user.row.startswith(str(last["first_frame"]))


@in_event_loop
async def test_going_to_a_frame():
    async with view(LOSS, filter_text="aeth") as user:
        await user.answer("ctrl+g", "149")
        assert (user.frame, user.shown) == (149, select(LOSS, "aeth"))
        for text, message in ("351", "the capture has 350 frames"), ("x", "'x' is not a whole number"):
            await user.answer("colon", text)
            assert message in user.read()
            await user.press("escape")
        await user.answer("colon", "1")
        assert user.frame == 1
        assert "The filter was cleared" in user.read()
        await user.press("backspace")
        assert (user.frame, user.shown) == (149, select(LOSS, "aeth"))


@in_event_loop
async def test_between_a_request_its_resends_and_its_ack():
    # Frame 1 is refused five times, and its sixth sending is acknowledged in frame 12.
    async with view(PCAPS / "rxe-rnr-nak.pcap") as user:
        for key, number in zip("rrrrrrarraa", [3, 5, 7, 9, 11, 1, 12, 12, 12, 1, 12], strict=True):
            await user.press(key)
            assert user.frame == number
        await user.press("r")
        assert "only once" in user.read()
        await user.press("k", "a")
        assert user.frame == 12
        await user.choose_field("rdma.response_to")
        await user.press("enter")
        assert user.frame == 1


@pytest.mark.parametrize(
    ("name", "keys", "row", "selected"),
    [
        ("rxe-allreduce-late.pcap.gz", "3oj", r"2 +RC +192.0.2.3 QP 0x15", "rdma.connection == 2"),
        ("rxe-loss.pcap.gz", "4j", r"\d+ .* RC WRITE", "rdma.message == 2"),
        ("rxe-nvme-loss.pcap.gz", "5o", r"1929 +7.163987 +140 +3 +Read", "io.number == 140"),
        (
            "rxe-allreduce-late.pcap.gz",
            "6jj",
            r"1 +2 +5.670911 +510.4 ms",
            "bth && frame.time_relative >= 5.67091 && frame.time_relative <= 6.18135",
        ),
    ],
)
@in_event_loop
async def test_enter_shows_the_packets_of_a_row(name, keys, row, selected):
    async with view(PCAPS / name) as user:
        await user.press(*keys)
        assert re.match(row, user.row)
        await user.press("enter")
        assert user.shown == select(PCAPS / name, selected) != []


@pytest.mark.parametrize(
    ("name", "keys", "filter_text", "frame"),
    [
        ("rxe-nvme-loss.pcap.gz", "5o\r", "io.number == 140", 1929),
        ("rxe-loss.pcap.gz", "4jj\rj", "rdma.message == 3", 39),
        ("rxe-loss.pcap.gz", ":300\rc", "rdma.connection == 1", 300),
        ("rxe-loss.pcap.gz", ":55\rara", "", 76),
        ("rxe-loss.pcap.gz", "/retransmission\rnnn", "", 59),
        ("rxe-loss.pcap.gz", "faeth.syndrome==0x60\rj", "aeth.syndrome==0x60", 149),
        ("rxe-nvme-loss.pcap.gz", "4Gg\rm", "rdma.message == 1", None),
    ],
)
@in_event_loop
async def test_keys_that_arrive_at_once_each_act_on_the_result_of_the_last(name, keys, filter_text, frame, monkeypatch):
    monkeypatch.setattr("ibwire.cli.view.app._TYPE_AHEAD_SECONDS", 100)
    async with view(PCAPS / name) as user:
        for each in keys:
            user.app.post_message(events.Key({"\r": "enter", ":": "colon", "/": "slash"}.get(each, each), each))
        await user.press("x")
        assert (user.panes.filter, user.frame) == (filter_text, frame or select(PCAPS / name, filter_text)[0])


@pytest.mark.parametrize(
    ("path", "message"), [(LOSS, "Frame 1 has no BTH"), (PCAPS / "ibsim-irregular-diags.pcap.gz", "Frame 1 is a MAD")]
)
@in_event_loop
async def test_a_tcp_segment_or_a_mad_is_not_said_to_be_unanswered(path, message):
    async with view(path) as user:
        for key in "ar":
            await user.press(key)
            assert message in user.read()


@pytest.mark.parametrize(
    ("key", "headings"),
    [
        ("3", ["From", "To", "Resent", "NAKs"]),
        ("4", ["Operation", "Bytes", "Took"]),
        ("5", ["Operation", "Bytes", "Took", "Status"]),
    ],
)
@in_event_loop
async def test_a_narrow_table_shows_what_it_is_sorted_by_and_what_failed(key, headings):
    async with view(PCAPS / "rxe-nvme-loss.pcap.gz") as user:
        await user.press(key)
        assert set(headings) <= set(user.read(user.panes.side).split("\n")[0].split())
        narrow = dict(zip(user.panes.side.page.headings, user.panes.side.row.cells, strict=True))
        await user.pilot.resize_terminal(200, 50)
        await user.settle()
        wide = dict(zip(user.panes.side.page.headings, user.panes.side.row.cells, strict=True))
        assert wide == narrow
        assert list(wide) != list(narrow)


@in_event_loop
async def test_a_table_says_what_it_does_not_show():
    async with view(PCAPS / "ibsim-irregular-diags.pcap.gz", filter_text="frame.number == 1") as user:
        await user.press("2")
        assert "Row 1 of 1, the worst first, not filtered" in user.read()
        assert "Details (2 more lines below" in user.read()
        await user.press("tab", "j", "j")
        assert "below" not in user.read()
        assert "Packets: -Y" in user.read()


@pytest.mark.parametrize("pasted", ["-Y '{}'", "'{}'", "{}\r\n", "bth\xa0&&\t{}"])
@in_event_loop
async def test_a_filter_that_is_pasted_from_a_report_or_a_web_page(pasted):
    async with view(LOSS) as user:
        await user.press("f")
        user.app.post_message(events.Paste(pasted.format(text := 'finding.code == "loss.nak"')))
        await user.press("enter")
        assert user.shown == select(LOSS, text)


@in_event_loop
async def test_numbers_and_text_are_taken_as_the_screen_has_them():
    async with view(PCAPS / "rxe-nvme-loss.pcap.gz") as user:
        await user.answer("slash", "1930 9.318926")
        assert user.frame == 1930
        await user.answer("colon", "1,959")
        assert user.frame == 1959
        await user.press("5")
        await user.answer("slash", "140  3  Read")
        assert user.row.startswith("1929")
        await user.answer("f", "ip.addr", enter=False)
        assert "ip.addr  Source; or: Destination" in user.read()


@in_event_loop
async def test_a_search_that_starts_before_the_analysis_ends_finds_a_mark(monkeypatch):
    searched, find_text, run = threading.Event(), Tasks._find_text, results.analyze_tables

    def find_then_analyse(*arguments):
        searched.set()
        return find_text(*arguments)

    def analyse_late(*arguments):
        found = run(*arguments)
        assert searched.wait(60)
        return found

    monkeypatch.setattr(Tasks, "_find_text", find_then_analyse)
    monkeypatch.setattr(results, "analyze_tables", analyse_late)
    async with view(LOSS, settles=False) as user:
        await user.answer("slash", "retransmission")
        assert user.frame == select(LOSS, "rdma.retransmission")[0]


@in_event_loop
async def test_a_long_table_scrolls_and_an_empty_one_says_why():
    path = PCAPS / "rxe-allreduce-late.pcap.gz"
    async with view(path) as user:
        await user.press("4", "G")
        assert user.row.startswith(str(ibwire.messages(path).collect()["first_frame"][-1]))
        await user.press("5", "j", "enter", "o")
        assert "No NVMe-oF, NFS, iSER or SRP command was found." in user.read()


@in_event_loop
async def test_rows_that_have_no_rdma_packets(tmp_path):
    frames = list(ibwire.read(PCAPS / "rxe-rping-ipv4.pcap"))
    ibwire.write(handshake := tmp_path / "cm.pcap", [each for each in frames if each["mad"]][:3])
    async with view(handshake) as user:
        await user.press("3", "enter")
        assert user.shown
    ibwire.write(tcp := tmp_path / "tcp.pcap", list(ibwire.read(LOSS))[:3])
    async with view(tcp) as user:
        await user.press("2", "enter")
        assert "capture.no_rdma" in user.row
        assert "This row is about no packet in particular" in user.read()


@in_event_loop
async def test_the_help_has_every_key_and_q_quits():
    manual = (ROOT / "docs/view.md").read_text()
    async with view(LOSS) as user:
        await user.press("question_mark")
        shown = user.read()
        await user.press("G")
        for each in KEYS:
            assert each.doc in shown + user.read()
            assert (
                f"| {' '.join(f'`{key}`' for key in each.label.split())} | {each.doc} |".replace("`to`", "to") in manual
            )
        await user.press("q")
        assert user.row.startswith("1 ")
        await user.pilot.press("q")
    assert user.app.return_code == 0
    assert all(hasattr(Viewer, f"action_{each.partition('(')[0]}") for each in ACTIONS.values())
