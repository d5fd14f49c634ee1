"""The index and the results behind `ibwire view`, against the other commands and against tshark."""

import tempfile
import xml.etree.ElementTree as ET
from collections import Counter
from contextlib import contextmanager

import pytest

import ibwire
from ibwire.analysis.browsing.capture import BrowsedCapture
from ibwire.capture.analysis_fields import list_analysis_fields
from ibwire.capture.file_sets import FileSet, make_input
from ibwire.capture.index import FrameIndex
from ibwire.capture.limits import BATCH_LIMITS
from ibwire.capture.reader import Reader, read_records
from ibwire.capture.writer import write_records
from ibwire.cli.render.packet_details import list_frame_tree
from ibwire.cli.view.field_tree import make_filter
from ibwire.codec import registry
from ibwire.codec.spec import BitRange
from ibwire.filters import Filter
from ibwire.headers import BTH, DCETH, UDP, Ethernet, IPv4
from ibwire.style import Style

from support import NO_GUESSING, PCAPS, needs_program, run, shared_captures
from support.viewing import in_event_loop, view

NAMES = (
    "rxe-loss.pcap.gz rxe-nvme-loss.pcap.gz rxe-nfs4.pcap.gz rxe-rping-ipv6.pcap native.pcap mirror.pcap pauses.pcap"
)
BUNDLED = [pytest.param(PCAPS / name, id=name) for name in [*NAMES.split(), "ibsim-irregular-diags.pcap.gz"]]

# It adds the reserved byte to the first, and has a field for each item of the second.
OTHERWISE_IN_TSHARK = ("pfc.enable", "linear_forwarding.ports")


@contextmanager
def browse(path):
    with path.open("rb") as file, tempfile.TemporaryFile() as index:
        files = FileSet([make_input(path)], on_damage=lambda error: None)
        capture = BrowsedCapture(files, FrameIndex(str(path), file.fileno(), index.fileno()))
        yield capture, capture.load(lambda part: None)


@pytest.fixture
def _small_batches(monkeypatch):
    monkeypatch.setattr(Reader.batches, "__defaults__", (BATCH_LIMITS._replace(max_frames=97, min_run=4),))


def describe(frame):
    return frame._record, frame.packet._stack.placed, frame["frame.time_relative"], frame["frame.time_delta"]


@pytest.mark.usefixtures("_small_batches")
@pytest.mark.parametrize("suffix", [".pcap", ".pcapng", ".pcapng.gz"])
@pytest.mark.parametrize("source", BUNDLED[:5])
def test_any_frame_is_what_read_gives(source, suffix, tmp_path):
    records = [
        each._replace(comment=f"é{each.number}" if each.number % 50 == 1 else None) for each in read_records(source)
    ]
    write_records(path := tmp_path / f"copy{suffix}", records)
    expected = list(map(describe, ibwire.read(path)))
    with browse(path) as (capture, _):
        assert len(capture.index.parts) >= len(expected) // 97
        assert [describe(capture.index.read_frame(at + 1)) for at in range(len(capture.index))] == expected
        assert [describe(each) for table in capture.select([], lambda _: None) for each in table.frames()] == expected


def test_a_port_that_is_found_late_is_read_from_the_same_frame(tmp_path):
    start = Ethernet() / IPv4(src="10.0.0.1", dst="10.0.0.2") / UDP(dst_port=5000)
    packets = [*[start / bytes(40)] * 600, *(start / BTH(opcode=4, psn=psn) for psn in range(50))]
    ibwire.write(path := tmp_path / "port.pcap", packets)
    with browse(path) as (capture, _):
        assert [describe(capture.index.read_frame(at + 1)) for at in range(650)] == list(
            map(describe, ibwire.read(path))
        )


@pytest.mark.usefixtures("_small_batches")
@pytest.mark.parametrize("path", [*BUNDLED, PCAPS / "rxe-allreduce-late.pcap.gz"])
def test_the_results_are_those_of_the_other_commands(path):
    report, messages, ios = ibwire.analyze(path), ibwire.messages(path).collect(), ibwire.io(path).collect()
    with browse(path) as (capture, results):
        assert results.report.findings == report.findings
        assert list(results.report.connections) == list(report.connections)
        assert [each.steps for each in results.report.jobs] == [each.steps for each in report.jobs]
        assert results.list_messages(0, results.count_messages()) == messages.to_dicts()
        assert results.list_messages(3, 9) == messages[3:9].to_dicts()
        slowest = messages.sort("latency_ns", descending=True, nulls_last=True, maintain_order=True)
        assert results.list_messages(0, 9, "latency") == slowest[:9].to_dicts()
        own = results.list_ios(0, results.count_ios())
        assert [(each.io, each.latency_ns, each.status) for each in own] == ios["io", "latency_ns", "status"].rows()
        frames = list(ibwire.read(path))[::7]
        assert capture.look_up([each.number for each in frames]) == {
            each.number: {name: each.all(name) for name in list_analysis_fields() if each.all(name)} for each in frames
        }


@pytest.mark.parametrize("path", BUNDLED)
def test_the_filter_of_each_line_selects_its_frame(path):
    frames = {each.packet._stack: each for each in ibwire.read(path)}.values()
    lines = [(frame, line) for frame in frames for line in list_frame_tree(frame, Style(), with_analysis=True)]
    assert all(make_filter(line) for _, line in lines if isinstance(line.place, BitRange))
    assert [text for frame, line in lines if not Filter(text := make_filter(line)).matches(frame)] == []


@needs_program("tshark")
@pytest.mark.parametrize("path", [*BUNDLED, *shared_captures()])
def test_a_field_has_the_bytes_that_tshark_gives_it(path):
    packets = ET.fromstring(run("tshark", "-n", "-r", path, "-c", "60", "-T", "pdml", *NO_GUESSING))
    wrong, compared = set(), Counter()
    for frame, packet in zip(ibwire.read(path), packets, strict=False):
        if DCETH in frame.packet:  # which tshark takes for RD
            continue
        theirs = {}
        for each in packet.iter("field"):
            start, size = int(each.get("pos", 0)), int(each.get("size", 0))
            theirs.setdefault(each.get("name"), set()).add((start, start + size))
        for line in list_frame_tree(frame, Style()):
            if not isinstance(bits := line.place, BitRange) or line.name in OTHERWISE_IN_TSHARK:
                continue
            aliases = registry.lookup(line.name)[0].aliases
            places = {place for alias in aliases for place in theirs.get(alias, ())}
            compared[line.name] += bool(places)
            # tshark gives a few bits the whole word that they are in.
            is_inside = any(start <= bits.start and bits.stop <= stop for start, stop in places)
            if places and bits[:2] not in places and not (is_inside and bits.mask.bit_length() % 8):
                wrong.add((line.name, bits[:2], *sorted(places)))
    assert wrong == set()
    assert compared.total() or path.stem in ("ib-ibdump-empty", "rocev2-hw-mirror-dc-write")


@needs_program("tshark")
@pytest.mark.parametrize("name", ["rxe-rping-ipv6.pcap", "native.pcap"])
@in_event_loop
async def test_the_highlight_is_on_the_bytes_that_tshark_shows(name):
    packet = ET.fromstring(
        run("tshark", "-n", "-r", PCAPS / name, "-Y", "infiniband.reth", "-T", "pdml", *NO_GUESSING)
    )[0]
    values = {each.get("name"): each.get("value") for each in packet.iter("field")}
    async with view(PCAPS / name, filter_text="reth") as user:
        await user.press("e")
        for field in ("bth.dest_qp", "bth.psn", "reth.va", "reth.r_key", "ipv6.src" if "ipv6" in name else "lrh.dlid"):
            await user.choose_field(field)
            lines, expected = (
                user.read_highlighted(user.panes.dump),
                values[next(iter(registry.lookup(field)[0].aliases))],
            )
            assert "".join(digits for digits, _ in lines).replace(" ", "") == expected
            assert len("".join(text for _, text in lines)) == len(expected) // 2
