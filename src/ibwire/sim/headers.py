"""Headers that only `ibwire simulate` sends: gateway keepalives, and the Channel Reservation Protocol (CRP).

Neither NVIDIA's Skyway nor CRP has a published format, so these are ibwire's own. They would misread other people's
packets, so they are declared only on request: `--plugin ibwire.sim.headers`.

CRP uses vendor opcodes. Its BTH has the connection's QPN and the PSN of the message's first packet, and its cells
(time slots) are numbered from the start of the run.
"""

from enum import IntEnum

from construct import Array, Int8ub, Int16ub, Int32ub, Int64ub

from ibwire.declare import Header, Host, bind, field, header
from ibwire.headers import UDP, define_opcode

__all__: list[str] = []

KEEPALIVE_PORT = 61064
# A gateway domain has this many GIDs, one for each virtual function.
GID_COUNT = 64
NO_OWNER = 0


class KeepaliveType(IntEnum):
    # Sent to the master, or in answer to a bid.
    MEMBER = 1
    # Broadcast by a member that has no master, to start an election.
    BID = 2
    # Broadcast by the master.
    MASTER = 3


def _format_port_mask(mask: int) -> str:
    return ", ".join(str(bit + 1) for bit in range(8) if mask >> bit & 1)


@header("keepalive", "Gateway keepalive (ibwire's own format)", size=77, safe=True, closed=True)
class Keepalive(Header):
    kind: int = field(Int8ub, "Who sends it", default=KeepaliveType.MEMBER, enum=KeepaliveType)
    appliance: int = field(Int8ub, "The sender's number in its domain", default=1)
    priority: int = field(Int8ub, "The highest becomes master; 0 never does", default=100)
    active_ports: int = field(Int8ub, "How many of its adapters can forward", default=0)
    port_mask: int = field(
        Int8ub, "Which those are, from the lowest bit", default=0, hex=True, meaning=_format_port_mask
    )
    system_guid: int = field(Int64ub, "The higher breaks a tie", default=0, hex=True, identifies=Host())
    owners: tuple[int, ...] = field(
        Array(GID_COUNT, Int8ub),
        "Whom the master gave each GID: 0x23 is appliance 2, adapter 3; 0 is nobody",
        default=(NO_OWNER,) * GID_COUNT,
        hex=True,
    )

    def summary(self) -> str:
        kind = self.kind.name.lower() if isinstance(self.kind, KeepaliveType) else f"kind={self.kind}"
        return f"{kind} gw{self.appliance} priority={self.priority} active_ports={self.active_ports}"


bind(UDP, Keepalive, dst_port=KEEPALIVE_PORT)


class RetryReason(IntEnum):
    NO_COMMON_CELL = 1
    ROOM_GONE = 2


@header("crp_request", "Reservation request (ibwire's own format)", size=16, safe=True)
class CRPRequest(Header):
    cycles: int = field(Int16ub, "The size of the message", default=0)
    cells: int = field(Int16ub, "How many bits of the vector count", default=0)
    first_cell: int = field(Int32ub, "The cell of the vector's lowest bit", default=0)
    vector: int = field(Int64ub, "A bit for each cell that all resources so far can serve", default=0, hex=True)

    def summary(self) -> str:
        vector = "".join("FT"[self.vector >> bit & 1] for bit in range(min(self.cells, 64)))
        return f"{self.cycles} cycles from cell {self.first_cell}: {vector}"


@header("crp_grant", "Reservation grant (ibwire's own format)", size=8, safe=True)
class CRPGrant(Header):
    cycles: int = field(Int16ub, "The size of the message", default=0)
    reserved: int = field(Int16ub, "Reserved", default=0)
    cell: int = field(Int32ub, "The source sends when this cell begins", default=0)

    def summary(self) -> str:
        return f"{self.cycles} cycles in cell {self.cell}"


@header("crp_retry", "Reservation retry (ibwire's own format)", size=4, safe=True)
class CRPRetry(Header):
    cycles: int = field(Int16ub, "The size of the message", default=0)
    reason: int = field(Int16ub, "Why nothing was granted", default=RetryReason.NO_COMMON_CELL, enum=RetryReason)

    def summary(self) -> str:
        reasons: dict[int, str] = {
            RetryReason.NO_COMMON_CELL: "no common cell",
            RetryReason.ROOM_GONE: "the room has gone",
        }
        return reasons.get(self.reason, f"reason {self.reason}")


CRP_REQUEST = define_opcode(0xF0, "IBWIRE_CRP_REQUEST", CRPRequest)
CRP_GRANT = define_opcode(0xF1, "IBWIRE_CRP_GRANT", CRPGrant)
CRP_RETRY = define_opcode(0xF2, "IBWIRE_CRP_RETRY", CRPRetry)
