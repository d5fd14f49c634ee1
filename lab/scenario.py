"""What the lab sends, and what must come of it. The tests replay this against the recording."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ibwire import Packet, decode
from ibwire.craft import Connection, End
from ibwire.headers import BTH

# The first WRITE takes the PSN across its wrap.
HOST = End("192.0.2.1", qpn=0x99, psn=0xFFFFFE, mac="02:00:00:00:00:01")
GUEST_ADDRESS, GUEST_MAC = "192.0.2.2", "02:00:00:00:00:02"
MTU = 1024
# The size of the guest's memory region, and where in it a SEND lands.
REGION, INBOX = 4096, 3584


class Step(NamedTuple):
    title: str
    requests: Sequence[Packet]
    replies: Sequence[Packet]
    memory: bytes
    completions: Sequence[str] = ()


def steps(qpn: int, va: int, r_key: int) -> Iterator[Step]:
    """The guest chooses its QPN, and its region's address and key."""
    connection = Connection(HOST, End(GUEST_ADDRESS, qpn, mac=GUEST_MAC), mtu=MTU)
    memory = bytearray(REGION)

    def stored(offset: int, data: bytes) -> bytes:
        memory[offset : offset + len(data)] = data
        return bytes(memory)

    # A prime period makes each packet's bytes different, and the odd length needs pad.
    data = bytes(index % 251 for index in range(2501))
    write = connection.write(data, va=va, r_key=r_key)
    yield Step("a WRITE of three packets lands in memory", write, [write.ack()], stored(0, data))

    read = connection.read(len(data), va=va, r_key=r_key)
    yield Step("a READ returns those bytes", read, read.response(data), bytes(memory))

    text, immediate = b"built by ibwire", 0x1BADCAFE
    send = connection.send(text, immediate=immediate)
    completion = f"success, {len(text)} bytes, immediate {immediate:#x}"
    yield Step("a SEND with immediate completes a receive", send, [send.ack()], stored(INBOX, text), [completion])

    before = int.from_bytes(memory[8:16], "little")  # the guest's byte order
    add = connection.fetch_add(1000, va=va + 8, r_key=r_key)
    after = (before + 1000).to_bytes(8, "little")
    yield Step("a fetch-and-add returns the old value and adds", add, add.response(before), stored(8, after))

    lost = connection.write(b"lost", va=va + 3000, r_key=r_key)
    early = connection.write(b"early", va=va + 3004, r_key=r_key)
    yield Step("a skipped PSN gets a NAK, and writes nothing", early, [lost.nak()], bytes(memory))
    yield Step("the skipped WRITE is accepted", lost, [lost.ack()], stored(3000, b"lost"))
    yield Step("so is the one after it, sent again", early, [early.ack()], stored(3004, b"early"))

    sealed = connection.write(b"sealed", va=va + 3100, r_key=r_key)
    damaged = sealed[0].replace(icrc=sealed[0].icrc.value ^ 1)
    yield Step("a bad ICRC gets no reply, and writes nothing", [damaged], [], bytes(memory))
    yield Step("the same packet with a good ICRC is accepted", sealed, [sealed.ack()], stored(3100, b"sealed"))


def transport(packet: Packet) -> bytes:
    """From the BTH through the pad. The IP ID and the UDP port, and so the ICRC, are each sender's own choice."""
    received = decode(bytes(packet), packet.link)
    headers = received.headers[received.headers.index(received[BTH]) :]
    return b"".join(map(bytes, headers)) + received.payload + received.pad
