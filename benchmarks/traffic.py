"""The traffic in the benchmarks' large captures."""

from collections.abc import Callable, Iterator
from itertools import count, cycle

from ibwire import Packet
from ibwire.declare import Header
from ibwire.headers import AETH, BTH, LRH, RETH, UDP, Ethernet, IPv4, Opcode
from ibwire.headers.operations import OPERATIONS, Payload, list_extension_headers

CONNECTIONS = 64
MIDDLES = 6
GAP_NS = 83  # 12 million packets a second
START_NS = 1_700_000_000 * 10**9

# The headers before the BTH, from one host's number to another's.
Carrier = Callable[[int, int], list[Header]]


def roce(source: int, destination: int) -> list[Header]:
    ip = IPv4(src=f"10.0.0.{source}", dst=f"10.0.0.{destination}", dscp=26, ecn=2)
    return [Ethernet(), ip, UDP(src_port=0xC000 + source + destination, checksum=0)]


def native(source: int, destination: int) -> list[Header]:
    return [LRH(slid=source, dlid=destination)]


def writes(carrier: Carrier, mtu: int) -> Iterator[Packet]:
    """WRITEs of eight packets and their ACKs, with the connections' packets interleaved."""
    payload = (bytes(range(256)) * 16)[:mtu]
    ends = [(carrier(1 + at, 101 + at), carrier(101 + at, 1 + at), 0x100 + at) for at in range(CONNECTIONS)]
    opcodes = [Opcode.RC_RDMA_WRITE_FIRST, *[Opcode.RC_RDMA_WRITE_MIDDLE] * MIDDLES, Opcode.RC_RDMA_WRITE_LAST]
    size = mtu * len(opcodes)
    for message in count():
        for psn, opcode in enumerate(opcodes, message * len(opcodes)):
            for out, _, qp in ends:
                bth = BTH(opcode, dest_qp=qp, psn=(psn + 1000 * qp) % 2**24, ack_req=opcode is opcodes[-1])
                reth = [RETH(0x7F0000000000 + (qp << 32) + message * size, qp, size)] if opcode is opcodes[0] else []
                yield Packet([*out, bth, *reth], payload)
        for _, back, qp in ends:
            bth = BTH(Opcode.RC_ACKNOWLEDGE, dest_qp=qp + 0x100, psn=(psn + 1000 * qp) % 2**24)
            yield Packet([*back, bth, AETH(msn=(message + 1) % 2**24)])


def mixed() -> Iterator[Packet]:
    """Every opcode of RC, UC, UD and XRC in turn, with payloads of many sizes. It is no conversation."""
    opcodes = [opcode for opcode in Opcode if not opcode.name.startswith("RD_")]
    carriers = [roce(1 + at, 101 + at) for at in range(CONNECTIONS)]
    for number, opcode, carrier in zip(count(), cycle(opcodes), cycle(carriers)):
        allowed = OPERATIONS[opcode].payload
        size = {Payload.NONE: 0, Payload.EIGHT: 8, Payload.MTU: 256}.get(allowed, 1 + number * 7 % 256)
        rest = [
            RETH(dma_length=4096) if cls is RETH and allowed is Payload.MTU else cls()
            for cls in list_extension_headers(opcode)
        ]
        yield Packet([*carrier, BTH(opcode, psn=number % 2**24), *rest], bytes(size))


def timed(packets: Iterator[Packet], number: int) -> Iterator[tuple[int, Packet]]:
    return zip(range(START_NS, START_NS + number * GAP_NS, GAP_NS), packets, strict=False)
