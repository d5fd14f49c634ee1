"""The layers, as someone who lives in scapy uses them."""

import pickle

import pytest
from scapy.contrib import roce
from scapy.fields import ByteField, RawVal
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6, IPv6ExtHdrDestOpt
from scapy.layers.l2 import LLC, CookedLinux, CookedLinuxV2, Dot1AD, Dot1Q, Ether
from scapy.packet import Packet, Raw, bind_bottom_up, bind_layers, fuzz, split_bottom_up, split_layers
from scapy.sendrecv import sniff
from scapy.utils import PcapReader, rdpcap, wrpcap, wrpcapng

import ibwire
from ibwire.scapy import (
    AETH,
    BTH,
    ERF,
    ERSPAN2,
    GRH,
    LRH,
    PFC,
    RETH,
    AtomicAckETH,
    FlowControl,
    from_scapy,
    to_scapy,
)

from support import PCAPS, needs_program, run
from support.packets import write_only

pytestmark = pytest.mark.usefixtures("installed")

ETHER = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
OUT = ETHER / IP(src="192.0.2.1", dst="192.0.2.2") / UDP()
BACK = ETHER / IP(src="192.0.2.2", dst="192.0.2.1") / UDP(sport=50000)
WRITE = BTH(opcode="RC_RDMA_WRITE_ONLY", psn=5) / RETH(r_key=7) / b"hello"


@pytest.mark.parametrize(
    "below",
    [
        ETHER / IP() / UDP(),
        ETHER / IP(options=b"\x01\x01\x01") / UDP(sport=53),
        ETHER / IPv6() / IPv6ExtHdrDestOpt() / UDP(sport=4789),
        ETHER / GRH(),
        ETHER / Dot1AD() / Dot1Q() / GRH(),
        CookedLinux() / GRH(),
        CookedLinuxV2() / GRH(),
        LRH() / IPv6() / UDP(),
        ERF() / LRH(),
        ERF() / OUT,
        ETHER / IP() / ibwire.scapy.GRE() / ERSPAN2() / OUT,
    ],
    ids=lambda below: "/".join(layer.__name__ for layer in below.layers()),
)
def test_stacking_reads_back(below):
    packet = from_scapy(below / WRITE)
    assert (packet.bth.psn, packet.reth.dma_length, packet.payload, packet.icrc.status) == (5, 5, b"hello", "good")
    read = type(below)(bytes(below / WRITE))
    assert (read.psn, read[RETH].load, read.icrc_status) == (5, b"hello", "good")


def test_the_source_port_is_not_dns():
    assert ((OUT / BTH()).sport, (OUT / BTH()).dport) == (0xC000, 4791)


def test_given_values_are_written():
    assert bytes(OUT / BTH(pad=b"xyz", pad_count=1, icrc=0x01020304) / b"a").endswith(b"axyz\x01\x02\x03\x04")
    lying = bytes(LRH(packet_length=9, vcrc=b"") / BTH(icrc=b""))
    assert (len(lying), ibwire.decode(lying, "infiniband").lrh.packet_length) == (20, 9)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: BTH(psn=1 << 24),
        lambda: BTH(opcode="NO_SUCH"),
        lambda: BTH(icrc=1 << 32),
        lambda: PFC(quanta=[1]),
        lambda: bytes(LRH() / b"odd"),
        lambda: from_scapy(LLC()),
        lambda: to_scapy(b"bytes"),
    ],
)
def test_mistakes_raise(mistake):
    with pytest.raises(ibwire.EncodeError):
        mistake()


def test_an_edit_keeps_the_crc_until_it_is_deleted():
    packet = LRH(bytes(LRH() / WRITE))
    packet.va = 8
    assert (packet.icrc_status, packet.vcrc_status, from_scapy(packet).icrc.status) == ("bad", "bad", "bad")
    assert "(bad)" in packet.show(dump=True)
    del packet.icrc, packet.vcrc
    edited = from_scapy(packet)
    assert (edited.reth.va, edited.icrc.status, edited.vcrc.status) == (8, "good", "good")


def test_each_packet_of_a_range_or_of_fuzzing_has_its_own_crc():
    ranged = [from_scapy(each) for each in LRH(dlid=[3, 4]) / BTH(psn=(1, 2))]
    assert sorted((each.lrh.dlid, each.bth.psn) for each in ranged) == [(3, 1), (3, 2), (4, 1), (4, 2)]
    fuzzed = ETHER / fuzz(IP(version=4, flags=0, frag=0, dst="192.0.2.2")) / UDP() / fuzz(BTH() / RETH())
    assert {each.icrc.status for each in ranged + [from_scapy(fuzzed) for _ in range(20)]} == {"good"}


def test_an_array_is_fuzzed():
    assert len({tuple(PFC(bytes(fuzz(PFC()))).quanta) for _ in range(4)}) > 1


def test_raw_values_go_where_their_fields_do():
    packet = BTH(psn=RawVal(b"psn"), icrc=RawVal(b"icrc")) / b"data"
    assert (bytes(packet)[9:], packet.summary()) == (b"psndataicrc", "BTH / Raw")


def test_copies_build_the_same_bytes():
    packet = Ether(bytes(OUT / WRITE) + b"\xde\xad\xbe\xef")
    names = {cls.__name__: cls for cls in packet.layers()}
    for copy in (packet.copy(), eval(packet.command(), names), pickle.loads(pickle.dumps(packet))):
        assert (bytes(copy), copy.layers()) == (packet.original, packet.layers())
    assert pickle.loads(pickle.dumps(LRH() / WRITE)).psn == 5


def test_contribs_names_mean_the_same_bits():
    for theirs, ours in ((roce.BTH, BTH), (roce.GRH, GRH)):
        names = [field.name for field in theirs.fields_desc if not field.name.endswith(("gid", "icrc"))]
        rest = {"icrc": 0} if ours is BTH else {}
        for name in names:
            values = dict.fromkeys(names, 0) | {name: 1} | rest
            size = ours._spec.size if ours is BTH else 8
            assert bytes(ours(**values))[:size] == bytes(theirs(**values))[:size]
            assert getattr(ETHER / ours(**values), name) == 1


def test_a_field_name_that_scapy_uses_gets_an_underscore():
    assert AtomicAckETH(bytes(AtomicAckETH(original_value=9))).original_value == 9


def test_scapys_own_bindings_work_on_and_to_our_layers():
    class Mine(Packet):
        fields_desc = (ByteField("letter", 0),)

    bind_layers(RETH, Mine, r_key=7)
    bind_bottom_up(UDP, BTH, dport=5000)
    try:
        packet = Ether(bytes(ETHER / IP() / UDP(sport=50000, dport=5000) / WRITE))
    finally:
        split_layers(RETH, Mine, r_key=7)
        split_bottom_up(UDP, BTH, dport=5000)
    assert (packet.letter, packet.load, packet.icrc_status) == (ord("h"), b"ello", "good")
    assert from_scapy(packet).bth.psn == 5


@pytest.mark.parametrize("last", [LRH, BTH, RETH])
def test_dissection_can_stop_early(last):
    data = bytes(LRH() / WRITE)
    packet = LRH(data, stop_dissection_after=last)
    assert (packet.layers()[-2:], bytes(packet)) == ([last, Raw], data)


def _read(psn, length):
    return BTH(opcode="RC_RDMA_READ_REQUEST", psn=psn) / RETH(dma_length=length)


def _reply(opcode, psn, syndrome=31):
    return BTH(opcode=f"RC_{opcode}", psn=psn) / AETH(syndrome=syndrome)


@pytest.mark.parametrize(
    ("response", "asked", "expected"),
    [
        (_reply("ACKNOWLEDGE", 5), WRITE, True),
        (_reply("ACKNOWLEDGE", 6), WRITE, False),
        (_reply("ACKNOWLEDGE", 5), _read(5, 8), False),
        (_reply("ACKNOWLEDGE", 5), _reply("ACKNOWLEDGE", 5), False),
        (_reply("ACKNOWLEDGE", 5), BTH(opcode="UC_SEND_ONLY", psn=5), False),
        (_reply("ACKNOWLEDGE", 5, 0x62), _read(5, 8), True),
        (_reply("ACKNOWLEDGE", 5, 0x21), WRITE, True),
        (_reply("ACKNOWLEDGE", 0xFFFFFF, 0x60), WRITE, True),
        (_reply("ACKNOWLEDGE", 6, 0x60), WRITE, False),
        (_reply("RDMA_READ_RESPONSE_ONLY", 5), _read(5, 8), True),
        (_reply("RDMA_READ_RESPONSE_ONLY", 5), WRITE, False),
        (_reply("RDMA_READ_RESPONSE_MIDDLE", 0), _read(0xFFFFFF, 3000), True),
        (_reply("RDMA_READ_RESPONSE_LAST", 7), _read(5, 3000), True),
        (_reply("RDMA_READ_RESPONSE_LAST", 8), _read(5, 3000), False),
        (_reply("ATOMIC_ACKNOWLEDGE", 5), BTH(opcode="RC_FETCH_ADD", psn=5), True),
        (_reply("ATOMIC_ACKNOWLEDGE", 5), WRITE, False),
        (WRITE, WRITE, False),
    ],
)
def test_a_response_is_matched_to_its_request(response, asked, expected):
    for out, back in ((OUT, BACK), (LRH(slid=1, dlid=2), LRH(slid=2, dlid=1))):
        assert bool((back / response).answers(out / asked)) == expected
        assert (back / response).hashret() == (out / asked).hashret()
        assert not (out / response).answers(out / asked)


def test_each_real_response_answers_a_request():
    packets = [each for each in rdpcap(str(PCAPS / "rxe-rc-opcodes.pcap")) if BTH in each]
    responses = [each for each in packets if 0x0D <= each.opcode <= 0x12]
    assert len(responses) > 10
    assert all(any(response.answers(each) for each in packets) for response in responses)


def _native():
    packets = [LRH() / WRITE, FlowControl(fccl=9), to_scapy(ibwire.decode(bytes(LRH() / WRITE)[:30], "infiniband"))]
    packets[2].wirelen = 50
    for packet in packets:
        packet.time = 1700000000.25
    return packets


@pytest.mark.parametrize("write", [wrpcap, wrpcapng])
def test_native_packets_are_written_in_erf(write, tmp_path):
    path = str(tmp_path / "native")
    write(path, _native())
    frames = list(ibwire.read(path))
    assert [frame.data for frame in frames] == [bytes(each) for each in _native()]
    assert [(frame.time_ns, frame.wire_length) for frame in frames] == [(1700000000_250000000, n) for n in (50, 6, 50)]
    with PcapReader(path) as reader:
        for packets in (rdpcap(path), sniff(offline=path), list(reader)):
            assert (packets[0].psn, packets[1].lpcrc_status, packets[2].icrc_status) == (5, "good", "unchecked")
            assert [from_scapy(each) for each in packets] == [frame.packet for frame in frames]


@needs_program("tshark")
def test_tshark_opens_what_was_written(tmp_path):
    path = str(tmp_path / "native.pcap")
    wrpcap(path, [*_native()[:1], *rdpcap(str(PCAPS / "native.pcap"))])
    psns = [frame["bth.psn"] for frame in ibwire.read(PCAPS / "native.pcap")]
    shown = run("tshark", "-r", path, "-Y", "!infiniband_link", "-T", "fields", "-e", "infiniband.bth.psn")
    assert shown.split() == [str(psn) for psn in [5, *psns] if psn is not None]


def test_link_type_247_is_written_and_read(tmp_path):
    path = str(tmp_path / "bare.pcap")
    wrpcap(path, LRH() / WRITE, linktype=247)
    assert [frame.data for frame in ibwire.read(path)] == [bytes(LRH() / WRITE)]
    assert rdpcap(path)[0].layers() == [LRH, BTH, RETH, Raw]


def test_a_frame_keeps_its_time_and_wire_length(tmp_path):
    cut = ibwire.decode(bytes(write_only())[:60], wire_length=82)
    ibwire.write(tmp_path / "cut.pcap", [(1700000000_123456789, cut)])
    (layers,) = map(to_scapy, ibwire.read(tmp_path / "cut.pcap"))
    assert (str(layers.time), from_scapy(layers).stop) == ("1700000000.123456789", cut.stop)
