"""A detected UDP port is RoCE from the same frame on, wherever batches and parts end."""

import gzip
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import ibwire
from ibwire.capture.files import open_frame_reader
from ibwire.capture.limits import MAX_FOUND_PORTS, BatchLimits
from ibwire.headers import BTH, UDP, Ethernet, IPv4
from ibwire.table import parts
from ibwire.table.pipeline import read_tables
from ibwire.table.table import has_field

from support.in_process import ibwire_in_process


def make_packet(kind, port):
    under = Ethernet() / IPv4() / UDP(dst_port=port)
    good = under / BTH(psn=5) / b""
    return ibwire.decode(bytes({"good": good, "bad": good.replace(icrc=1), "text": under / bytes(range(65, 95))}[kind]))


def write_runs(path, runs):
    ibwire.write(path, [packet for kind, port, count in runs for packet in [make_packet(kind, port)] * count])
    return path


def list_bths(path, batch_size, singly=0):
    """Whether each frame has a BTH, when the first are read one by one."""
    with open_frame_reader(path) as file:
        found = [bool(frame.packet.bth) for frame in file.frames(singly)]
        file.reader.batches(BatchLimits(max_frames=batch_size))
        return found + [each for table in read_tables(file) for each in has_field(table, "bth").tolist()]


RUN = st.tuples(st.sampled_from(["good", "bad", "text"]), st.sampled_from([4792, 4793]), st.sampled_from([1, 2, 254]))


@settings(max_examples=settings.default.max_examples // 2)
@given(st.lists(RUN, min_size=1, max_size=7), st.sampled_from([100, 255, 256, 257, 5000]), st.integers(0, 3))
@example([("bad", 4792, 1), ("text", 4793, 255), ("good", 4792, 1)], 100, 0)
@example([("bad", 4792, 1), ("text", 4793, 256), ("good", 4792, 1)], 100, 0)
def test_tables_agree_with_frames(runs, batch_size, singly):
    with tempfile.TemporaryDirectory() as folder:
        path = write_runs(Path(folder, "x.pcap"), runs)
        assert list_bths(path, batch_size, singly) == [bool(frame.packet.bth) for frame in ibwire.read(path)]


@pytest.mark.parametrize("jobs", [[], ["--jobs", "2"]])
@pytest.mark.parametrize("part_size", [5_000, 23_000, 1 << 20])
def test_jobs_change_no_frame(tmp_path, monkeypatch, jobs, part_size):
    monkeypatch.setattr(parts, "PART_SIZE", part_size)
    path = write_runs(tmp_path / "x.pcap", [("text", 4792, 400), ("bad", 4792, 400), ("good", 4792, 1)])
    done = ibwire_in_process("export", path, "-o", "-", "-Y", "bth", "-e", "frame.number", *jobs)
    # The search from frame 401 finds nothing, and the next is from frame 657.
    assert done.stdout.split()[1:] == list(map(str, range(657, 802)))


def test_damage_that_the_search_meets_comes_after_the_frames_before_it(tmp_path):
    data = write_runs(tmp_path / "x.pcap", [("bad", 4792, 30)]).read_bytes()
    (path := tmp_path / "x.pcap.gz").write_bytes(gzip.compress(data[:-5]))
    sizes = []
    with open_frame_reader(path) as file:
        file.reader.batches(BatchLimits(max_frames=10))
        with pytest.raises(ibwire.CaptureError, match="frame 30"):
            sizes.extend(map(len, read_tables(file)))
    assert sum(sizes) == 29


def test_ports_past_the_limit_stay_undecoded(tmp_path):
    path = write_runs(tmp_path / "x.pcap", [("good", 9000 - at, 1) for at in range(MAX_FOUND_PORTS + 2)])
    assert list_bths(path, 1000) == [True] * MAX_FOUND_PORTS + [False] * 2
