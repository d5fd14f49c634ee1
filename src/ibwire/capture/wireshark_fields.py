"""The fields that Wireshark's users expect and that no header holds: `data.*`, `_ws.*`, and two of the frame's."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ibwire.codec import registry
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.fields import FrameField, GeneratedField
from ibwire.codec.forms import AbsoluteTime, Form, Octets, Text, Unsigned
from ibwire.codec.packet import Packet
from ibwire.codec.stack import Stack
from ibwire.dates import format_date
from ibwire.headers import MAD, IPoIB
from ibwire.headers.crcs import VCRC

# What each header adds to `frame.protocols`. To Wireshark, any other header is a part of the protocol before it.
_PROTOCOLS = {
    **{name: name for name in ("ipv6", "udp", "tcp", "arp", "icmp", "icmpv6", "gre", "vxlan", "geneve", "lldp")},
    **dict.fromkeys(("lrh", "grh", "bth"), "infiniband"),
    **dict.fromkeys(("sll", "sll2"), "sll:ethertype"),
    **dict.fromkeys(("erspan1", "erspan2", "erspan3"), "erspan"),
    **dict.fromkeys(("pause", "pfc"), "macc"),
    "ethernet": "eth:ethertype",
    "vlan": "vlan:ethertype",
    "ipv4": "ip",
    "lacp": "slow:lacp",
    "flow_control": "infiniband_link",
    "ipoib_capture": "ipoib",
    **{name: name for name in ("rpcordma", "rpc", "iser", "iscsi")},
    **dict.fromkeys(("nvme_cmd", "nvme_cqe", "nvme_cm_req", "nvme_cm_rep", "nvme_cm_rej"), "nvme-rdma"),
    **dict.fromkeys(("nfs_handle", "nfs_reply", "nfs4_call", "nfs4_reply"), "nfs"),
}
_OF_SEVERAL_HEADERS = ("infiniband", "nfs")
# The findings of a packet whose lengths or structure are wrong.
_MALFORMED_CODES = {
    *("length.mismatch", "length.short", "length.long", "header.missing"),
    *("pad.bad", "payload.size", "reth.length", "mad.size", "version.bad"),
}


def has_data(stack: Stack) -> bool:
    """Return whether the captured payload with its pad is Wireshark's `data`. The rest of a MAD is not."""
    return MAD._spec not in stack.innermost


def is_malformed(packet: DecodedPacket) -> bool:
    """Return whether a packet breaks a rule of structure or length. What the sniffer left out breaks none."""
    from ibwire.headers.rules import validate  # late, as the summary is: decoding needs neither

    stop = packet.stop
    if stop and stop.limit not in ("snaplen", "depth") and (stop.layer != VCRC.name or stop.have):
        return True
    return any(problem.code in _MALFORMED_CODES for problem in validate(packet))


def _read_data(packet: Packet) -> bytes:
    dissection = packet._dissect()
    return dissection.get_part("payload") + dissection.get_part("pad") if has_data(dissection.stack) else b""


def _join_protocols(frame: Any) -> str | None:
    names: list[str] = []
    for placed in frame.packet._stack.placed:
        if placed.spec.cls is IPoIB and names[-1:] == ["infiniband"]:
            names.append("ethertype")
        elif (name := _PROTOCOLS.get(placed.spec.name)) and not (name in _OF_SEVERAL_HEADERS and names[-1:] == [name]):
            names.append(name)
    return ":".join(names + ["data"] * bool(_read_data(frame.packet))) or None


def _format_time(frame: Any) -> str | None:
    return None if frame.time_ns is None else format_date(frame.time_ns)


def _format_end(index: int, frame: Any) -> str | None:
    from ibwire.capture.summary import format_packet_ends

    return ends[index] if (ends := format_packet_ends(frame.packet)) else None


def _name_protocol(frame: Any) -> str:
    from ibwire.capture.summary import plan_summary

    return plan_summary(frame.packet._stack).protocol


def _summarize(frame: Any) -> str:
    from ibwire.capture.summary import summarize_packet

    return summarize_packet(frame.packet)


def _declare(
    cls: type[GeneratedField], name: str, form: Form, doc: str, read: Callable[[Any], Any], alias: str = ""
) -> None:
    registry.register_field(cls(form, doc, name=name, read=read, wireshark=alias, on_request=True))


_declare(FrameField, "frame.time", AbsoluteTime(), "When it was captured, in the local zone", _format_time)
_declare(FrameField, "frame.protocols", Text(), "Wireshark's names of its protocols, joined by colons", _join_protocols)
_declare(GeneratedField, "data.len", Unsigned(32), "Bytes in `data.data`", lambda p: len(_read_data(p)) or None)
_declare(
    GeneratedField,
    "data.data",
    Octets(),
    "The payload and its pad, as captured",
    lambda p: _read_data(p) or None,
    "data",
)
_declare(
    FrameField,
    "_ws.malformed",
    Unsigned(1),
    "Present if the packet breaks a rule of structure or length",
    lambda frame: 1 if is_malformed(frame.packet) else None,
)
for _column, _doc, _read in (
    ("Source", "The source that `dissect` lists", partial(_format_end, 0)),
    ("Destination", "The destination that `dissect` lists", partial(_format_end, 1)),
    ("Protocol", "The protocol that `dissect` lists", _name_protocol),
    ("Info", "The summary that `dissect` lists", _summarize),
):
    _declare(FrameField, f"_ws.col.{_column.lower()}", Text(), _doc, _read, f"_ws.col.{_column}")
