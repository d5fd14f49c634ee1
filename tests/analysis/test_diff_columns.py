"""`diff` works in columns: they agree with decoded packets, and serve captures of many batches in any container."""

import random
from collections import Counter
from itertools import islice

import pytest

import ibwire
from ibwire.analysis.diff import capture as capture_module
from ibwire.analysis.diff.ignored import Ignored
from ibwire.analysis.diff.packets import ABSENT, PacketColumns
from ibwire.analysis.diff.verdicts import place_checks, verify_frames, verify_packet
from ibwire.capture import frames as frames_module
from ibwire.capture.batch import Batch
from ibwire.capture.limits import BATCH_LIMITS
from ibwire.capture.record import Record
from ibwire.errors import CaptureError
from ibwire.headers import BTH, UDP, Ethernet, IPv4
from ibwire.table.checksums import STATUSES
from ibwire.table.table import Table

from support import PCAPS, ibwire_command
from support.diff import compare, differences
from support.in_process import ibwire_in_process
from support.packets import flipped


def damage(frame, rng):
    """The frame as it is, cut by the snap length or on the wire, and with a wrong bit and a trailer."""
    data = frame.data
    yield data, len(data)
    for size in rng.sample(range(min(len(data), 100)), 4) + [len(data) - back for back in range(1, 8)]:
        yield data[:size], rng.choice([size, len(data), len(data)])
    for _ in range(6):
        yield flipped(data, rng.randrange(8 * min(len(data), 60))) + b"end", len(data) + rng.choice([3, 9])


@pytest.mark.parametrize("name", ["mirror", "native", "pauses", "rxe-rc-opcodes", "rxe-rping-ipv6"])
def test_columns_agree_with_decoded_packets(name):
    rng = random.Random(1)
    frames = islice(ibwire.read(PCAPS / f"{name}.pcap"), 30)
    table = Table(Batch.of(Record(1, 0, *each, frame.link) for frame in frames for each in damage(frame, rng)))
    columns, verdicts = PacketColumns(table, Ignored()), verify_frames(table.dissections)
    for row, packet in enumerate(frame.packet for frame in table.frames()):
        payload, pad, trailer = (
            bytes(part.data[part.starts[row] :][: part.sizes[row]])
            for part in (columns.payload, columns.pad, columns.trailer)
        )
        assert (payload, pad) == (packet.payload, packet.pad)
        assert columns.payload_length[row] == (ABSENT if packet.payload_length is None else packet.payload_length)
        assert columns.is_cut[row] == (packet.stop is not None and packet.stop.limit == "snaplen")
        assert columns.is_cut[row] or trailer == packet.trailer
        expected = {place: verify_packet(packet, place) for place in place_checks(packet._stack)}
        assert {
            place: (STATUSES[status[row]], None if value[row] == ABSENT else value[row])
            for place, (status, value) in verdicts.items()
            if status[row] != ABSENT
        } == {place: (each.status, each.value) for place, each in expected.items()}


COUNT = BATCH_LIMITS.max_frames + 2000
DROPPED, EDITED = 20_000, COUNT - 5


def send(ttl):
    outer = Ethernet() / IPv4(ttl=ttl) / UDP()
    return [outer / BTH(dest_qp=17, psn=n) / n.to_bytes(4) for n in range(COUNT)]


@pytest.fixture(scope="module")
def taps(tmp_path_factory):
    """More than a batch of packets; and the same behind a router, with one dropped and one edited."""
    folder, b = tmp_path_factory.mktemp("taps"), send(63)
    b[EDITED] = b[EDITED].replace(payload=b"edit")
    del b[DROPPED]
    ibwire.write(folder / "a.pcap", send(64))
    for name in ("b.pcap", "b.pcapng", "b.pcap.gz"):
        ibwire.write(folder / name, b)
    return folder


@pytest.mark.parametrize("name", ["b.pcap", "b.pcapng", "b.pcap.gz"])
@pytest.mark.parametrize("ignore", [[], ["run"]])
def test_only_listed_packets_are_decoded(taps, name, ignore, monkeypatch):
    decoded = Counter()

    def decode(data, *args, **options):
        decoded[data] += 1
        return ibwire.decode(data, *args, **options)

    monkeypatch.setattr(frames_module, "decode", decode)
    with compare(taps / "a.pcap", taps / name, *ignore) as comparison:
        assert comparison.counts == {"changed": COUNT - 1, "only_a": 1}
        assert list(comparison.fields.items()) == [("ipv4.ttl", COUNT - 1), ("payload.data", 1)]
    assert 0 < decoded.total() < 10


def test_late_differences_are_listed_from_a_pipe(taps):
    words = ["diff", "--ignore", "ipv4.ttl", taps / "a.pcap", "-"]
    lines = ibwire_command(*words, input=(taps / "b.pcap").read_bytes()).stdout.decode().splitlines()
    assert [line.split()[:5] for line in lines[4:]] == [
        ["only", "in", "A", "A", str(DROPPED + 1)],
        ["changed", "A", str(EDITED + 1), "B", str(EDITED)],
        ["payload.data", "[0:4]", f"{EDITED:08x}", "→", b"edit".hex()],
    ]


def test_a_file_may_grow_but_not_change_before_it_is_read_again(tmp_path):
    data = (PCAPS / "rxe-rc-opcodes.pcap").read_bytes()
    (path := tmp_path / "a.pcap").write_bytes(data)
    with compare(path, []) as comparison:
        path.write_bytes(data + data[24:])
        assert len(list(comparison)) == comparison.frames[0]
        for changed in (data[:24], flipped(data, 8 * 45)):
            path.write_bytes(changed)
            with pytest.raises(CaptureError, match="a: frame 1: the file changed while it was being compared"):
                list(comparison)


def test_too_many_frames_are_refused(monkeypatch):
    monkeypatch.setattr(capture_module, "MAX_FRAMES", 18)
    done = ibwire_in_process("diff", PCAPS / "native.pcap", PCAPS / "native.pcap")
    assert (done.returncode, done.stdout) == (2, "")
    assert "native.pcap: diff takes at most 18 frames" in done.stderr


def test_a_datagram_before_its_port_is_detected_is_compared_as_a_datagram():
    under = Ethernet() / IPv4() / UDP(dst_port=4792)
    a, b = (
        [under / (b"some other datagram on this port" + end), under / BTH(psn=end[0]) / b""] for end in (b"1", b"2")
    )
    assert differences(a, b) == [("changed", 1, 1, ["payload.data"]), ("changed", 2, 2, ["bth.psn"])]
    assert differences(a, b[:1]) == [("changed", 1, 1, ["payload.data"]), ("only_a", 2, None, [])]
