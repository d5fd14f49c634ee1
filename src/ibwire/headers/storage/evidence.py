"""What one packet shows of a storage protocol. `capture.recognition` weighs it with the rest of its connection."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple

from ibwire.codec.decoder import DecodedPacket
from ibwire.headers.storage import iser, nvme, nvme_codes, rpc, srp
from ibwire.headers.storage.iser import ISCSIOpcode
from ibwire.headers.storage.scsi import SCSIStatus
from ibwire.headers.storage.srp import SRPOpcode

_ZERO = (0,)


class Evidence(NamedTuple):
    """What a well-formed message gives towards the proof that its connection carries storage."""

    # What its command or its reply has too.
    tag: int
    # None if the packet does not say.
    is_reply: bool | None
    # Other traffic is unlikely to look like it, so two with different tags are proof.
    is_distinctive: bool = True
    # What all the messages of one direction have in common.
    sqid: int = 0
    # The kind of NVMe queue that it shows.
    queue: nvme_codes.Queue | None = None


class Pattern:
    """The values that some bytes of a payload may have, by offset."""

    def __init__(self, allowed: Mapping[int, Collection[int]], zeros: Collection[int] = ()) -> None:
        self.allowed = dict(sorted({**dict.fromkeys(zeros, _ZERO), **allowed}.items()))
        self.size = max(self.allowed) + 1

    @cached_property
    def match(self) -> Callable[[bytes, int], object]:
        """A function of a frame and of its payload's offset, whose result is true if the bytes fit."""
        return re.compile(self.expression, re.S).match

    @cached_property
    def expression(self) -> bytes:
        places = (self.allowed.get(offset) for offset in range(self.size))
        return b"".join(b"[%s]" % re.escape(bytes(each)) if each else b"." for each in places)


class Shape(NamedTuple):
    """A kind of message: a quick test of a SEND's size and bytes, and a closer look at the decoded packet."""

    protocol: str
    # With the pad.
    sizes: range
    pattern: Pattern
    examine: Callable[[DecodedPacket], Evidence | None]


def _examine_nvme_command(packet: DecodedPacket) -> Evidence | None:
    if not (sgl := packet.nvme_keyed_sgl or packet.nvme_sgl):
        return None
    # An opcode that ibwire does not know is decoded like an admin command's.
    is_unknown = packet.nvme_dwords and packet.nvme_cmd.opcode not in nvme_codes.ADMIN_COMMANDS
    queue = None if is_unknown else find_nvme_queue(packet)
    return Evidence(packet.nvme_cmd.cid, False, bool(sgl.type or sgl.subtype), queue=queue)


def find_nvme_queue(packet: DecodedPacket) -> nvme_codes.Queue | None:
    """Return the kind of NVMe queue that a SEND or a CM REQ shows."""
    return nvme.find_queue([each for each in packet._with_storage("nvme").headers if each._spec.protocol])


def _examine_nvme_completion(packet: DecodedPacket) -> Evidence | None:
    cqe = packet.nvme_cqe
    return Evidence(cqe.cid, True, False, cqe.sqid) if cqe and any(cqe._values) else None


def _examine_rpc(packet: DecodedPacket) -> Evidence | None:
    header = packet.rpcordma
    if not header or not header.credits:
        return None
    if message := packet.rpc:
        is_sound = message.xid == header.xid and message.type in (rpc.CALL, rpc.REPLY)
        return Evidence(header.xid, message.type == rpc.REPLY) if is_sound else None
    if packet.rpcordma_error:
        return Evidence(header.xid, True, False)
    segment = packet.rpcordma_read or packet.rpcordma_write or packet.rpcordma_reply
    if not (segment and segment.key):
        return None
    if header.type == rpc.RPCOverRDMAType.NOMSG:
        return Evidence(header.xid, not packet.rpcordma_read)
    # The snap length left out the RPC header.
    return Evidence(header.xid, None) if packet.stop else None


def _examine_iser(packet: DecodedPacket) -> Evidence | None:
    if not (pdu := packet.iscsi):
        return None
    has_buffer = packet.iser.read_valid or packet.iser.write_valid or pdu.data_length
    is_command = pdu.opcode == ISCSIOpcode.SCSI_COMMAND and has_buffer
    is_distinctive = (is_command or pdu.opcode == ISCSIOpcode.SCSI_RESPONSE) and pdu.flags
    return Evidence(pdu.task_tag, bool(pdu.opcode & iser.FROM_TARGET), bool(is_distinctive))


def _examine_srp(packet: DecodedPacket) -> Evidence | None:
    if response := packet.srp_rsp:
        return Evidence(response.tag, True, isinstance(response.status, SCSIStatus) and response.credits < 1 << 16)
    request, command = packet.srp_cmd or packet.srp_task, packet.scsi_cdb
    return request and Evidence(request.tag, False, bool(command and command.blocks))


def _at_least(size: int) -> range:
    return range(size, 1 << 16)


_SHAPES = (
    # It asks for an SGL, of a type that RDMA has, and has no metadata pointer.
    Shape(
        "nvme",
        _at_least(nvme.COMMAND_SIZE),
        Pattern({1: (0x40, 0x41, 0x42, 0x80, 0x81, 0x82), 39: (0x00, 0x01, 0x40, 0x4F)}, range(16, 24)),
        _examine_nvme_command,
    ),
    # The queue's head is small or unused, its ID is below 2,048, and the status has a known type.
    Shape(
        "nvme",
        range(16, 17),
        Pattern(
            {
                9: (*range(0x40), 0xFF),
                11: range(8),
                15: [byte for byte in range(256) if byte >> 1 & 7 in (0, 1, 2, 3, 7)],
            }
        ),
        _examine_nvme_completion,
    ),
    # Version 1, a type that is in use, and the start of a list or an error code.
    Shape(
        "nfs",
        _at_least(20),
        Pattern({7: (1,), 15: (0, 1, 4), 19: (0, 1, 2)}, (4, 5, 6, 8, 9, 12, 13, 14, 16, 17, 18)),
        _examine_rpc,
    ),
    Shape(
        "iser",
        _at_least(76),
        Pattern(
            {0: (0x10, 0x14, 0x18, 0x1C), 28: [opcode | flag for opcode in ISCSIOpcode for flag in (0, 0x40)]},
            (1, 2, 3),
        ),
        _examine_iser,
    ),
    Shape(
        "srp",
        _at_least(48),
        Pattern(
            {
                0: (SRPOpcode.COMMAND, SRPOpcode.TASK_MANAGEMENT),
                5: [out << 4 | into for out in srp.SRPFormat for into in range(3)],
            },
            (2, 3, 4, 16, 17, 18, 19),
        ),
        _examine_srp,
    ),
    Shape("srp", _at_least(36), Pattern({0: (SRPOpcode.RESPONSE,)}, (2, 3, 16, 17, 28, 29, 32, 33)), _examine_srp),
)
NVME_COMMAND, NVME_COMPLETION = _SHAPES[:2]
# A SEND may fit several, so each has a bit.
SHAPES = {1 << index: shape for index, shape in enumerate(_SHAPES)}


@lru_cache(maxsize=1 << 13)
def match_any_shape(size: int) -> Callable[[bytes, int], object]:
    """Return a function like `Pattern.match` for all the shapes of this size. It turns other traffic away quickly."""
    return re.compile(
        b"|".join([b"(?!)", *(each.pattern.expression for each in _SHAPES if size in each.sizes)]), re.S
    ).match


_PORTS = {4420: "nvme", 20049: "nfs", 3260: "iser"}
_FORMATS = (2, 4, 6, 10, 12, 14)
_SRP_LOGIN = Pattern({25: _FORMATS}, (*range(8), 16, *range(20, 25)))
_SRP_IP_LOGIN = Pattern({9: _FORMATS}, (8, 11, 12))


def recognize_request(packet: DecodedPacket) -> str | None:
    """Return the protocol that a CM REQ asks for, by its private data and its port."""
    data, has_addresses = packet.payload, packet.cm_ipv4 or packet.cm_ipv6
    if has_addresses and data.startswith(rpc.CM_MAGIC.to_bytes(4)):
        return "nfs"
    if (protocol := _PORTS.get(packet.cm_req.dst_port)) == "nvme":
        # Format 0, and a receive queue.
        return protocol if data.startswith(bytes(2)) and any(data[4:6]) else None
    if protocol or not (_SRP_IP_LOGIN if has_addresses else _SRP_LOGIN).match(data, 0):
        return protocol
    decoded = packet._with_storage("srp")
    login = decoded.srp_login or decoded.srp_ip_login
    return "srp" if login and login.request_size >= 64 and any(login.target) else None
