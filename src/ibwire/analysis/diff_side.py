"""One side of a comparison. Its packets wait in a temporary file, and only their hashes stay in memory."""

import pickle
from array import array
from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import IO, NamedTuple

from ibwire.analysis.diff_fields import parts, verdicts
from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.stack import Stack
from ibwire.craft.segments import PSNS
from ibwire.frames import Frame
from ibwire.headers import BTH
from ibwire.headers.operations import OPERATIONS
from ibwire.registry.roles import Checksum


class Numbered(NamedTuple):
    number: int
    packet: DecodedPacket


class Side:
    """The hashes leave out what is ignored."""

    def __init__(self, frames: Iterable[Frame], ignored: frozenset[str], spool: IO[bytes]) -> None:
        self.everything = array("q")
        # Headers and payload, without checksums and CRCs.
        self.content = array("q")
        # The opcode, QP and PSN, which name a packet however a switch has changed it.
        self.identity = array("q")
        # The opcode, or else the innermost header.
        self.kind = array("q")
        # The kind and the payload, which outlast renumbering.
        self.cargo = array("q")
        # If PSNs are ignored, how far each is from its flow's first.
        self.progress = array("q")
        self._ignored, self._spool, self._offsets = ignored, spool, array("q", [0])
        self._first_psns: dict[Hashable, int] = {}
        for frame in frames:
            self._hash(frame.packet)
            self._offsets.append(self._offsets[-1] + spool.write(pickle.dumps((frame.number, frame.packet._source))))

    def __len__(self) -> int:
        return len(self.content)

    def __getitem__(self, at: int) -> Numbered:
        self._spool.seek(start := self._offsets[at])
        number, (data, link, wire_length, udp_ports) = pickle.loads(self._spool.read(self._offsets[at + 1] - start))
        return Numbered(number, decode(data, link, wire_length=wire_length, udp_ports=udp_ports))

    def _hash(self, packet: DecodedPacket) -> None:
        stack, ignored = packet._stack, self._ignored
        headers = (int.from_bytes(bytes(packet)[: stack.size]) & _compared_bits(stack, ignored)).to_bytes(stack.size)
        rest = [value for name, value in parts(packet).items() if name not in ignored]
        content = hash((stack.placed, headers, *rest))
        faults = [
            (place, verdict)
            for place, verdict in verdicts(packet)
            if verdict.status != "good" and place[0] not in ignored
        ]
        self.everything.append(hash((content, *faults)))
        self.content.append(content)
        if bth := packet.bth:
            opcode, qp, psn = (
                None if f"bth.{name}" in ignored else getattr(bth, name) for name in ("opcode", "dest_qp", "psn")
            )
            progress = self._progress(packet, bth) if psn is None else 0
            self.identity.append(hash((opcode, qp, psn, progress)))
            self.kind.append(hash((opcode,)))
            self.progress.append(progress)
        else:
            self.identity.append(content)
            self.kind.append(hash(stack.placed[-1].spec.name if stack.placed else packet.link))
            self.progress.append(0)
        self.cargo.append(hash((self.kind[-1], "payload.data" in ignored or packet.payload)))

    def _progress(self, packet: DecodedPacket, bth: BTH) -> int:
        addressed = [header for header in packet.headers if header._spec.ends][-1:]
        ends = [getattr(header, end) for header in addressed for end in header._spec.ends or ()]
        # Responses carry the PSNs of the other end's requests.
        flow = (*ends, bth.dest_qp, bth.opcode in OPERATIONS and OPERATIONS[bth.opcode].response)
        return (bth.psn - self._first_psns.setdefault(flow, bth.psn)) % PSNS


@lru_cache(maxsize=4096)
def _compared_bits(stack: Stack, ignored: frozenset[str]) -> int:
    """A mask over the bytes of the headers."""
    places = (
        placed.bits(member)
        for placed in stack.placed
        for member in placed.spec.fields.values()
        if member.name not in ignored and not isinstance(member.role, Checksum)
    )
    return sum(bits.mask << bits.shift + 8 * (stack.size - bits.stop) for bits in places)
