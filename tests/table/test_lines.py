"""The lines that are written for a table: its cells, the loop that writes them, and the listing's options."""

import subprocess
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ibwire
from ibwire import Frame, Packet, bulk
from ibwire.bulk import line_writer
from ibwire.capture import files
from ibwire.capture.batch import Batch
from ibwire.capture.record import MAX_TIME_NS, MIN_TIME_NS, Record
from ibwire.cli.render.summary import format_summary_line
from ibwire.cli.render.summary_table import format_summary_lines
from ibwire.cli.render.times import TimeColumn
from ibwire.codec import registry
from ibwire.codec.forms import Unsigned
from ibwire.codec.spec import BitRange, PlacedHeader
from ibwire.codec.templates import Template
from ibwire.headers import BTH, LRH, RETH, Opcode
from ibwire.style import Style
from ibwire.table import summary
from ibwire.table.lines import NEWLINE, Cell, Texts, format_lines
from ibwire.table.table import Table

from support import IBWIRE, PCAPS, ibwire_command
from support.in_process import output_of
from support.packets import write_only

WRITERS = pytest.mark.parametrize(
    "writer", [line_writer, bulk.interpret("line_writer")], ids=["installed", "interpreted"]
)


def to_table(frames):
    return Table(Batch.of(Record(number, 0, data, len(data), "unknown") for number, data in enumerate(frames, 1)))


@WRITERS
@given(st.lists(st.integers(0, 2**64 - 1) | st.sampled_from([9, 10, 15, 16, 10**19, 2**64 - 1]), min_size=1))
def test_numbers_are_written_as_python_writes_them(writer, numbers):
    frames, whole = to_table(each.to_bytes(8) for each in numbers).dissections, BitRange(0, 8, 0, 2**64 - 1)
    cells = [
        *(Cell(" ", whole, form) for form in ("", "5", "09", "24", "#x")),
        Cell(" →", BitRange(6, 8, 7, 3), Texts(["", "one", "två", "3"])),
        Cell(" odd=", np.array([each % 100 if each % 2 else -1 for each in numbers]), ""),
        NEWLINE,
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bulk, "write_lines", writer.write_lines)
        assert str(format_lines(frames, [cells]), "utf-8") == "".join(
            f" {n} {n:5} {n:09} {n:24} {n:#x} →{['', 'one', 'två', '3'][n >> 7 & 3]}{f' odd={n % 100}' * (n % 2)}\n"
            for n in numbers
        )


def write_two_lines(writer, size=12, layouts=(0, 0), order=(0, 1, -1), values=(1, 0), bounds=(0, 1, 3), **changes):
    first = {"before": 0, "next": -1, "start": 0, "stop": 2, "shift": 0, "bits": 16, "base": 10, "fill": 32, "width": 3}
    cells = np.array([[*(first | {"first": 0} | changes).values()], [0, 0, 0, 0, 0, 0, 0, 0, 0, 0]], np.int64)
    layouts, order, values, bounds = (np.array(each, np.int64).data for each in (layouts, order, values, bounds))
    out, heads = bytearray(size), np.array([[0, 7], [1, 0]], np.uint8).data
    return out[: writer.write_lines(memoryview(out), heads, layouts, order, cells.data, values, b"abc", bounds)]


@WRITERS
@pytest.mark.parametrize(
    "fault",
    [
        *({"size": size} for size in range(13)),
        *({name: value} for name in ("before", "next", "stop", "width") for value in (99, 2**63 - 1)),
        *({name: -2} for name in ("before", "start")),
        {"base": 0},
        {"layouts": (0,)},
        {"order": (2, -1)},
        {"values": (1,)},
        {"values": (2, 0)},
        {"bounds": (0, 1, 4)},
        {"bounds": (-1, 1, 3)},
        {"bounds": (2, 1, 3)},
    ],
    ids=str,
)
def test_the_loop_refuses_what_lies_outside_a_buffer(writer, fault):
    assert write_two_lines(writer, size=13) == b"a  7abca256aa"
    with pytest.raises(ValueError, match="outside its buffer"):
        write_two_lines(writer, **{"size": 13, **fault})


def test_every_template_reads_only_what_a_cell_can():
    templates = [(spec, each) for spec in registry.SPECS.values() for each in (spec.cls.summary, spec.cls._summary_tag)]
    pieces = [(spec, piece) for spec, each in templates if isinstance(each, Template) for piece in each.pieces]
    assert len(pieces) > 40
    for spec, (_, name, number_format, word) in pieces:
        if name:
            member = spec.fields[name]
            bits = PlacedHeader(spec, 0).bits(member)
            assert (member in spec.fixed, type(member.form), bits.stop - bits.start <= 8) == (True, Unsigned, True)
            assert member.form.bits <= 12 if word else number_format in ("", "#x")


TIMES = st.integers(MIN_TIME_NS, MAX_TIME_NS) | st.sampled_from([None, MIN_TIME_NS, MAX_TIME_NS, 0, 1, 10**9, -1])


@given(st.lists(TIMES, min_size=1, max_size=9), st.sampled_from(["r", "d", "dd", "e", "a", "adoy", "ud"]), st.data())
def test_times_are_the_same_in_tables(times, kind, data):
    first_ns = previous_ns = next((each for each in times if each is not None), None)
    ours, theirs, by_table, by_frame = b"", "", TimeColumn(kind), TimeColumn(kind)
    for start in range(0, len(times), 4):
        records = [Record(start + at + 1, ns, b"", 0, "unknown") for at, ns in enumerate(times[start : start + 4])]
        is_shown = np.array([data.draw(st.booleans()) for _ in records])
        ours += format_summary_lines(Table(Batch.of(records), first_ns, previous_ns).where(is_shown), Style(), by_table)
        for record, shows in zip(records, is_shown, strict=True):
            if shows:
                theirs += format_summary_line(Frame(record, first_ns, previous_ns), Style(), by_frame) + "\n"
            previous_ns = previous_ns if record.time_ns is None else record.time_ns
    assert ours.decode() == theirs


@pytest.mark.parametrize(
    "options",
    ["", "--color always", "-t dd -Y aeth", "-t ud", "-2", "-2 --color always", "-e _ws.col.Info -e _ws.col.Source"],
)
def test_dissect_lists_the_same_by_frames_and_by_tables(options, monkeypatch):
    paths = [PCAPS / f"{name}.pcap" for name in ("rxe-injected-faults", "mirror", "native", "pauses")]
    by_frames = [output_of("dissect", path, *options.split()) for path in paths]
    monkeypatch.setattr(files.FrameReader, "first_frames", lambda self: self.frames(1))
    assert [output_of("dissect", path, *options.split()) for path in paths] == by_frames
    assert ("[retransmission]" in by_frames[0]) == ("-2" in options)


@pytest.mark.parametrize("snap_length", [56, 128, 9000])
@pytest.mark.parametrize("link", ["ethernet", "infiniband"])
def test_no_python_runs_for_each_packet(link, snap_length, monkeypatch):
    def make_record(number):
        packet = write_only(bytes(number), psn=number)
        if link == "infiniband":
            packet = Packet([LRH(slid=number), BTH(Opcode.RC_RDMA_WRITE_ONLY, psn=number), RETH(number)], bytes(number))
        return Record(number, number, bytes(packet)[:snap_length], packet.wire_length, link)

    table = Table(Batch.of(map(make_record, range(1, 1000))))
    spies = [Mock(wraps=summary.format_status), Mock(wraps=summary.summarize_header)]
    monkeypatch.setattr(summary, "format_status", spies[0])
    monkeypatch.setattr(summary, "summarize_header", spies[1])
    assert bytes(format_summary_lines(table, Style())).count(b"\n") == 999
    assert 0 < sum(each.call_count for each in spies) < 100


PLUGIN = """
from construct import Int32ub
from ibwire.declare import Header, field, header
from ibwire.headers import RETH, define_opcode

@header("probe", "Probe", size=4)
class Probe(Header):
    tag: int = field(Int32ub, "Tag", default=0)

    def summary(self):
        return f"tag\\n{self.tag % 7}" if self.tag % 7 else ""

@header("plain", "Plain {header}", size=4)
class Plain(Header):
    value: int = field(Int32ub, "Value", default=0)

define_opcode(0xE0, "PROBE", Probe, Plain, RETH)
"""


def test_a_plugin_words_its_own_summary_in_a_large_capture(tmp_path):
    (tmp_path / "probe.py").write_text(PLUGIN)
    count, start = files.FRAMES_BEFORE_TABLES + 500, write_only(b"").headers[:3]
    ibwire.write(tmp_path / "a.pcap", [Packet([*start, BTH(0xE0)], at.to_bytes(4) + bytes(20)) for at in range(count)])
    listed = ibwire_command("--plugin", tmp_path / "probe.py", "dissect", tmp_path / "a.pcap").stdout.splitlines()
    assert [line.partition(" psn=0")[2] for line in listed] == [
        f" tag\\n{at % 7}" * bool(at % 7) + " Plain {header} va=0x0 r_key=0x0 dma_length=0 icrc=good"
        for at in range(count)
    ]


def test_tables_are_printed_in_the_encoding_of_the_output(tmp_path, monkeypatch):
    ibwire.write(tmp_path / "a.pcap", [write_only(b"")] * (files.FRAMES_BEFORE_TABLES + 1))
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    listed = subprocess.run([*IBWIRE, "dissect", tmp_path / "a.pcap"], capture_output=True, check=True).stdout
    assert listed.decode("ascii") == output_of("dissect", tmp_path / "a.pcap").replace("→", "?")


@pytest.mark.parametrize(
    ("count", "last", "singly"), [(3000, None, 3000), (5000, None, 100), (5000, 3000, 3000), (50, None, 50)]
)
def test_few_frames_of_a_large_file_are_decoded_singly(count, last, singly, tmp_path):
    ibwire.write(tmp_path / "a.pcap", [write_only(b"")] * count)
    with files.open_frame_reader(tmp_path / "a.pcap") as reading:
        reading.last = last
        assert len(list(reading.first_frames())) == singly
