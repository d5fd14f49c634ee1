"""The files that `ibwire view` opens and saves, and what is in them."""

import asyncio
import gzip
import os
import threading

import pytest

import ibwire
from ibwire.analysis.browsing.capture import BrowsedCapture
from ibwire.capture.reader import read_records
from ibwire.capture.record import Record
from ibwire.capture.writer import write_records
from ibwire.cli.view.text import to_segments
from ibwire.craft import management
from ibwire.headers import NodeDescription

from support import PCAPS, needs_program, run
from support.in_process import output_of
from support.viewing import in_event_loop, view

LOSS = PCAPS / "rxe-loss.pcap.gz"
PLAIN = gzip.decompress(LOSS.read_bytes())
HOSTILE = "[b]A[/b][/x][@click=app.quit]\x1b[7m\x1b[0m\x1b]0;t\x07\x9b\u202e"
ESCAPED = r"[b]A[/b][/x][@click=app.quit]\x1b[7m\x1b[0m\x1b]0;t\x07\x9b\u202e"


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def list_packets(path):
    return [(each.time_ns, each.data, each.link) for each in read_records(path)]


@pytest.mark.parametrize("name", ["part.pcap", "part.pcapng.zst"])
@pytest.mark.parametrize("source", [LOSS, PCAPS / "native.pcap"], ids=["RoCE", "ERF"])
@in_event_loop
async def test_saving_writes_what_rewrite_does(source, name):
    text = "rdma.connection == 1"
    output_of("rewrite", source, f"other-{name}", "-Y", text)
    async with view(source, filter_text=text) as user:
        await user.answer("s", name)
        assert f"Saved {len(user.shown)} frames as {name}" in user.read()
    assert list_packets(name) == list_packets(f"other-{name}") != []


@pytest.mark.parametrize("typed", ["'my part.pcapng.gz'", '"my part.pcapng.gz"', "~/my part.pcapng.gz"])
@in_event_loop
async def test_a_name_may_be_typed_as_for_a_shell(typed, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    async with view(LOSS) as user:
        await user.answer("s", typed)
    assert gzip.decompress((tmp_path / "my part.pcapng.gz").read_bytes()).startswith(b"\n\r\r\n")


@needs_program("tshark")
@in_event_loop
async def test_tshark_reads_what_was_saved():
    async with view(LOSS, filter_text="aeth.syndrome == 0x60") as user:
        await user.answer("ctrl+s", "naks.pcapng")
    assert run("tshark", "-r", "naks.pcapng", "-Tfields", "-einfiniband.bth.psn").split() == ["10697079", "10697146"]


@in_event_loop
async def test_saving_never_replaces_the_input_and_asks_about_other_files(tmp_path):
    (capture := tmp_path / "in.pcap").write_bytes(PLAIN)
    (tmp_path / "soft.pcap").symlink_to(capture)
    (tmp_path / "hard.pcap").hardlink_to(capture)
    (other := tmp_path / "other.pcap").write_text("mine")
    os.mkfifo("fifo")
    before = set(tmp_path.iterdir())
    async with view("in.pcap", filter_text="aeth") as user:
        refusals = dict.fromkeys(("in.pcap", "soft.pcap", "hard.pcap"), "it is the capture that is being viewed")
        for name, cause in (refusals | dict.fromkeys((".", "fifo"), "it is not a regular file")).items():
            await user.answer("s", name)
            assert f"{name}: cannot write: {cause}" in user.read()
            await user.press("escape")
        await user.answer("s", "no/out.pcap")
        assert "no/out.pcap: cannot write: No such file or directory" in user.read()
        await user.answer("s", "other.pcap")
        assert "That file exists. Replace it?" in user.read()
        await user.press("enter")
        assert other.read_text() == "mine"
        await user.answer("s", "other.pcap")
        await user.press("y", "enter")
        assert len(list_packets(other)) == len(user.shown)
    assert (capture.read_bytes(), set(tmp_path.iterdir())) == (PLAIN, before)


@pytest.mark.parametrize("keys", [["escape"], ["q", "Q"]])
@in_event_loop
async def test_a_save_that_is_stopped_leaves_nothing(keys, tmp_path, monkeypatch):
    started, ended = threading.Event(), threading.Event()

    def select_for_ever(self, filters, progress):
        started.set()
        while not ended.wait(0.01):
            progress(1)
        yield

    async with view(LOSS) as user:
        monkeypatch.setattr(BrowsedCapture, "select", select_for_ever)
        await user.pilot.press(*"sx", "enter")
        assert await asyncio.to_thread(started.wait, 60)
        assert list(tmp_path.iterdir())
        await user.pilot.press(*keys)
        assert ("The save was stopped" in user.panes.message) == (keys == ["escape"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "data", "frames", "message"),
    [
        ("none.pcap", PLAIN[:24], 0, "0 frames"),
        ("cut.pcap", PLAIN[:-10], 349, "cut.pcap: frame 350: "),
        ("cut.pcap.gz", gzip.compress(PLAIN, 0)[:-18], 349, "cut.pcap.gz: frame 350: "),
        ("bad.pcap", PLAIN + b"\xff" * 100, 350, "bad.pcap: frame 351: "),
        ("bad.pcap", PLAIN[:24] + b"\xff" * 100, 0, "bad.pcap: frame 1: "),
    ],
    ids=["no frames", "cut", "cut gzip", "damaged", "damaged at once"],
)
@in_event_loop
async def test_good_frames_are_shown_and_damage_is_named(name, data, frames, message, tmp_path):
    (tmp_path / name).write_bytes(data)
    async with view(name) as user:
        count = user.panes.packets.count()
        assert count == frames
        for key in "23456", "1Gjarcme":
            await user.press(*key)
        assert message in user.read()
        assert ("only the frames before that" in " ".join(user.read().split())) == (name == "bad.pcap")
        assert "bug" not in user.read()
        assert not count or user.row.startswith(str(count))
        await user.answer("s", "good.pcap")
    assert list_packets("good.pcap") == list_packets(LOSS)[:count]


@in_event_loop
async def test_a_file_that_is_written_over_is_not_misread(tmp_path):
    (capture := tmp_path / "ring.pcap").write_bytes(PLAIN)
    async with view("ring.pcap") as user:
        capture.write_bytes(PLAIN[:24] + PLAIN[:23:-1])
        await user.press("G")
        assert "ring.pcap: the file has changed since it was read" in user.read()
        assert user.row.split() == ["350", "cannot", "be", "read"]
        await user.answer("s", "out.pcap")
        assert "the file has changed" in user.panes.message
    assert not (tmp_path / "out.pcap").exists()


@in_event_loop
async def test_text_from_a_capture_stays_text(tmp_path):
    packet = management.request(NodeDescription(description=HOSTILE))
    records = [Record(1, 0, bytes(packet), len(bytes(packet)), packet.link, comment=HOSTILE + "\nB")]
    name = "[b]A[\x1b[7m].pcapng"
    write_records(name, records)
    async with view(name, (250, 150)) as user:
        await user.press("e")
        assert user.read(user.panes.fields).count(ESCAPED) >= 2
        assert f"Comment: {ESCAPED}\\nB" in user.read()
        assert r"[b]A[\x1b[7m].pcapng" in user.read()
        await user.choose_field("node_description.description")
        assert len(user.read_highlighted(user.panes.fields)) == 1
        await user.press("equals_sign")
        assert "[b]A[/b][/x]" in user.read().split("\n")[1]
        await user.press("enter")
        assert user.shown == [1]
        await user.answer("slash", "[/x][b]nowhere")
        assert "Not found below: [/x][b]nowhere" in user.read()
        for key in "123456":
            await user.press(key)
            assert all(each.isprintable() for each in user.read().split("\n"))


@in_event_loop
async def test_an_nfs_name_and_a_host_name_stay_text(tmp_path):
    data = gzip.decompress((PCAPS / "rxe-nfs3.pcap.gz").read_bytes())
    frame = next(each for each in ibwire.read(PCAPS / "rxe-nfs3.pcap.gz") if len(each["nfs.name"] or "") >= 4)
    name = frame["nfs.name"].encode()
    (tmp_path / "nfs.pcap").write_bytes(data.replace(frame.data, frame.data.replace(name, b"[/]\x1b" + name[4:])))
    (tmp_path / "hosts").write_text("192.0.2.1 [/x][b]one\n")
    async with view("nfs.pcap", (250, 150), f"frame.number == {frame.number}", hosts="hosts") as user:
        assert r"[/]\x1b" in user.row
        assert r"[/]\x1b" in user.read(user.panes.fields)
        await user.press("3")
        assert "[/x][b]one" in user.row


def test_escapes_that_a_renderer_let_through_would_be_shown():
    segments = list(to_segments("\x1b[2J\x1b[1ma\x07\x1b[0m\x1b[5mb\x1b[0m\r"))
    assert "".join(each.text for each in segments) == r"\x1b[2Ja\x07\x1b[5mb\x1b[0m\r"
    assert [each.text for each in segments if each.style] == [r"a\x07"]
