"""Whatever is wrong with the input, the good records come first and then a CaptureError."""

import bz2
import gzip
import lzma
import sys
import tarfile
import tracemalloc
import zipfile
import zlib
from io import BytesIO, StringIO
from itertools import accumulate
from struct import pack

import pytest
from capture.handmade import ACK, FRAME, LITTLE, PIECES, SAMPLES, Trickle, erf, pcap
from hypothesis import given, settings
from hypothesis import strategies as st

from ibwire.capture.reader import read_records
from ibwire.errors import CaptureError, TruncatedCaptureError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSORS = {
    "gzip": lambda data: gzip.compress(data, mtime=0),
    "xz": lambda data: lzma.compress(data, preset=0),
    "bzip2": lambda data: bz2.compress(data, 1),
    "zstd": zstd.compress,
}
PCAP = pcap(FRAME)
PCAPNG = LITTLE.section() + LITTLE.interface() + LITTLE.enhanced(FRAME)


def patched(data, at, value):
    return data[:at] + value + data[at + len(value) :]


def zipped():
    with zipfile.ZipFile(buffer := BytesIO(), "w") as archive:
        archive.writestr("a.pcap", PCAP)
    return buffer.getvalue()


def nested(layers):
    return gzip.compress(nested(layers - 1)) if layers else PCAP


def xz_with_a_huge_window():
    data = patched(lzma.compress(PCAP, preset=0), 16, b"\x28")
    return patched(data, 20, pack("<I", zlib.crc32(data[12:20])))


REFUSED = {
    "empty": (b"", "it is empty"),
    "empty-gzip": (gzip.compress(b""), "it is empty"),
    "hex": (ACK.hex().encode(), "ibwire decode"),
    "hex-dump": (f"0000  {ACK.hex(' ')}\n".encode(), "ibwire decode"),
    "text": (b"12:00:00.1 IP 192.0.2.1.49152 > 192.0.2.2.4791: UDP, length 20\n", "looks like text"),
    "zip": (zipped(), "zip archive; unpack"),
    "tar": (gzip.compress(tarfile.TarInfo("a.pcap").tobuf()), "tar archive; unpack"),
    "zeros": (bytes(100), "starts with 00 00"),
    "pcap-header": (PCAP[:10], "inside its pcap header"),
    "pcapng-header": (PCAPNG[:20], "inside its pcapng header"),
    "pcap-version": (patched(PCAP, 4, b"\3"), "version 3.4"),
    "link-type": (pcap(FRAME, link_type=105), "link type 105 is not supported; ibwire reads ethernet (1)"),
    "nested": (nested(5), "limit of 4 layers"),
    "xz-window": (xz_with_a_huge_window(), "limit of 256 MiB"),
    "zstd-window": (b"\x28\xb5\x2f\xfd\x00\xa0" + bytes(20), "limit of 256 MiB"),
}

DAMAGED_SECOND_FRAME = {
    "record-size": (PCAP + pack("<4I", 0, 0, 2**32 - 1, 0), "limit of 1048576"),
    "block-size": (PCAPNG + pack("<3I", 6, 2**31, 0), "limit of 16777216"),
    "empty-block": (PCAPNG + bytes(12), "no block can be 0 bytes"),
    "odd-block": (PCAPNG + pack("<3I", 6, 33, 0), "no block can be 33 bytes"),
    "trailer": (PCAPNG + LITTLE.enhanced(FRAME)[:-1] + b"\1", "two ends differ"),
    "short-packet-block": (PCAPNG + LITTLE.block(6, bytes(16)), "too short"),
    "short-interface": (PCAPNG + LITTLE.block(1, bytes(4)), "too short"),
    "packet-size": (PCAPNG + patched(LITTLE.enhanced(FRAME), 20, b"\xff"), "255 bytes runs past"),
    "option-size": (PCAPNG + patched(LITTLE.enhanced(b"", (1, b"x")), 30, b"\x05"), "option 1 runs past"),
    "interface": (PCAPNG + LITTLE.enhanced(FRAME, interface=1), "1, has not been described"),
    "stale-interface": (PCAPNG + LITTLE.section() + LITTLE.simple(FRAME, 61), "0, has not been described"),
    "interfaces": (PCAPNG + LITTLE.interface() * 65536, "limit of 65536"),
    "byte-order": (PCAPNG + patched(LITTLE.section(), 8, b"?"), "no byte-order magic"),
    "pcapng-version": (PCAPNG + LITTLE.section(major=2), "version 2.0"),
    "erf-length": (erf(ACK) + bytes(16), "length of 0"),
    "erf-header": (pcap(erf(ACK), bytes(15), link_type=197), "cannot hold its header"),
    "erf-extensions": (erf(ACK) + erf(b"\x80" * 16, 0x95), "extension headers run past"),
    "gzip-checksum": (gzip.compress(PCAP)[:-8] + bytes(8), "corrupt gzip stream"),
    **{
        f"junk-after-{name}": (compress(PCAP) + b"junk" * 8, f"corrupt {name} stream")
        for name, compress in COMPRESSORS.items()
    },
}


@pytest.mark.parametrize(("data", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_refusal_names_the_file_and_the_cause(tmp_path, outcome, data, cause):
    (path := tmp_path / "trace").write_bytes(data)
    records, error = outcome(path)
    assert (records, type(error)) == ([], CaptureError)
    assert cause in str(error).partition(f"{path}: ")[2]


@pytest.mark.parametrize(("data", "cause"), DAMAGED_SECOND_FRAME.values(), ids=DAMAGED_SECOND_FRAME)
def test_damage_follows_the_good_frame_and_names_its_own(outcome, data, cause):
    records, error = outcome(BytesIO(data))
    assert (len(records), type(error)) == (1, CaptureError)
    assert cause in str(error).partition("<stream>: frame 2: ")[2]


def test_four_layers_are_within_the_limit():
    assert [record.data for record in read_records(BytesIO(nested(4)))] == [FRAME]


def test_an_unreadable_source_raises_capture_error(tmp_path, outcome):
    assert str(outcome(tmp_path / "gone")[1]) == f"{tmp_path}/gone: cannot read: No such file or directory"
    assert str(outcome(str(tmp_path))[1]) == f"{tmp_path}: cannot read: Is a directory"
    assert "binary mode" in str(outcome(StringIO("text"))[1])
    with (tmp_path / "out").open("wb") as write_only:
        assert "out: cannot read" in str(outcome(write_only)[1])


@pytest.mark.parametrize("name", PIECES)
def test_a_cut_at_any_byte_keeps_the_whole_records(outcome, name):
    data, ends = SAMPLES[name], list(accumulate(map(len, PIECES[name])))
    whole, _ = outcome(BytesIO(data))
    between_blocks = {28, ends[2] + 28, ends[2] + 48} if name == "pcapng" else set()
    for size in range(28, len(data) + 1):
        records, error = outcome(BytesIO(data[:size]))
        assert records == whole[: sum(end <= size for end in ends[1:])]
        if size in ends or size in between_blocks:
            assert error is None
        else:
            assert isinstance(error, TruncatedCaptureError)
            assert f"frame {len(records) + 1}: " in str(error)


@pytest.mark.parametrize("name", COMPRESSORS)
def test_a_compressed_stream_cut_at_any_byte_is_truncated(outcome, name):
    first, second = COMPRESSORS[name](PCAP), COMPRESSORS[name](PCAP[24:])
    for size in range(1, len(second)):
        records, error = outcome(BytesIO(first + second[:size]))
        assert [record.data for record in records] in ([FRAME], [FRAME] * 2)
        assert isinstance(error, TruncatedCaptureError)


def test_a_length_within_the_limit_allocates_only_what_is_there(outcome):
    tracemalloc.start()
    _, error = outcome(BytesIO(PCAPNG + pack("<3I", 6, 16 << 20, 0)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert isinstance(error, TruncatedCaptureError)
    assert peak < 100_000


@st.composite
def mutated(draw, originals):
    data = draw(originals)
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(st.binary(max_size=4)) + data[at + draw(st.integers(0, 4)) :]
        data = patched(data, draw(st.integers(0, len(data))), draw(st.binary(max_size=2)))
    return data


plain_files = st.sampled_from(list(SAMPLES.values()))
compressed_files = st.builds(lambda f, data: f(data), st.sampled_from(list(COMPRESSORS.values())), plain_files)
often = settings(max_examples=settings().max_examples * 4)


@often
@given(mutated(plain_files))
def test_any_file_reads_the_same_a_byte_at_a_time(outcome, data):
    records, error = outcome(BytesIO(data))
    slow_records, slow_error = outcome(Trickle(data))
    assert (records, type(error)) == (slow_records, type(slow_error))
    assert [record.number for record in records] == list(range(1, len(records) + 1))
    assert all(record.wire_length >= len(record.data) for record in records)


@often
@given(mutated(compressed_files))
def test_any_compressed_file_gives_no_other_records_a_byte_at_a_time(outcome, data):
    records, error = outcome(BytesIO(data))
    slow_records, slow_error = outcome(Trickle(data))
    assert records == (slow_records[: len(records)] if error else slow_records)
    assert (error is None) == (slow_error is None)
