"""NVMe-oF traffic, built from the bytes of the specification and not from ibwire's headers."""

import io
import struct

import ibwire

from support.conversations import US, Tape, pair

READ, WRITE, ASYNC_EVENT, KEEP_ALIVE = 0x02, 0x01, 0x0C, 0x18
VA = 0x10000


class Queue:
    """One connection on a tape. It starts with `warm_up` Reads of 100 µs, by which it is recognised."""

    def __init__(self, tape=None, number=0, *, queue=1, warm_up=20, **options):
        self.tape, self.link, self.queue = tape or Tape(), pair(number, **options), queue
        for tag in range(warm_up):
            self.read(tag) if queue else self.complete(self.submit(tag + 1, KEEP_ALIVE, 0))

    def command(self, tag, opcode=READ, length=512, *, key=7, va=VA):
        sgl = struct.pack("<Q", va) + length.to_bytes(3, "little") + struct.pack("<IB", key, 0x40)
        head = struct.pack("<BBHI16x", opcode, 0x40, tag, int(self.queue > 0))
        return self.link.send(head + sgl + struct.pack("<QH14x", 8 * tag, max(length // 512 - 1, 0)))

    def data(self, length=512, *, key=7, va=VA):
        return self.link.reverse.write(bytes(length), va=va, r_key=key)

    def completion(self, tag, status=0):
        return self.link.reverse.send(struct.pack("<QHHHH", 0, 0, self.queue, tag, status << 1))

    def put(self, request, after=US):
        """Add a request and its ACK, and return the frame of its first packet."""
        return self.tape.add(*request, request.ack(), after=after)[0]

    def submit(self, tag, *arguments, after=10 * US, **options):
        self.put(self.command(tag, *arguments, **options), after)
        return tag

    def complete(self, tag, status=0, after=US):
        return self.put(self.completion(tag, status), after)

    def read(self, tag, wait=97 * US, status=0):
        """Add a Read, which takes 3 µs more than `wait`."""
        self.submit(tag)
        self.put(self.data(), wait)
        return self.complete(tag, status)


def list_ios(tape, **options):
    return ibwire.io(io.BytesIO(bytes(tape)), **options).collect()


def last_io(tape, **options):
    return list_ios(tape, **options).row(-1, named=True)
