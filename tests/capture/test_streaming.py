"""Pipes deliver at once, and memory does not grow with the capture."""

import gzip
import os
import threading
import tracemalloc
import zlib
from io import BytesIO
from itertools import repeat

import pytest
from capture.handmade import FRAME, PIECES, SAMPLES, TIME, pcap

from ibwire.capture.reader import read_records
from ibwire.capture.record import Record
from ibwire.capture.writer import write_records


@pytest.mark.parametrize("compressed", [False, True], ids=["plain", "gzip"])
@pytest.mark.parametrize("name", PIECES)
def test_each_record_comes_as_soon_as_its_bytes_have(pipe, name, compressed):
    header, first, *rest = PIECES[name]
    compressor = zlib.compressobj(wbits=31)
    records = read_records(pipe.reading, before_wait=pipe.before_wait)
    for piece, expected in zip([header + first, *rest], read_records(BytesIO(SAMPLES[name])), strict=True):
        pipe.send(compressor.compress(piece) + compressor.flush(zlib.Z_SYNC_FLUSH) if compressed else piece)
        assert next(records) == expected
        assert not pipe.unread


def test_a_nonblocking_pipe_is_waited_for(pipe):
    os.set_blocking(pipe.reading.fileno(), False)
    sender = threading.Timer(0.05, pipe.send, [pcap(FRAME)])
    sender.start()
    assert next(read_records(pipe.reading)).data == FRAME
    sender.join()


def test_a_fifo_is_read_by_its_path(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    threading.Thread(target=fifo.write_bytes, args=[pcap(FRAME)], daemon=True).start()
    assert [record.data for record in read_records(fifo)] == [FRAME]


def test_what_before_wait_raises_is_not_blamed_on_the_capture():
    def flush():
        raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        next(read_records(BytesIO(pcap(FRAME)), before_wait=flush))


def test_a_file_object_is_left_open():
    with gzip.open(BytesIO(gzip.compress(pcap(FRAME)))) as file:
        assert len(list(read_records(file))) == 1
        assert not file.closed


@pytest.mark.parametrize("name", ["big.pcap", "big.pcapng", "big.pcap.gz", "big.pcapng.zst"])
def test_memory_stays_flat_over_32_megabytes(tmp_path, name):
    record = Record(1, TIME, bytes(8000), 8000, "infiniband")
    tracemalloc.start()
    write_records(tmp_path / name, repeat(record, 4000))
    count = sum(1 for _ in read_records(tmp_path / name))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 4000
    assert peak < 4 << 20
