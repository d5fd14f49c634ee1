"""Which link pasted bytes are read as, and where one pasted packet ends."""

import json
import random
from itertools import islice
from unittest.mock import patch

import pytest

import ibwire
from ibwire.capture.hex_packets import split_packets
from ibwire.codec.graph import find_link_type
from ibwire.craft import Connection, End
from ibwire.headers import BTH, GRH, LRH, UDP, Ethernet, FlowControl, IPv4, IPv6, LinuxSLL, LinuxSLL2, Opcode
from ibwire.headers.link_guessing import guess_link
from ibwire.headers.operations import OPERATIONS, list_extension_headers

from support import shared_captures
from support.in_process import ibwire_in_process
from support.packets import write_only

NOISE = random.Random(1).randbytes(1024)
LINKS = {
    "ethernet": [Ethernet(), IPv4(), UDP()],
    "ethernet v1": [Ethernet(), GRH()],
    "infiniband": [LRH()],
    "ip": [IPv6(), UDP()],
    "grh": [GRH()],
    "linux-sll": [LinuxSLL(), IPv4(), UDP()],
    "linux-sll2": [LinuxSLL2(), IPv4(), UDP()],
    "bth": [],
}


def packet_of(before, opcode, size=None, icrc=0, **bth):
    size = min(OPERATIONS[opcode].payload.sizes) if size is None else size
    headers = [*before, BTH(opcode, **bth), *(cls() for cls in list_extension_headers(opcode))]
    return bytes(ibwire.Packet(headers, NOISE[:size], icrc=icrc, vcrc=0 if icrc == 0 and LRH() in before else None))


def traffic(link, icrc):
    sizes = [
        (Opcode.RC_SEND_ONLY, 5),
        (Opcode.RC_ACKNOWLEDGE, 0),
        (Opcode.RC_ACKNOWLEDGE, 0),
        (Opcode.RC_SEND_LAST, 700),
    ]
    icrc = icrc if LINKS[link] else 0
    return [packet_of(LINKS[link], opcode, size, icrc, psn=psn) for psn, (opcode, size) in enumerate(sizes)]


def rows(data, width):
    return [data[at : at + width] for at in range(0, len(data), width)]


def decoded(*words):
    return [json.loads(line) for line in ibwire_in_process("decode", "--json", *words).stdout.splitlines()]


@pytest.mark.parametrize(
    "layout",
    [
        lambda a, b: [f"{a.hex()}\n{b.hex()}\n"],
        lambda a, b: [f"{a.hex()}\n\n{b.hex()}\n"],
        lambda a, b: [f"{a.hex(':')}\n{b.hex(':')}"],
        lambda a, b: [f"{a!r}\n{b!r}"],
        lambda a, b: [a.hex(), b.hex()],
        lambda a, b: [a.hex(" "), b.hex(" ")],
    ],
)
def test_two_packets_stay_two_and_the_second_is_bad(layout):
    write = Connection(End("192.0.2.1", 17), End("192.0.2.2", 18)).write(b"hello", va=0, r_key=7)
    packets = decoded(*layout(bytes(write[0]), bytes(write.ack().replace(icrc=0))))
    assert [packet["icrc"]["status"] for packet in packets] == ["good", "bad"]


@pytest.mark.parametrize("icrc", [None, 0], ids=["good", "bad"])
@pytest.mark.parametrize("width", [4, 16, 30, 64, 5000])
@pytest.mark.parametrize("link", LINKS)
def test_packets_are_found_in_lines_of_any_width(link, width, icrc):
    packets = traffic(link, icrc)
    lines = [row for packet in packets for row in rows(packet, width)]
    assert split_packets(lines) == split_packets(lines, [link.split()[0]]) == packets
    assert split_packets(rows(packets[-1], width)) == packets[-1:]


@pytest.mark.parametrize("link", LINKS)
def test_cut_packets_stay_apart(link):
    packets = [packet_of(LINKS[link], Opcode.RC_SEND_MIDDLE, psn=psn)[:96] for psn in range(8)]
    assert split_packets(packets) == packets


def test_lines_of_other_links_and_other_protocols_stay_apart():
    unknown = bytes(Ethernet(ethertype=0x88F7) / bytes(46))
    credits = [ibwire.encode(FlowControl(vl=1)), ibwire.encode(FlowControl(vl=2), lpcrc=0)]
    packets = [unknown, unknown, *(traffic(link, None)[0] for link in LINKS), traffic("ip", None)[0], *credits]
    assert split_packets(packets) == packets


@pytest.mark.parametrize("icrc", [None, 0], ids=["good", "bad"])
def test_a_header_to_a_line_is_one_packet(icrc):
    packet = ibwire.decode(ibwire.encode(write_only(), icrc=icrc, trailer=b"FCS!"))
    lines = [*map(bytes, packet), packet.payload + packet.pad, bytes(packet)[-8:-4], packet.trailer]
    assert split_packets(lines) == [bytes(packet)]


def test_a_cnp_from_its_bth_on():
    (packet,) = decoded((bytes([0x81, 0, 0xFF, 0xFF, 0x40, 0, 0, 0x21]) + bytes(20) + b"\1\2\3\4").hex(" "))
    assert packet["headers"] == ["bth", "cnp"]


@pytest.mark.parametrize("p_key", [0xFFFF, 0x8005])
@pytest.mark.parametrize("qp", [17, 0x080021])
def test_every_opcode_from_its_bth_on(p_key, qp):
    links = {opcode: guess_link(packet_of([], opcode, p_key=p_key, dest_qp=qp)).packet.link for opcode in Opcode}
    assert links == dict.fromkeys(Opcode, "bth")


@pytest.mark.parametrize("path", shared_captures())
def test_real_frames_from_each_layer_on(path):
    frames = list(islice(ibwire.read(path), 12))
    for frame in frames:
        assert guess_link(frame.data).packet.link == frame.link
        for placed in frame.packet._stack.transport_headers[1:]:
            assert guess_link(frame.data[placed.start :]).packet.link == find_link_type(placed.spec)
    assert split_packets([frame.data for frame in frames]) == [frame.data for frame in frames]


@pytest.mark.parametrize("link", ["ethernet", "ip", "linux-sll"])
def test_a_good_icrc_proves_another_udp_port_for_the_whole_paste(link):
    def to(port, icrc):
        return packet_of([*LINKS[link][:-1], UDP(dst_port=port)], Opcode.RC_SEND_ONLY, 8, icrc).hex()

    done = ibwire_in_process("decode", "--json", input="\n".join([to(5000, 1), to(5000, None), to(5001, 1)]))
    statuses = [(json.loads(line).get("icrc") or {}).get("status") for line in done.stdout.splitlines()]
    assert statuses == ["bad", "good", None]


def test_most_lines_of_noise_are_not_decoded():
    noise = random.Random(1)
    lines = [noise.randbytes(16) for _ in range(10_000)]
    with patch("ibwire.capture.hex_packets.decode", wraps=ibwire.decode) as decode:
        assert b"".join(split_packets(lines)) == b"".join(lines)
    assert 0 < decode.call_count < len(lines)
