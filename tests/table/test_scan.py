import io
import subprocess
import sys

import polars as pl
import pytest

import ibwire
from ibwire.table import table as table_module

from support import PCAPS

CAPTURE = PCAPS / "rxe-rc-opcodes.pcap"
FRAMES = list(ibwire.read(CAPTURE))


@pytest.fixture
def decoded(monkeypatch):
    """Each column that gets decoded, with its number of rows."""
    seen, original = set(), table_module.Table.occurrences

    def spy(table, name):
        seen.add((name, len(table)))
        return original(table, name)

    monkeypatch.setattr(table_module.Table, "occurrences", spy)
    return seen


def test_only_what_a_query_needs_is_decoded(decoded):
    result = ibwire.scan(CAPTURE).filter(pl.col("bth.opcode") == 17).select("aeth.msn").collect()
    acks = [frame["aeth.msn"] for frame in FRAMES if frame["bth.opcode"] == 17]
    assert result["aeth.msn"].to_list() == acks
    assert {("bth.opcode", len(FRAMES)), ("aeth.msn", len(acks))} <= decoded
    assert decoded <= {("bth.opcode", len(FRAMES)), ("bth.opcode", len(acks)), ("aeth.msn", len(acks))}


@pytest.mark.parametrize(
    "query",
    [
        lambda table: table.head(5),
        lambda table: table.head(0),
        lambda table: table.tail(3),
        lambda table: table.head(9).filter(pl.col("aeth.msn") > 1),
        lambda table: table.filter(pl.col("aeth.msn") > 1).head(3),
        lambda table: table.filter(pl.col("aeth.msn").is_null(), pl.col("ipv4.src") == "192.0.2.1").select("bth.psn"),
        lambda table: table.filter(pl.col("bth.psn") > pl.col("bth.psn").mean()).select("frame.number"),
        lambda table: table.filter(pl.col("bth.psn") == 1),
        lambda table: table.filter(pl.lit(False)),
        lambda table: table.select(pl.len()),
        lambda table: table.with_row_index().select("index"),
        lambda table: table.filter(pl.col("bth.psn").map_elements(lambda psn: str(psn) < "41", pl.Boolean)).select(
            "bth.psn"
        ),
        lambda table: table.with_row_index().filter(pl.col("index") % 7 == 0),
        lambda table: table.group_by("bth.opcode").agg(pl.col("payload.length").sum()).sort("bth.opcode"),
    ],
)
@pytest.mark.parametrize("display_filter", ["", "frame.number > 2"])
def test_pushdown_changes_no_answer(query, display_filter):
    lazy = ibwire.scan(CAPTURE, filter=display_filter)
    assert query(lazy).collect().equals(query(lazy.collect().lazy()).collect())


def test_fields_name_the_columns():
    table = ibwire.scan(CAPTURE, fields=["ip.src", "aeth", "infiniband.reth.va"], filter="frame.number == 2").collect()
    assert table.to_dicts() == [{"ip.src": "192.0.2.2", "aeth.syndrome": 31, "aeth.msn": 1, "infiniband.reth.va": None}]
    assert table.dtypes == [pl.String, pl.UInt8, pl.UInt32, pl.UInt64]


def test_read_takes_the_same_filter():
    numbers = ibwire.scan(CAPTURE, filter="immdt").collect()["frame.number"].to_list()
    assert numbers == [frame.number for frame in ibwire.read(CAPTURE, filter="immdt")] != []


def test_an_empty_capture_has_the_columns(tmp_path):
    ibwire.write(tmp_path / "empty.pcap", [])
    assert ibwire.scan(tmp_path / "empty.pcap").select("bth.psn").collect().shape == (0, 1)


def test_mistakes_are_raised_by_scan_itself():
    with pytest.raises(ibwire.CaptureError, match=r"README\.md"):
        ibwire.scan(PCAPS / "README.md")
    with pytest.raises(ibwire.UnknownNameError):
        ibwire.scan(CAPTURE, fields=["bth.pns"])
    with pytest.raises(ibwire.FilterError):
        ibwire.scan(CAPTURE, filter="bth.psn ==")


def test_truncation_warns_and_other_damage_raises():
    data = CAPTURE.read_bytes()
    with pytest.warns(ibwire.CaptureWarning):
        assert ibwire.scan(io.BytesIO(data[:-5])).collect().height == len(FRAMES) - 1
    with pytest.raises(ibwire.CaptureError, match=f"frame {len(FRAMES) + 1}"):
        ibwire.scan(io.BytesIO(data + b"\xff" * 16)).collect()


def test_one_name_may_expand_to_several_columns():
    columns = ibwire.scan(CAPTURE, fields=["ip.addr", "stop"]).collect_schema().names()
    assert columns == ["ipv4.src", "ipv4.dst", "stop.layer", "stop.limit"]


def test_a_query_that_stops_early_lets_python_end(tmp_path):
    data = CAPTURE.read_bytes()
    (tmp_path / "large.pcap").write_bytes(data[:24] + data[24:] * 5000)
    query = (
        "import ibwire, polars as pl; ibwire.scan('large.pcap').filter(pl.col('bth.opcode') == 17).head(2).collect()"
    )
    done = subprocess.run([sys.executable, "-c", query], cwd=tmp_path, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
