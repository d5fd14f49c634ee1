"""Each filter of the table, and generated ones, against tshark: one frame at a time, and as columns."""

import pickle
import time
from collections import defaultdict
from random import Random

import pytest

import ibwire
from ibwire.capture.files import open_frame_reader
from ibwire.filters import Filter
from ibwire.headers import BTH, DETH, LACP, LRH, UDP, Ethernet, IPoIB, IPoIBCapture, IPv4, Opcode
from ibwire.table.pipeline import read_tables
from ibwire.table.selection import apply_filter

from support import NO_GUESSING, needs_program, run
from support.filter_generator import make_filter, make_wide_number
from support.filter_table import EQUIVALENTS, FILTERS, OWN_FILTERS, write_capture
from support.packets import write_only

# Without these, tshark finds IP and other headers in payloads.
OPTIONS = [*NO_GUESSING, "--disable-heuristic=eth_over_ib"]

# Native packets can be shorter than the slices, and tshark lets a test hold for a slice that is absent.
GENERATED = [f"eth and ({make_filter(Random(seed))})" for seed in range(400)]

# A listener takes a display filter, so one run of tshark answers for them all.
LISTENER = """
taps[{index}] = Listener.new("frame", [==[{text}]==])
taps[{index}].packet = function(info) print({index}, info.number) end
"""


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    return write_capture(tmp_path_factory.mktemp("filters") / "mixed.pcapng")


@pytest.fixture(scope="module")
def frames(capture):
    return list(ibwire.read(capture))


@pytest.fixture(scope="module")
def tables(capture):
    with open_frame_reader(capture) as reading:
        return list(read_tables(reading))


@pytest.fixture(scope="module")
def tshark_selects(capture):
    return ask_tshark(capture, list(dict.fromkeys([*FILTERS, *EQUIVALENTS.values(), *GENERATED])))


def ask_tshark(capture, texts):
    script = capture.with_name("listeners.lua")
    script.write_text("taps = {}" + "".join(LISTENER.format(index=i, text=text) for i, text in enumerate(texts)))
    # tshark stops reading the script at a filter that it refuses, and still succeeds.
    with script.open("a") as file:
        file.write('print("accepted")')
    numbers = defaultdict(set)
    verdict, *lines = run("tshark", "-nq", "-r", capture, *OPTIONS, "-X", f"lua_script:{script}").splitlines()
    assert verdict == "accepted"
    for line in lines:
        index, number = map(int, line.split())
        numbers[texts[index]].add(number)
    return numbers


def selected(wanted, frames):
    return {frame.number for frame in frames if wanted.matches(frame)}


def selected_both_ways(text, frames, tables):
    numbers = selected(wanted := Filter(text), frames)
    assert {frame.number for table in tables for frame in apply_filter(table, wanted).frames()} == numbers, text
    return numbers


@needs_program("tshark")
@pytest.mark.parametrize("text", [*FILTERS, *EQUIVALENTS])
def test_tshark_selects_the_same_frames(text, frames, tables, tshark_selects):
    assert selected_both_ways(text, frames, tables) == tshark_selects[EQUIVALENTS.get(text, text)]


@needs_program("tshark")
def test_tshark_selects_the_same_frames_with_generated_filters(frames, tables, tshark_selects):
    assert [text for text in GENERATED if selected_both_ways(text, frames, tables) != tshark_selects[text]] == []
    assert sum(0 < len(tshark_selects[text]) < len(tshark_selects["eth"]) for text in GENERATED) > 150


def test_both_paths_agree_around_the_edges_of_64_bits(frames, tables):
    counts = []
    for draw in map(Random, range(200)):
        left, right = make_wide_number(draw), make_wide_number(draw, 1)
        test = draw.choice([f"< {right}", f"!= {right}", "% 1000003 & 1", "> 0x7fffffffffffffff", "in {-9..0, 5}"])
        counts.append(len(selected_both_ways(f"{left} {test}", frames, tables)))
    assert sum(0 < count < len(frames) for count in counts) > 50


@pytest.fixture
def in_new_york(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EST5EDT,M3.2.0,M11.1.0")
        time.tzset()
        yield
    time.tzset()


@needs_program("tshark")
def test_times_are_local_as_in_tshark(tmp_path, in_new_york):
    # Every half hour, through the end of summer time on 1 November 2026.
    path, times = tmp_path / "times.pcapng", range(1_793_500_000, 1_793_600_000, 1800)
    ibwire.write(path, [(seconds * 10**9 + 5, write_only()) for seconds in times])
    frames = list(ibwire.read(path))
    dates = ["2026-11-01", "2026-11-01 04", "2026-11-01T00:30", "2026-11-01 06:15:39", "Nov  1, 2026 12:00:00.5"]
    texts = [f'frame.time >= "{date}"' for date in dates]
    assert {text: selected(Filter(text), frames) for text in texts} == ask_tshark(path, texts)
    shown = run("tshark", "-r", path, "-Tfields", "-eframe.time").splitlines()
    assert [frame["frame.time"] for frame in frames] == shown
    assert [selected(Filter(f'frame.time == "{date}"'), frames) for date in shown] == [{each.number} for each in frames]


@needs_program("tshark")
def test_protocols_and_data_are_tsharks(tmp_path, frames):
    datagram = IPoIB() / IPv4() / UDP(dst_port=9) / b"data"
    others = [LRH() / BTH(Opcode.UD_SEND_ONLY, dest_qp=9) / DETH() / datagram, IPoIBCapture() / datagram]
    ibwire.write(capture := tmp_path / "more.pcapng", [*frames, *others, Ethernet() / LACP()])
    lines = run("tshark", "-nr", capture, *NO_GUESSING, "-Tfields", "-eframe.protocols", "-edata.data").splitlines()
    for frame, line in zip(ibwire.read(capture), lines, strict=True):
        # tshark takes the last bytes of a truncated frame for its CRC.
        if not frame.packet.stop:
            assert f"{frame['frame.protocols']}\t{(frame['data.data'] or b'').hex()}" == line.removeprefix("erf:")


@needs_program("tshark")
def test_a_listener_selects_as_the_command_line_does(capture, tshark_selects):
    text = "ip.addr != 192.0.2.2"
    shown = run("tshark", "-n", "-r", capture, *OPTIONS, "-Y", text, "-Tfields", "-eframe.number")
    assert set(map(int, shown.split())) == tshark_selects[text]


def test_each_sample_filter_selects_some_frames_and_not_all(frames):
    counts = {text: len(selected(Filter(text), frames)) for text in [*FILTERS, *OWN_FILTERS]}
    assert [text for text, count in counts.items() if count in (0, len(frames))] == []


def test_a_filter_that_holds_closures_pickles(frames):
    wanted = Filter('eth.src[4:] == 0a:01 and frame matches "\\\\x12"')
    assert selected(pickle.loads(pickle.dumps(wanted)), frames) == selected(wanted, frames) != set()
