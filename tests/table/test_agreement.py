"""The column decoder, and all that is built on it, gives what the packet decoder gives."""

import io
import random
from collections import Counter, defaultdict
from decimal import Decimal
from functools import cache

import numpy as np
import pytest
from bulk.switching import use_loops
from hypothesis import given, settings
from hypothesis import strategies as st

import ibwire
from ibwire import bulk
from ibwire.analysis.check.batch import classify
from ibwire.analysis.check.checker import Checker, check_tables
from ibwire.capture.batch import Batch
from ibwire.capture.file_sets import FileSet
from ibwire.capture.files import FrameReader, open_frame_reader
from ibwire.capture.record import Metadata, Record
from ibwire.cli.render.field_lines import FieldLayout
from ibwire.cli.render.field_table import format_field_lines
from ibwire.cli.render.summary import format_summary_line
from ibwire.cli.render.summary_table import format_summary_lines
from ibwire.codec import registry
from ibwire.codec.spec import BitRange
from ibwire.filters import Filter
from ibwire.fuzzing.strategies import rdma_packets
from ibwire.headers import AETH, BTH, DETH, GRH, LRH, RETH, UDP, VXLAN, Ethernet, IPv4, IPv6, Opcode
from ibwire.headers.rules import validate
from ibwire.style import Style
from ibwire.table.columns import factorize
from ibwire.table.dataframes import build_schema, is_list_column, lookup_field, to_data_frame
from ibwire.table.frame_bytes import FrameBytes
from ibwire.table.pipeline import read_tables
from ibwire.table.selection import apply_filter
from ibwire.table.table import Table, has_field
from ibwire.transport.columns import extract_records

from support import PCAPS, filter_table, shared_captures
from support.damage import damaged_frames
from support.packets import write_only

NAMES = [entry.name for entry in registry.iter_named_values(with_analysis=False)]
SCHEMA = build_schema(NAMES)
FILTERS = [*filter_table.FILTERS, *filter_table.OWN_FILTERS]
parsed = cache(Filter)
needs_compiled_loops = pytest.mark.skipif(not bulk.IS_COMPILED, reason="needs a C compiler at installation")


class Records:
    """Stands in for a capture's reader, so that any record can be tried."""

    name, size, metadata = "records", None, Metadata()

    def __init__(self, records, size):
        self._records, self._size = records, size

    def records(self, limit):
        return self._records

    def batches(self):
        return (Batch.of(self._records[at : at + self._size]) for at in range(0, len(self._records), self._size))


VALID = rdma_packets().map(lambda packet: (packet.link, bytes(packet)))
FRAMES = st.lists(VALID | damaged_frames(), min_size=1, max_size=12)
CHANGES = st.lists(st.tuples(st.integers(0, 90), st.integers(0, 255)), max_size=2)
ABOUT = st.tuples(
    st.none() | st.integers(0, 2**62),
    st.sampled_from([0, 0, 4, 900]),
    st.integers(0, 3),
    st.none() | st.text(max_size=4),
)


@st.composite
def captures(draw):
    """As frames, and as tables."""
    frames = draw(FRAMES)
    # Near twins land in one group, where a byte that was overlooked would show.
    for link, data in frames[:]:
        for at, value in draw(CHANGES):
            frames.append((link, data[:at] + bytes([value]) + data[at + 1 :]))
    records = []
    for number, (link, data) in enumerate(frames, 1):
        time_ns, lost, interface, comment = draw(ABOUT)
        records.append(Record(number, time_ns, data, len(data) + lost, link, interface, comment))
    reader, ports = Records(records, draw(st.sampled_from([1000, 5]))), draw(st.sampled_from([(), (4792,)]))
    return list(FrameReader(reader, ports).frames()), list(read_tables(FrameReader(reader, ports)))


def both_ways(path):
    with open_frame_reader(path) as reading:
        return list(ibwire.read(path)), list(read_tables(reading))


def frozen(value):
    return tuple(map(frozen, value)) if isinstance(value, list) else value


def names_in(frames, *, aliases=False):
    """Those that some frame may have a value for."""
    absent = set(registry.SPECS) - {header._spec.name for frame in frames for header in frame.packet.headers}
    entries = [entry for entry in registry.iter_named_values(with_analysis=False) if entry.group not in absent]
    return [name for entry in entries for name in (entry.name, *(entry.aliases if aliases else ()))]


def assert_same_columns(frames, some_tables):
    parts = [to_data_frame(table, SCHEMA) for table in some_tables]
    assert all(part.schema == SCHEMA for part in parts)
    filled = {
        name for part in parts for name, nulls in zip(NAMES, part.null_count().row(0), strict=True) if nulls < len(part)
    }
    rows_with = defaultdict(set)
    for row, frame in enumerate(frames):
        for header in frame.packet.headers:
            rows_with[header._spec.name].add(row)
    for name in filled | set(names_in(frames)):
        group, has_many, theirs = lookup_field(name).group, is_list_column(name), [None] * len(frames)
        # A frame without the header must have no value, and asking each of them would be most of the time.
        for row in rows_with[group] if group in registry.SPECS else range(len(frames)):
            theirs[row] = tuple(frames[row].all(name)) or None if has_many else frames[row][name]
        assert [frozen(value) for part in parts for value in part[name].to_list()] == theirs, name


def assert_same_lines(frames, some_tables, style):
    ours = b"".join(format_summary_lines(table, style) for table in some_tables).decode()
    assert ours.splitlines() == [format_summary_line(frame, style) for frame in frames]


def assert_same_report(frames, some_tables, **limits):
    """Whatever the size of the batches; and with the verdicts and problems that each packet has alone."""

    def report(source):
        checker = Checker(**limits)
        for table in source:
            checker.add(classify(table))
        return checker.report(FileSet([]))

    many = report(some_tables)
    if len(frames) <= 100:
        singles = [Table(Batch.of([each._record]), udp_ports=each._udp_ports) for each in frames]
        found = {number: table.found_ports for table in some_tables for number in table.batch.first_number + table.rows}
        for table, frame in zip(singles, frames, strict=True):
            table.found_ports = found[frame.number]
        assert many == report(singles)
    for crc in ("icrc", "vcrc", "lpcrc"):
        statuses = Counter(verdict.status for each in frames if (verdict := getattr(each.packet, crc)))
        assert +Counter(vars(getattr(many, crc))) == statuses
    expected = Counter(problem.code for each in frames for problem in validate(each.packet))
    assert {code: sum(each.count for each in many.findings if each.code == code) for code in expected} == expected


def assert_same_selection(frames, some_tables, wanted):
    ours = [frame.number for table in some_tables for frame in apply_filter(table, wanted).frames()]
    assert ours == [frame.number for frame in frames if wanted.matches(frame)], wanted.text


@settings(max_examples=2 * settings.default.max_examples)
@given(captures())
def test_every_column_equals_the_decoded_field(capture):
    assert_same_columns(*capture)


@settings(max_examples=4 * settings.default.max_examples)
@given(captures(), st.sampled_from([Style(), Style(color=True, link_rate=10**11)]))
def test_summaries_and_check_agree_with_the_packet_decoder(capture, style):
    assert_same_lines(*capture, style)
    assert_same_report(*capture)


LAYOUTS = st.builds(
    FieldLayout, separator=st.sampled_from("\t,"), occurrence=st.sampled_from("afl"), quote=st.sampled_from(["", "'"])
)


@given(captures(), LAYOUTS)
def test_field_lines_agree_with_the_packet_decoder(capture, layout):
    frames, some_tables = capture
    names = [*names_in(frames, aliases=True), "bth", "ip", "cm_lap.sl"]
    ours = "".join(format_field_lines(table, names, layout) for table in some_tables)
    assert ours.split("\n")[:-1] == [layout.line(frame, names) for frame in frames]


@given(captures())
def test_filters_select_the_same_damaged_frames(capture):
    for text in FILTERS:
        assert_same_selection(*capture, parsed(text))


def test_filters_select_the_same_frames_of_the_sample_capture(tmp_path):
    filter_table.write_capture(tmp_path / "filters.pcapng")
    capture = both_ways(tmp_path / "filters.pcapng")
    for text in FILTERS:
        assert_same_selection(*capture, parsed(text))


@pytest.mark.parametrize("path", [*shared_captures(), *PCAPS.glob("*.pcap*")], ids=lambda path: path and path.stem)
def test_tables_agree_with_the_packet_decoder_on_real_captures(path):
    capture = both_ways(path)
    assert_same_columns(*capture)
    assert_same_lines(*capture, Style())
    assert_same_report(*capture)


def describe_tables(some_tables):
    """All that the loops have a part in."""
    names = names_in([frame for table in some_tables for frame in table.frames()])
    frames = [to_data_frame(table, build_schema(names)).rows() for table in some_tables]
    records = [extract_records(table, 0).records.tolist() for table in some_tables]
    return frames, records, check_tables(some_tables).report(FileSet([]))


def assert_same_when_interpreted(read):
    compiled = describe_tables(read())
    with use_loops("python"):
        assert describe_tables(read()) == compiled


@needs_compiled_loops
@given(captures())
def test_the_interpreted_loops_agree_with_the_compiled(capture):
    batches, ports = [table.batch for table in capture[1]], capture[1][0].udp_ports
    assert_same_when_interpreted(lambda: [Table(each, udp_ports=ports) for each in batches])


@needs_compiled_loops
@pytest.mark.parametrize("path", [*shared_captures(), *PCAPS.glob("*.pcap*")], ids=lambda path: path and path.stem)
def test_the_interpreted_loops_agree_on_real_captures(path):
    def read():
        with open_frame_reader(path) as reading:
            return list(read_tables(reading))

    assert_same_when_interpreted(read)


CARRIERS = [
    [Ethernet(), IPv4(), UDP()],
    [Ethernet(), IPv4(), UDP(), VXLAN(), Ethernet(), IPv6(), UDP()],
    [Ethernet(), GRH()],
    [LRH(vl=15)],
    [LRH(), GRH()],
]
OPERATIONS = [
    [BTH(Opcode.RC_RDMA_WRITE_ONLY), RETH()],
    [BTH(Opcode.RC_RDMA_WRITE_FIRST), RETH()],
    [BTH(Opcode.RC_ATOMIC_WRITE), RETH()],
    [BTH(Opcode.RC_SEND_LAST)],
    [BTH(Opcode.RC_ACKNOWLEDGE), AETH()],
    [BTH(Opcode.UD_SEND_ONLY), DETH(src_qp=9)],
]


def vary_lengths(draw, headers):
    """A record whose lengths are each right, or lie near another of them."""
    size = draw.choice([0, 0, 1, 3, 4, 8, 9, 252, 256, 260, 512, 4096, 4100])
    packet = ibwire.Packet(headers, bytes(size))
    stack, data = ibwire.decode(bytes(packet), packet.link)._stack, bytearray(bytes(packet))

    def near(number):
        return max(0, number + draw.choice([-8, -4, -3, -2, -1, 0, 1, 2, 4, 8]))

    marks = [len(data), len(data), stack.size, stack.size + size]
    for bound in (bound for placed in stack.placed if (bound := placed.length_field) and draw.random() < 0.15):
        bound.bits.write(data, max(0, near(draw.choice(marks)) - bound.base) // bound.unit & bound.mask)
    if draw.random() < 0.3:
        stack.bits("bth.pad_count").write(data, draw.randrange(4))
    stack.bits("bth.dest_qp").write(data, draw.choice([0, 1, 2, size]))
    if RETH in packet:
        stack.bits("reth.dma_length").write(data, draw.choice([size, near(size)]))
    data = bytes(data + bytes(8))[: len(data) if draw.random() < 0.5 else near(draw.choice(marks))]
    return data, max(len(data), draw.choice([0, marks[0], near(marks[0])])), packet.link


@pytest.mark.parametrize("carrier", CARRIERS)
def test_frames_of_one_kind_share_a_verdict_only_if_their_lengths_compare_alike(carrier):
    draw = random.Random(1)
    varied = (vary_lengths(draw, [*carrier, *draw.choice(OPERATIONS)]) for _ in range(4000))
    reader = Records([Record(number, 0, *each) for number, each in enumerate(varied, 1)], 1500)
    frames, some_tables = list(FrameReader(reader).frames()), list(read_tables(FrameReader(reader)))
    expected = defaultdict(list)
    for frame in frames:
        for problem in validate(frame.packet):
            expected[problem.topic].append(frame.number)
    found = defaultdict(list)
    for table in some_tables:
        for problem, rows in classify(table).problems:
            found[problem.topic] += (table.batch.first_number + rows).tolist()
    assert found == expected
    assert len(expected) > 10
    assert_same_columns(frames, some_tables)
    assert_same_lines(frames, some_tables, Style())


def test_frames_are_decoded_when_they_overflow_the_copy_of_the_parse_graph():
    """Each UDP port is an edge."""
    data = bytearray(bytes(write_only(b"")))
    port, records = ibwire.decode(data)._stack.bits("udp.dst_port"), []
    for number in range(1, 100_000):
        port.write(data, number * 7 % 65536 if number % 3 else 4791)
        records.append(Record(number, 0, bytes(data), len(data), "ethernet"))
    batches = Records(records, 60_000).batches()
    has_bth = np.concatenate([has_field(Table(batch), "bth") for batch in batches])
    assert has_bth.tolist() == [port.read(each.data) == 4791 for each in records]


@given(st.binary(min_size=12, max_size=12), st.integers(0, 7), st.integers(1, 64))
def test_a_field_of_any_width_is_read_from_any_bit(data, shift, width):
    bits = BitRange(11 - (shift + width + 7) // 8, 11, shift, (1 << width) - 1)
    frames = FrameBytes(Batch.of([Record(1, 0, data, 12, "unknown")]), np.arange(1))
    assert frames.read(bits).tolist() == [bits.read(data)]


def test_check_agrees_when_many_icrcs_are_bad():
    good = [write_only(bytes(size % 5), psn=size) for size in range(90)]
    faults = [{"icrc": 0}, {"icrc": 77}, {"udp.src_port": 4791}, {"ipv4.id": 9}, {"ipv4.dont_fragment": 0}]
    file = io.BytesIO()
    ibwire.write(file, [each.replace({"icrc": each.icrc.value, **faults[at % 5]}) for at, each in enumerate(good)])
    records = [frame._record for frame in ibwire.read(io.BytesIO(file.getvalue()))]
    reader = Records(records, 13)
    assert_same_report(list(FrameReader(reader).frames()), [*read_tables(FrameReader(reader))], max_diagnosed=7)


def test_seconds_keep_every_nanosecond():
    records = [Record(1, 2**63 - 1, b"", 0, "unknown"), Record(2, 2**63 - 2, b"", 0, "unknown")]
    times = to_data_frame(Table(Batch.of(records)), build_schema(["frame.time_epoch", "frame.time_delta"]))
    assert times.row(1) == (Decimal("9223372036.854775806"), Decimal("-0.000000001"))


@given(st.lists(st.tuples(*[st.sampled_from([0, 1, 255, 2**20, 2**40, 2**64 - 1])] * 4), min_size=1, max_size=60))
def test_factorize_groups_equal_rows(rows):
    sorting = factorize(len(rows), np.array(rows, np.uint64).T)
    assert sorting.first_rows[sorting.which].tolist() == [rows.index(row) for row in rows]
    assert [np.arange(len(rows))[part][0] for part in sorting.split()] == sorting.first_rows.tolist()
