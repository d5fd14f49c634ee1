"""`frame.time`, `frame.protocols`, `data.*` and `_ws.*`. tests/filters compares them with tshark."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ibwire
from ibwire.capture.batch import Batch
from ibwire.capture.record import Record
from ibwire.cli.render.field_lines import FieldLayout
from ibwire.cli.render.field_table import format_field_lines
from ibwire.cli.render.summary import format_summary_line
from ibwire.codec import registry
from ibwire.fuzzing.strategies import rdma_packets
from ibwire.headers import BTH, LRH
from ibwire.table.table import Table

from support import PCAPS
from support.damage import damaged_frames
from support.packets import write_only

NAMES = [entry.name for entry in registry.GENERATED_FIELDS.values() if entry.on_request]
GOOD = write_only(bytes(64))
NATIVE = bytes(LRH() / BTH(dest_qp=9) / bytes(256))
FRAMES = rdma_packets().map(lambda packet: (packet.link, bytes(packet))) | damaged_frames()


@given(st.lists(st.tuples(FRAMES, st.none() | st.integers(0, 2**62), st.sampled_from([0, 4, 900])), min_size=1))
def test_the_columns_equal_the_frames_fields(items):
    records = [
        Record(number, time_ns, data, len(data) + lost, link)
        for number, ((link, data), time_ns, lost) in enumerate(items, 1)
    ]
    table, layout = Table(Batch.of(records)), FieldLayout()
    assert format_field_lines(table, NAMES, layout) == "".join(
        f"{layout.line(each, NAMES)}\n" for each in table.frames()
    )


def test_they_are_columns_of_scan_only_by_name():
    path = PCAPS / "rxe-rnr-nak.pcap"
    assert not set(NAMES) & set(ibwire.scan(path).collect_schema())
    rows = ibwire.scan(path, fields=NAMES).collect().rows()
    assert rows == [tuple(frame[name] for name in NAMES) for frame in ibwire.read(path)]


def test_the_ws_columns_are_those_of_the_listing():
    for frame in ibwire.read(PCAPS / "mirror.pcap"):
        source, destination, protocol, info = (
            frame[f"_ws.col.{name}"] for name in ("Source", "Destination", "Protocol", "Info")
        )
        words = f"{source} → {destination} {protocol} {frame.wire_length} {info}"
        assert format_summary_line(frame).split()[2:] == words.split()


@pytest.mark.parametrize(
    ("link", "data", "lost", "expected"),
    [
        pytest.param("ethernet", bytes(GOOD), 0, None, id="good"),
        pytest.param("ethernet", bytes(GOOD.replace(icrc=0)), 0, None, id="bad ICRC"),
        pytest.param("ethernet", bytes(GOOD)[:60], len(bytes(GOOD)) - 60, None, id="snap length"),
        pytest.param("infiniband", NATIVE[:-2], 0, None, id="VCRC not captured"),
        pytest.param("infiniband", NATIVE[:-8], 0, 1, id="shorter than its LRH says"),
        pytest.param("ethernet", bytes(GOOD)[:10], 0, 1, id="runt"),
        pytest.param("ethernet", bytes(GOOD.replace({"udp.length": 96})), 0, 1, id="lengths disagree"),
        pytest.param("ethernet", bytes(GOOD.replace({"reth.dma_length": 8})), 0, 1, id="RETH's length"),
        pytest.param("ethernet", bytes(GOOD.replace({"bth.version": 3})), 0, 1, id="version"),
    ],
)
def test_what_is_malformed(link, data, lost, expected):
    (frame,) = Table(Batch.of([Record(1, 0, data, len(data) + lost, link)])).frames()
    assert frame["_ws.malformed"] == expected
