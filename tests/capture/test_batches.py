"""Batches say what records say, damage included, however the bytes arrive."""

import gzip
import os
import random
import subprocess
import sys
import threading
import tracemalloc
import zlib
from collections import deque
from contextlib import nullcontext
from io import BytesIO
from struct import pack

import numpy as np
import pytest
from bulk.switching import use_loops
from capture.handmade import ACK, BIG, FRAME, LINK_PACKET, LITTLE, PIECES, SAMPLES, TIME, erf, pcap
from capture.random_files import CONTAINERS, damaged
from capture.test_damage import COMPRESSORS, DAMAGED_SECOND_FRAME
from hypothesis import given, settings
from hypothesis import strategies as st

from ibwire.capture.batch import Batch
from ibwire.capture.limits import BATCH_LIMITS, BatchLimits
from ibwire.capture.reader import open_capture, read_records
from ibwire.capture.record import Record
from ibwire.errors import CaptureError

from support import shared_captures

NG = LITTLE.section() + LITTLE.interface()


class Chunked(BytesIO):
    """Like a pipe whose reader always has to wait, and then gets `step` bytes."""

    def __init__(self, data, step):
        super().__init__(data)
        self.step = step

    def read1(self, size):
        return self.read(min(size, self.step))

    def seekable(self):
        return False


def small_limits(**limits):
    """Return limits that let small files meet the edges that big ones do."""
    return BatchLimits(**{"min_run": 1} | limits)


def rows(*batches):
    return [batch.record(row) for batch in batches for row in range(len(batch))]


def read_all(source, singly, *, asks=False, limits=BATCH_LIMITS):
    """The first `singly` frames as records and the rest from batches, and the error after them."""
    records, batches, failure = [], [], None
    try:
        with open_capture(source) as capture:
            for record in capture.records(singly):
                records.append(record)
            if singly is not None and (not asks or capture.has_more()):
                for batch in capture.batches(limits):
                    batches.append(batch)
    except CaptureError as error:
        failure = type(error), str(error)
    for batch in batches:
        assert 0 < len(batch) <= limits.max_frames
        assert 0 <= batch.starts.min() <= (batch.starts + batch.sizes).max() <= len(batch.data)
        integers = batch.starts, batch.sizes, batch.wire_lengths, batch.times_ns, batch.interfaces
        assert [each.dtype for each in (*integers, batch.has_time, batch.links)] == [np.int64] * 5 + [bool, np.uint8]
    return records + rows(*batches), failure  # only now, so that a buffer used again too soon shows


@pytest.mark.parametrize("container", CONTAINERS)
@settings(max_examples=settings().max_examples * 4)
@given(seed=st.integers(0, 2**32))
def test_batches_equal_records(container, seed):
    draw = random.Random(seed)
    data = damaged(draw, CONTAINERS[container](draw))
    if draw.random() < 0.2:
        data = damaged(draw, draw.choice(list(COMPRESSORS.values()))(data))
    step = draw.choice([None, None, None, 7, 100, 1000])
    sources = [Chunked(data, step) if step else BytesIO(data) for _ in range(2)]
    limits = BatchLimits(draw.choice([64, 700, 1 << 16]), draw.choice([2, 9, 1000, 1000]), draw.choice([1, 1, 5]))
    with use_loops("python") if draw.random() < 0.5 else nullcontext():
        batched = read_all(sources[0], draw.choice([0, 0, 1, 5]), asks=draw.random() < 0.3, limits=limits)
    assert batched == read_all(sources[1], None)


@pytest.mark.parametrize("name", SAMPLES)
def test_batches_equal_records_when_cut_at_any_byte(name):
    for size in range(len(SAMPLES[name])):
        cut = SAMPLES[name][:size]
        assert read_all(BytesIO(cut), 0, limits=small_limits(buffer_size=4096)) == read_all(BytesIO(cut), None)


@pytest.mark.parametrize("name", DAMAGED_SECOND_FRAME)
def test_batches_report_the_same_damage_as_records(name):
    data, cause = DAMAGED_SECOND_FRAME[name]
    found = read_all(BytesIO(data), 1)
    assert found == read_all(BytesIO(data), None)
    assert cause in found[1][1]


@pytest.mark.parametrize("path", shared_captures())
def test_batches_equal_records_on_reference_captures(path):
    assert read_all(path, 2, asks=True, limits=small_limits(buffer_size=100_000)) == read_all(path, None)


@pytest.mark.parametrize(
    ("ticks", "offset", "time_ns"),
    [
        (2**63 - 1, 0, 2**63 - 1),
        (2**63, 0, None),
        (2**63, -1, 2**63 - 10**9),
        (2**63 - 10**9, 1, None),
        (0, -(2**40), None),
        (5, -2, 5 - 2 * 10**9),
    ],
)
def test_a_time_that_does_not_fit_in_64_bits_is_none(ticks, offset, time_ns):
    interface = LITTLE.interface(1, (9, b"\x09"), (14, pack("<q", offset)))
    data = LITTLE.section() + interface + LITTLE.enhanced(FRAME, ticks=ticks) * 2
    assert [record.time_ns for record in read_all(BytesIO(data), 1)[0]] == [time_ns] * 2


ORDINARY = {
    "pcap": (pcap(), pcap(FRAME)[24:]),
    "erf-in-pcap": (pcap(link_type=197), pcap(erf(ACK), erf(LINK_PACKET + bytes(42), 25))[24:]),
    "erf-extensions": (b"", erf(bytes(8) + ACK, 0x95, wlen=30)),
    "pcapng-flags": (NG, LITTLE.enhanced(FRAME, (2, bytes(4)), (0, b""))),
    "pcapng-mixed": (
        BIG.section() + BIG.interface(1, (9, b"\xa0")) + BIG.interface(197),
        BIG.enhanced(FRAME) + BIG.enhanced(erf(ACK), interface=1),
    ),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_records_come_in_one_batch_and_never_meet_the_record_reader(monkeypatch, name):
    header, records = ORDINARY[name]
    expected = list(read_records(BytesIO(header + records * 500)))
    monkeypatch.delattr(Batch, "of")
    with open_capture(BytesIO(header + records * 500)) as capture:
        first, [batch] = list(capture.records(1)), capture.batches()
    assert first + rows(batch) == expected


def test_rare_blocks_and_small_sections_do_not_make_small_batches():
    rare = LITTLE.enhanced(FRAME) + LITTLE.block(5, bytes(12)) + LITTLE.enhanced(FRAME, (1, b"note"))
    for data in NG + rare * 1500, (NG + rare) * 1500:
        with open_capture(BytesIO(data)) as capture:
            batches = list(capture.batches())
        assert len(batches) <= 4
        assert rows(*batches) == list(read_records(BytesIO(data)))


def test_a_block_larger_than_the_buffer_is_read_whole():
    data = NG + LITTLE.enhanced(FRAME) + LITTLE.enhanced(bytes(BATCH_LIMITS.buffer_size + 1)) + LITTLE.enhanced(FRAME)
    records, failure = read_all(BytesIO(data), 1)
    assert ([len(record.data) for record in records], failure) == ([61, BATCH_LIMITS.buffer_size + 1, 61], None)


@pytest.mark.parametrize("compressed", [False, True], ids=["plain", "gzip"])
@pytest.mark.parametrize("name", PIECES)
def test_on_a_pipe_a_batch_is_what_has_arrived(pipe, name, compressed):
    compressor, expected = zlib.compressobj(wbits=31), list(read_records(BytesIO(SAMPLES[name])))
    header, first, second, third = PIECES[name]

    def send(data):
        pipe.send(compressor.compress(data) + compressor.flush(zlib.Z_SYNC_FLUSH) if compressed else data)

    send(header + first + second[:5])
    with open_capture(pipe.reading, before_wait=pipe.before_wait) as capture:
        batches = capture.batches()
        assert (rows(next(batches)), capture.size) == (expected[:1], None)
        send(second[5:])
        assert rows(next(batches)) == expected[1:2]
        send(third)
        assert rows(next(batches)) == expected[2:]
        with pytest.raises(AssertionError, match="waiting"):
            next(batches)


def test_a_batch_takes_all_that_a_pipe_has_ready(pipe):
    pipe.send(pcap())
    with open_capture(pipe.reading, before_wait=pipe.before_wait) as capture:
        pipe.send(pcap(*[FRAME] * 200)[24:])
        assert len(next(capture.batches())) == 200


@pytest.mark.parametrize("is_blocking", [True, False])
def test_a_pipe_with_a_busy_writer_loses_no_frame(pipe, is_blocking):
    data = pcap(*(bytes([number % 256]) * 900 for number in range(3000)))
    os.set_blocking(pipe.reading.fileno(), is_blocking)
    threading.Thread(target=lambda: (pipe.send(data), pipe.writing.close()), daemon=True).start()
    assert read_all(pipe.reading, 10) == read_all(BytesIO(data), None)


@pytest.mark.parametrize("compress", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_progress_counts_the_bytes_of_the_file(tmp_path, compress):
    reads = []
    size = (path := tmp_path / "in").write_bytes(compress(pcap(*map(random.Random(1).randbytes, [1000] * 600))))
    with open_capture(path, before_wait=lambda: reads.append(None)) as capture:
        assert 0 < capture.bytes_read < capture.size == size
        reads.clear()
        assert sum(map(len, capture.batches())) == 600
        assert capture.bytes_read == size
        assert reads


def test_memory_stays_flat():
    data = pcap() + pcap(bytes(8000))[24:] * 4000
    with open_capture(BytesIO(data)) as capture:
        tracemalloc.start()
        [last] = deque(capture.batches(small_limits(buffer_size=1 << 20)), maxlen=1)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert last.record(-1).number == 4000
    assert peak < 6 << 20


def test_has_more_loses_no_frame_and_imports_no_numpy():
    script = """if True:
        import sys, ibwire.capture.reader
        with ibwire.capture.reader.open_capture(sys.stdin.buffer) as capture:
            while capture.has_more() and capture.has_more():
                print([record.number for record in capture.records(2)])
        print("numpy" in sys.modules)"""
    done = subprocess.run([sys.executable, "-c", script], input=SAMPLES["pcap"], capture_output=True, check=True)
    assert done.stdout.splitlines() == [b"[1, 2]", b"[3]", b"False"]


def test_records_are_refused_after_batches():
    with open_capture(BytesIO(SAMPLES["pcap"])) as capture:
        next(capture.batches())
        with pytest.raises(RuntimeError, match="cannot go back"):
            capture.has_more()


def test_a_batch_gives_back_its_records_and_is_never_empty():
    records = [
        Record(7, None, b"", 9, "unknown", 3, "first"),
        Record(8, TIME, ACK, 30, "infiniband"),
        Record(9, -1, FRAME, 61, "ethernet", 0, ""),
    ]
    batch = Batch.of(records)
    assert rows(batch) == rows(batch.head(4)) == records
    assert (rows(batch.head(2)), batch.head(2).comments) == (records[:2], {0: "first"})
    assert Batch.of([records[1]._replace(time_ns=2**63)]).record(0).time_ns is None
    with pytest.raises(ValueError, match="never empty"):
        batch.head(0)
    with pytest.raises(ValueError, match="never empty"):
        Batch.of([])
    with pytest.raises(ValueError, match="link 'fddi'"):
        Batch.of([records[0]._replace(link="fddi")])
