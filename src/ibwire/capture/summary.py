"""The summary of a packet: its addresses, its protocol, and a few words on what it is."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.graph import find_protocol
from ibwire.codec.packet import Header
from ibwire.codec.stack import Stack
from ibwire.flow_control import pause_ns
from ibwire.headers import BTH, GRH, LRH, MAD, PFC, UDP, IPoIB, Pause
from ibwire.headers.rules import validate
from ibwire.style import Style, escape_unprintable
from ibwire.units import format_duration, format_rate

UNDECODED, PAYLOAD_LABEL, REMARK = "not decoded", "payload=", "[{}]"
_PLAIN = Style()
_STORAGE_NAMES = {"nvme": "NVMe", "nvme-admin": "NVMe", "nvme-io": "NVMe", "nfs": "NFS", "iser": "iSER", "srp": "SRP"}


class SummaryLayout(NamedTuple):
    """The protocol name for a summary line, and the indexes of the headers that supply its parts."""

    protocol: str
    # The innermost header that has addresses.
    address_at: int | None
    # The first header to summarise. Those before it are encapsulation.
    subject_at: int
    # The header, such as a MAD, whose summary also covers those after it; the number of headers if there is none.
    joint_at: int


@lru_cache(maxsize=4096)
def plan_summary(stack: Stack) -> SummaryLayout:
    """Return the layout of the summary line for packets with this stack of headers."""
    classes = [placed.spec.cls for placed in stack.placed]
    address_at = max((at for at, cls in enumerate(classes) if cls._spec.ends), default=None)
    joint_at = next((at for at, cls in enumerate(classes) if cls._summarizes_following()), len(classes))
    if BTH not in classes:
        subject_at = max(0, min(joint_at, len(classes) - 1))
        protocol = "?" if not classes else "IB" if classes[subject_at] in (LRH, GRH) else classes[subject_at].__name__
        return SummaryLayout(protocol, address_at, subject_at, joint_at)
    subject_at = classes.index(BTH)
    carrier = classes[subject_at - 1] if subject_at else BTH
    protocol = "RoCEv2" if carrier is UDP else "IB" if LRH in classes else "RoCEv1" if carrier is GRH else "BTH"
    if MAD in classes:
        return SummaryLayout(protocol, address_at, joint_at, joint_at)
    storage = _STORAGE_NAMES.get(find_protocol(stack.innermost) or "")
    return SummaryLayout(storage or ("IPoIB" if IPoIB in classes else protocol), address_at, subject_at, joint_at)


def format_end(end: int | str) -> str:
    """Return a source or a destination, given the value of its field."""
    return f"LID {end}" if isinstance(end, int) else end


def format_packet_ends(packet: DecodedPacket) -> list[str]:
    """Return a packet's innermost source and destination, or nothing if it has no addresses."""
    if (address_at := plan_summary(packet._stack).address_at) is None:
        return []
    header = packet.headers[address_at]
    return [format_end(getattr(header, name)) for name in header._spec.ends or ()]


def summarize_packet(packet: DecodedPacket, style: Style = _PLAIN) -> str:
    """Return a packet in a few words: its main headers, payload length, CRC status, problems and encapsulation."""
    headers, stack = packet.headers, packet._stack
    _, _, subject_at, joint_at = plan_summary(stack)
    parts = [summarize_header(header, style) for header in headers[subject_at:joint_at]] if headers else [UNDECODED]
    parts.append(summarize_jointly(headers[joint_at:]))
    if shows_payload(stack) and (length := packet.payload_length):
        parts.append(f"{PAYLOAD_LABEL}{length}")
    parts.append(format_status(packet, style))
    parts += [REMARK.format(remark) for header in headers[:subject_at] if (remark := header._summary_tag())]
    return " ".join(filter(None, parts))


def summarize_header(header: Header, style: Style) -> str:
    """Return one header's summary, with pause quanta as time if the link rate is known."""
    if style.link_rate and isinstance(header, Pause | PFC):
        return f"{header.summary()} ({format_pause_times(header, style.link_rate)})"
    return escape_unprintable(header.summary())


def summarize_jointly(headers: Sequence[Header]) -> str:
    """Return the first header's summary of itself and the headers after it, as for a MAD."""
    return escape_unprintable(headers[0]._summary_with(headers[1:])) if headers else ""


def shows_payload(stack: Stack) -> bool:
    """Return whether the length of a payload is shown. The rest of a MAD is only filler."""
    return MAD._spec not in stack.innermost


def format_status(packet: DecodedPacket, style: Style) -> str:
    """Return the status of each of a packet's CRCs, and the codes of its problems or else where it was cut."""
    statuses = ((name, getattr(packet, name).status) for name in packet._stack.crcs)
    words = [style.paint_status(status, f"{name}={status}") for name, status in statuses]
    faults = [style.paint(each.severity, f"[{each.code}]") for each in validate(packet) if each.severity != "info"]
    if packet.stop and not faults:
        faults = [style.paint("dim", f"[cut in {packet.stop.layer}]")]
    return " ".join(words + faults)


def format_pause_times(header: Pause | PFC, link_rate: int) -> str:
    """Return the durations that a pause frame asks for, at `link_rate` bits per second."""
    all_quanta = [header.quanta] if isinstance(header, Pause) else header.pauses.values()
    times = ", ".join(format_duration(pause_ns(quanta, link_rate)) for quanta in all_quanta)
    return f"{times or 'no pause'} at {format_rate(link_rate)}"
