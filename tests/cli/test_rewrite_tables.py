"""`rewrite` and `dissect -w` give the same bytes by whole tables as frame by frame."""

import io
import struct
import sys
import zlib
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import ibwire
from ibwire.capture.batch import LINKS, Batch
from ibwire.capture.batch_writer import RecordBatch
from ibwire.capture.files import FRAMES_BEFORE_TABLES, FrameReader
from ibwire.capture.record import CRC_ERROR, HAS_FCS, Record
from ibwire.capture.writer import write_records
from ibwire.craft import table_anonymizer
from ibwire.craft.anonymizer import Anonymizer
from ibwire.craft.editing import FieldSetter
from ibwire.craft.table_editing import TableEditor
from ibwire.errors import CaptureError
from ibwire.headers import AETH, BTH, DETH, GRH, LRH, MAD, RETH, UDP, VLAN, Ethernet, FlowControl, IPv4, IPv6, Opcode
from ibwire.table.table import Table

from support import NO_GUESSING, PCAPS, SHARED, needs_program, run
from support.damage import SEEDS, damaged_frames
from support.in_process import ibwire_in_process
from support.packets import write_only
from support.wrappers import WRAPPERS

CAPTURES = sorted([*PCAPS.glob("*.pcap*"), *SHARED.glob("*/*.pcap*")])
SET = "--set=bth.psn=7 --set=ip.src=10.1.2.3 --set=ipv6.flow_label=9 --set=lrh.dlid=5 --set=reth.r_key=1"
ANONYMIZE = "--anonymize --key=secret"
EDITS = [
    "-Y !aeth",
    SET,
    "--repair",
    ANONYMIZE,
    f"--set=udp.src_port=1 --set=ipv4.ttl=1 --repair {ANONYMIZE}",
    # These change what the packet is, or its size.
    "--set=ipv4.more_fragments=1 --set=lrh.version=1",
    f"--set=bth.dest_qp=1 --set=ipv4.fragment_offset=0 {ANONYMIZE}",
    "--set=aeth.msn=1 --set=reth.dma_length=5 --set=vlan.ethertype=0x1234 --repair",
]


def run_with_tables_after(frames, *words):
    """Return all that a command puts out. The last word is its output."""
    words[-1].unlink(missing_ok=True)
    with patch.object(FrameReader, "first_frames", lambda reading: reading.frames(frames)):
        done = ibwire_in_process(*words)
    return done.returncode, done.stdout, done.stderr, words[-1].exists() and words[-1].read_bytes()


def assert_both_paths_agree(*words):
    by_tables = run_with_tables_after(0, *words)
    assert by_tables == run_with_tables_after(sys.maxsize, *words)
    return by_tables[-1]


@pytest.mark.parametrize("path", CAPTURES, ids=lambda path: path.name)
def test_every_capture(tmp_path, path):
    for words, name in (SET, "out.pcap"), (ANONYMIZE, "out.pcapng"):
        assert_both_paths_agree("rewrite", "-c", 300, *words.split(), path, tmp_path / name)


def add_fcs(data):
    return data + struct.pack("<I", zlib.crc32(data))


def make_plain_packets(number):
    """A few packets of one connection, on each link."""
    bth, reth = BTH(Opcode.RC_RDMA_WRITE_ONLY, p_key=0x8000 + number), RETH((number << 38) + 4096, number + 1)
    ethernet = Ethernet(src=f"02:00:00:00:{number >> 8:02x}:{number & 255:02x}")
    yield ethernet / IPv4(src=f"10.0.{number >> 8}.{number & 255}") / UDP() / bth / reth / (b"x" * (number % 50))
    yield ethernet / VLAN(id=3) / IPv6(dst=f"2001:db8::{number:x}") / UDP() / BTH(Opcode.RC_ACKNOWLEDGE) / AETH()
    yield LRH() / GRH(sgid=f"fe80::{number:x}") / bth / reth / b"secret"


_WHOLE = st.sampled_from([*SEEDS, *((each.link, bytes(each)) for at in range(3) for each in make_plain_packets(at))])
_FRAMES = damaged_frames() | _WHOLE


@st.composite
def records(draw):
    link, data = draw(_FRAMES)
    data = draw(st.sampled_from([data, data, add_fcs(data), add_fcs(data + bytes(2)), data + bytes(6), data + b"tail"]))
    wire_length = len(data) + draw(st.sampled_from([0, 0, 0, 50]))
    interface, comment = draw(st.integers(0, 1)), draw(st.sampled_from([None, None, None, "", "a host's name"]))
    drops, flags = draw(st.sampled_from([0, 0, 0, 3])), draw(st.sampled_from([0, 0, 1, HAS_FCS, CRC_ERROR]))
    link = link if link in LINKS and link != "unknown" else "ethernet"
    return Record(1, draw(st.integers(0, 2**61)), data, wire_length, link, interface, comment, drops, flags)


@pytest.mark.parametrize("words", EDITS)
@settings(
    max_examples=settings.default.max_examples // 4, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
)  # shrinking takes minutes
@given(st.lists(records(), min_size=12, max_size=24))
def test_damaged_frames(tmp_path, words, some):
    write_records(tmp_path / "in.pcapng", some * 2)
    assert assert_both_paths_agree("rewrite", *words.split(), tmp_path / "in.pcapng", tmp_path / "out.pcapng")


@pytest.mark.parametrize("words", EDITS)
def test_packets_cut_at_every_byte_and_with_each_byte_changed(tmp_path, words):
    some = []
    for packet in make_plain_packets(1):
        data = add_fcs(bytes(packet))
        for at in range(len(data)):
            changed = data[:at] + bytes([data[at] ^ 0x11]) + data[at + 1 :]
            some += [
                Record(1, at, each, len(data), packet.link) for each in (data[:at], changed, add_fcs(changed[:-4]))
            ]
    write_records(tmp_path / "in.pcapng", some)
    assert assert_both_paths_agree("rewrite", *words.split(), tmp_path / "in.pcapng", tmp_path / "out.pcapng")


def test_a_bad_fcs_is_known_from_a_good_one_in_a_table(tmp_path):
    good = add_fcs(bytes(write_only()))
    frames = [good[:-4], good[:-4] + b"oops", good, good, good[:-4] + b"oops", good]
    write_records(tmp_path / "in.pcap", [Record(1, 0, each, len(each), "ethernet") for each in frames])
    assert_both_paths_agree("rewrite", *ANONYMIZE.split(), tmp_path / "in.pcap", tmp_path / "out.pcapng")
    assert [each.number for each in ibwire.read(tmp_path / "out.pcapng") if each._record.flags] == [5]


def test_a_port_is_roce_only_from_near_its_first_good_icrc(tmp_path):
    other, under = Ethernet() / IPv4() / UDP(dst_port=53) / b"", Ethernet() / IPv4() / UDP(dst_port=4792)
    good, data = under / BTH(psn=5) / b"", under / b"\4\0\xff\xff\0private and no ICRC"
    packets = [other, other, data, *[other] * 300, good.replace(icrc=1), good, good]
    ibwire.write(tmp_path / "in.pcap", packets)
    output = assert_both_paths_agree("rewrite", *ANONYMIZE.split(), tmp_path / "in.pcap", tmp_path / "out.pcap")
    assert (b"pri" in output, [each["bth.psn"] for each in ibwire.read(tmp_path / "out.pcap")][-3:]) == (False, [5] * 3)


def test_pseudonyms_that_share_a_slot_of_the_cache(tmp_path):
    (tmp_path / "ring").mkdir()
    for name in "ab":
        ibwire.write(tmp_path / f"ring/{name}.pcapng", [each for at in range(40) for each in make_plain_packets(at)])
    with patch.object(table_anonymizer, "_CACHE_BITS", 2):
        assert assert_both_paths_agree("rewrite", *ANONYMIZE.split(), tmp_path / "ring", tmp_path / "out.pcapng")


def test_only_plain_and_undamaged_packets_are_anonymized_in_bulk():
    plain = [(each.link, bytes(each)) for each in make_plain_packets(1)]
    mad = LRH() / BTH(Opcode.UD_SEND_ONLY, dest_qp=1) / DETH() / MAD()
    damaged = [write_only().replace(icrc=1), write_only().replace({"bth.version": 1}), mad]
    others = [(each.link, bytes(each)) for each in damaged] + [("ethernet", plain[0][1][:60])]
    tunnels = (wrap(plain[0][1]) for wrap in WRAPPERS.values())
    others += [(link, data) for link, data in tunnels if len(ibwire.decode(data, link).all("ip.src")) > 1]
    table = Table(Batch.of(Record(1, 0, data, len(data), link) for link, data in plain + others))
    _, is_left = TableEditor(None, Anonymizer(b"key"), repairs=False)(table)
    assert is_left.tolist() == [False] * len(plain) + [True] * len(others)
    _, is_left = TableEditor(FieldSetter(["bth.psn=1"]), None, repairs=True)(table)
    assert not is_left[: len(plain) + len(damaged)].any()


def write_or_fail(items, file_format):
    file, warnings = io.BytesIO(), []
    try:
        return write_records(file, items, format=file_format, warn=warnings.append), warnings, file.getvalue()
    except CaptureError as error:
        return str(error), file.getvalue()


_ODD_RECORDS = st.builds(
    Record,
    st.just(1),
    st.sampled_from([None, 0, 999_999_999, 1_700_000_000_123_456_789, 2**32 * 10**9 - 1] * 6 + [-1, 2**32 * 10**9]),
    st.binary(max_size=9) | st.just(bytes(FlowControl() / b"")),
    st.sampled_from([0] * 30 + [100, 65519, 65520, 2**32]),
    st.just("ethernet"),
    st.sampled_from([0, 0, 0, 1, 5]),
    st.sampled_from([None] * 5 + ["comment"]),
    st.sampled_from([0] * 5 + [70_000]),
    st.sampled_from([0, 0, 0, 2, HAS_FCS, CRC_ERROR]),
)


@pytest.mark.parametrize("file_format", ["pcap", "pcapng"])
@pytest.mark.parametrize("links", [["ethernet"], ["infiniband", "flow-control"], ["ip", "ip", "ip", "infiniband"]])
@settings(max_examples=settings.default.max_examples // 2)
@given(st.lists(_ODD_RECORDS, min_size=1, max_size=8))
def test_a_batch_is_written_as_its_records_are(file_format, links, some):
    some = [
        each._replace(link=links[at % len(links)], wire_length=max(each.wire_length, len(each.data)))
        for at, each in enumerate(some)
    ]
    batch = RecordBatch(Batch.of(some), Table(Batch.of(some)).rows, {})
    assert write_or_fail([batch, batch], file_format) == write_or_fail(some * 2, file_format)


@pytest.mark.parametrize("command", [["rewrite"], ["dissect", "-Y", "frame.number != 3"], ["dissect", "-Y", "lldp"]])
def test_frames_of_an_unknown_link_are_left_out(tmp_path, command):
    data = bytes(LRH() / BTH() / b"")
    erf = [struct.pack(">8xBBHHH", kind, 4, 16 + len(data), 0, len(data)) + data for kind in (21, 21, 21, 1, 21, 1, 21)]
    (tmp_path / "in.erf").write_bytes(b"".join(erf))
    assert_both_paths_agree(*command, tmp_path / "in.erf", *["-w"] * (command[0] == "dissect"), tmp_path / "out.pcap")
    assert len(list(ibwire.read(tmp_path / "out.pcap"))) == {"rewrite": 5, "lldp": 0}.get(command[-1], 4)


@pytest.mark.parametrize("name", ["out.pcap", "out.pcapng"])
def test_drops_after_the_last_frame_that_is_read_are_not_counted(tmp_path, name):
    data = bytes(write_only())
    write_records(
        tmp_path / "in.pcapng", [Record(1, at, data, len(data), "ethernet", drops=at // 8) for at in range(12)]
    )
    assert assert_both_paths_agree("rewrite", "-c", 6, tmp_path / "in.pcapng", tmp_path / name)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A capture that is read in tables, with RoCE v2 over IPv4 and IPv6."""
    packets = [each for at in range(50) for each in make_plain_packets(at) if each.link == "ethernet"]
    packets = [ibwire.decode(bytes(each)) for each in packets]
    ibwire.write(path := tmp_path_factory.mktemp("large") / "in.pcap", packets * (FRAMES_BEFORE_TABLES // 100 + 1))
    return path


@needs_program("tshark")
@pytest.mark.parametrize(("words", "name"), [(SET, "out.pcap"), (ANONYMIZE, "out.pcapng.gz")])
def test_tshark_and_scapy_find_the_checksums_good(tmp_path, large, words, name):
    from scapy.contrib import roce
    from scapy.layers.l2 import Ether

    assert ibwire_in_process("rewrite", large, tmp_path / name, *words.split()).returncode == 0
    fields = ["ip.checksum.status", "udp.checksum.status", "ip.src", "_ws.malformed"]
    checks = ["-o", "ip.check_checksum:TRUE", "-o", "udp.check_checksum:TRUE", *NO_GUESSING]
    lines = run("tshark", "-r", tmp_path / name, *checks, "-Tfields", *(f"-e{each}" for each in fields)).splitlines()
    # The file repeats every 100 frames. It starts frame by frame, and ends in a table.
    assert (len(lines), lines[-100:]) == (FRAMES_BEFORE_TABLES + 100, lines[:100])
    assert {(ip, udp, malformed) for ip, udp, _, malformed in (each.split("\t") for each in lines)} == {
        ("1", "1", ""),
        ("", "1", ""),
    }
    assert not any("\t10.0.0." in each for each in lines)
    for frame in list(ibwire.read(tmp_path / name))[-100::2]:
        packet = Ether(frame.data)
        del packet[roce.BTH].icrc
        assert bytes(packet) == frame.data


def test_a_small_file_is_rewritten_without_numpy(tmp_path):
    words = ["rewrite", PCAPS / "rxe-rnr-nak.pcap", tmp_path / "out.pcap", "-Y", "bth", *SET.split(), "--anonymize"]
    code = "import sys; from ibwire import cli; assert cli._run() == 0; print('numpy' in sys.modules)"
    assert run(sys.executable, "-c", code, *words) == "False\n"
