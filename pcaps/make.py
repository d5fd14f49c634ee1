"""Makes the captures here that are built rather than recorded: `python pcaps/make.py [FOLDER]`."""

import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import ibwire
from ibwire import flow_control
from ibwire.headers import ERSPAN2, GRE, GRH, LRH, Ethernet, FlowControl, IPv4

HERE = Path(__file__).parent

Timed = Iterator[tuple[int, ibwire.Packet]]


def recorded(name: str) -> Timed:
    return ((frame.time_ns or 0, frame.packet) for frame in ibwire.read(HERE / name))


def mirror() -> Timed:
    """Through ERSPAN, from a switch that overwrites the UDP source port and keeps 256 bytes."""
    tunnel = Ethernet() / IPv4(src="198.51.100.9", dst="198.51.100.10")
    for sequence, (time_ns, packet) in enumerate(islice(recorded("rxe-rc-opcodes.pcap"), 12)):
        rewritten = bytes(packet.replace({"udp.src_port": 4791}, icrc=packet.icrc.value))
        yield time_ns, tunnel / GRE(sequence=sequence) / ERSPAN2(session=7) / rewritten[:256]


def native() -> Timed:
    """The same transport on an InfiniBand link: the requests with a GRH, and a link packet after each."""
    sent = 0
    for time_ns, packet in islice(recorded("rxe-rc-opcodes.pcap"), 12):
        is_request = packet.aeth is None
        carriers = [LRH(slid=1, dlid=2), GRH()] if is_request else [LRH(slid=2, dlid=1)]
        moved = ibwire.Packet([*carriers, *packet.headers[3:]], packet.payload)
        yield time_ns, moved
        if is_request:
            sent = flow_control.blocks_sent(sent, len(bytes(moved)))
            yield time_ns + 1000, ibwire.Packet([FlowControl(fctbs=sent, fccl=flow_control.credit_limit(0, 1024))])


def pauses() -> Timed:
    yield 0, flow_control.pfc_frame({3: 0xFFFF})
    yield 20_000, flow_control.pfc_frame({3: 0})
    yield 50_000, flow_control.pause_frame(1000)


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else HERE
    for name, packets in (("mirror.pcap", mirror()), ("native.pcap", native()), ("pauses.pcap", pauses())):
        ibwire.write(folder / name, packets)
