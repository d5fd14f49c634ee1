"""ibwire's own packets given to scapy, and scapy.contrib.roce's way of padding."""

import inspect

import pytest
from scapy.contrib import roce
from scapy.layers.inet import IP, UDP
from scapy.sendrecv import send, sendp, sndrcv
from scapy.supersocket import SuperSocket
from scapy.utils import PcapWriter, wrpcap, wrpcapng

import ibwire
from ibwire.craft import Connection, End
from ibwire.scapy import BTH, RETH, from_scapy

from support import PCAPS

BELOW = IP(src="192.0.2.1", dst="192.0.2.2") / UDP(sport=1, dport=4791)
FORMS = {
    "one": lambda request: (request[0], request[:1]),
    "list": lambda request: (list(request), request),
    "tuple": lambda request: (tuple(request), request),
    "request": lambda request: (request, request),
    "generator": lambda request: ((packet for packet in request), request),
    "nested": lambda request: ([request, request.ack()], [*request, request.ack()]),
}


def write_request(a="192.0.2.1", b="192.0.2.2"):
    return Connection(End(a, 17), End(b, 18)).write(bytes(2500), va=0, r_key=1)


def write_each(path, packets):
    with PcapWriter(path) as writer:
        writer.write(packets)


class Recorder(SuperSocket):
    """Keeps what is sent, and receives nothing."""

    def __init__(self):
        self.sent = []

    def send(self, packet):
        self.sent.append(bytes(packet))

    def close(self):
        pass

    @staticmethod
    def select(sockets, remain=None):
        return []


@pytest.mark.parametrize("write", [wrpcap, wrpcapng, write_each])
@pytest.mark.parametrize("ends", [(), (1, 2)], ids=["roce", "native"])
@pytest.mark.parametrize("form", FORMS)
def test_writers_make_one_frame_of_each_packet(installed, tmp_path, write, ends, form):
    given, expected = FORMS[form](write_request(*ends))
    write(str(tmp_path / "out"), given)
    frames = [(frame.link, frame.data) for frame in ibwire.read(tmp_path / "out")]
    assert frames == [(packet.link, bytes(packet)) for packet in expected]


def test_frames_keep_their_times(installed, tmp_path):
    path = PCAPS / "rxe-crafted.pcap"
    wrpcap(str(tmp_path / "out"), ibwire.read(path), nano=True)
    theirs, ours = ([(frame.time_ns, frame.data) for frame in ibwire.read(each)] for each in (tmp_path / "out", path))
    assert theirs == ours


@pytest.mark.parametrize("write", [wrpcap, wrpcapng])
@pytest.mark.parametrize("form", ["one", "list"])
def test_without_install_writers_refuse(tmp_path, write, form):
    with pytest.raises(ibwire.EncodeError, match="install"):
        write(str(tmp_path / "out"), FORMS[form](write_request())[0])
    assert "psn" in dict(inspect.getmembers(write_request()[0].bth))


@pytest.mark.parametrize("form", FORMS)
def test_senders_send_each_packet_whole(installed, form):
    for sender in (
        lambda socket, packets: sendp(packets, socket=socket, verbose=False),
        lambda socket, packets: sndrcv(socket, packets, timeout=0.01, verbose=False, threaded=False),
    ):
        given, expected = FORMS[form](write_request())
        sender(socket := Recorder(), given)
        assert socket.sent == list(map(bytes, expected))


def test_an_ip_packet_is_routed_and_sent(installed):
    packet = from_scapy(BELOW / BTH())
    send(packet, socket=(socket := Recorder()), verbose=False)
    assert socket.sent == [bytes(packet)]


@pytest.mark.parametrize("count", range(4))
@pytest.mark.parametrize("size", [0, 5, 8])
def test_padcount_gives_the_bytes_of_contrib(count, size):
    ours, theirs = (BELOW / layer(opcode=4, dqpn=3, padcount=count) / (b"x" * size) for layer in (BTH, roce.BTH))
    assert bytes(ours) == bytes(theirs)
    later = BELOW / BTH(opcode=4, dqpn=3) / (b"x" * size)
    later.padcount = count
    assert bytes(later) == bytes(theirs)


@pytest.mark.parametrize(
    ("fields", "payload"),
    [({"padcount": 3}, b"hello\0\0\0"), ({"pad_count": 3}, b"hello\0\0\0"), ({"pad_count": 3}, b"hello")],
)
def test_a_payload_is_padded_once(fields, payload):
    assert bytes(BELOW / BTH(opcode=10, **fields) / RETH() / payload) == bytes(
        BELOW / BTH(opcode=10) / RETH() / b"hello"
    )
