"""Each filter of the table, against tshark."""

import pickle
from collections import defaultdict

import pytest

import ibwire
from ibwire.filters import Filter

from support import NO_GUESSING, needs_program, run
from support.filter_table import EQUIVALENTS, FILTERS, OWN_FILTERS, write_capture

# Without these, tshark finds IP and other headers in payloads.
OPTIONS = [*NO_GUESSING, "--disable-heuristic=eth_over_ib"]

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
def tshark_selects(capture):
    texts = [*FILTERS, *EQUIVALENTS.values()]
    script = capture.with_name("listeners.lua")
    script.write_text("taps = {}" + "".join(LISTENER.format(index=i, text=text) for i, text in enumerate(texts)))
    numbers = defaultdict(set)
    for line in run("tshark", "-nq", "-r", capture, *OPTIONS, "-X", f"lua_script:{script}").splitlines():
        index, number = map(int, line.split())
        numbers[texts[index]].add(number)
    return numbers


def selected(wanted, frames):
    return {frame.number for frame in frames if wanted.matches(frame)}


@needs_program("tshark")
@pytest.mark.parametrize("text", [*FILTERS, *EQUIVALENTS])
def test_tshark_selects_the_same_frames(text, frames, tshark_selects):
    assert selected(Filter(text), frames) == tshark_selects[EQUIVALENTS.get(text, text)]


@needs_program("tshark")
def test_a_listener_selects_as_the_command_line_does(capture, tshark_selects):
    text = "ip.addr != 192.0.2.2"
    shown = run("tshark", "-n", "-r", capture, *OPTIONS, "-Y", text, "-Tfields", "-eframe.number")
    assert set(map(int, shown.split())) == tshark_selects[text]


def test_each_sample_filter_selects_some_frames_and_not_all(frames):
    counts = {text: len(selected(Filter(text), frames)) for text in [*FILTERS, *OWN_FILTERS]}
    assert [text for text, count in counts.items() if count in (0, len(frames))] == []


def test_filters_and_their_trees_pickle():
    for wanted in map(Filter, [*FILTERS, *OWN_FILTERS]):
        assert pickle.loads(pickle.dumps(wanted)).tree == pickle.loads(pickle.dumps(wanted.tree)) == wanted.tree
