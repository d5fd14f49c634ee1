"""Whole management datagrams from their attribute, and their answers."""

from collections.abc import Iterable, Sequence
from typing import Any

from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.packet import Header, Packet
from ibwire.craft.route import turned
from ibwire.errors import EncodeError
from ibwire.headers import BTH, DETH, LRH, MAD, RMPP, SA, DirectedPath, ManagementClass, Method, Opcode, RMPPType
from ibwire.headers.extensions import MANAGEMENT_Q_KEY
from ibwire.headers.management.attributes import CLASSES
from ibwire.headers.management.codes import RESPONSE, SMP_CLASSES
from ibwire.headers.management.common import ACTIVE, FIRST, LAST, MAX_HOPS
from ibwire.headers.management.graph import SA_ROOM
from ibwire.headers.management.notices import Notice, TrapData
from ibwire.headers.routing import MANAGEMENT_VL
from ibwire.transport.rmpp import Transfer, transfers
from ibwire.values.numbers import PERMISSIVE_LID

__all__ = ["Transfer", "request", "response", "table_response", "transfers"]

_ANSWERS: dict[int | None, int] = {
    Method.SET: Method.GET_RESP,
    Method.TRAP: Method.TRAP_REPRESS,
    Method.SEND: Method.SEND,
}
_NO_RESPONSE_TIME = 31


def request(
    attribute: Header | Packet,
    method: int | None = None,
    *,
    over: Header | Packet | None = None,
    path: Sequence[int] | None = None,
    component_mask: int = 0,
    **mad: Any,
) -> Packet:
    """A MAD about an attribute, which may have details or private data stacked on it. `mad` are fields of its header.

    `over` is what comes before the BTH, by default an LRH. With a `path` of ports, it is a directed SMP as it
    leaves its sender. The method is Get, or Send for the CM.
    """
    body = _as_packet(attribute)
    first = type(body.headers[0])
    classes = [number for number, each in CLASSES.items() if first in each.attributes.values()]
    wanted = mad.pop("management_class", None if path is None else ManagementClass.SUBNET_DIRECTED)
    if not classes or wanted not in (None, *classes):
        raise EncodeError(f"{first.__name__} is no attribute of {'that class of' if classes else 'any'} MAD")
    number = wanted or classes[0]
    between: list[Header] = [
        SA(component_mask=component_mask) if cls is SA else cls() for cls in CLASSES[number].headers
    ]
    ports = None
    if number == ManagementClass.SUBNET_DIRECTED:
        over = over or LRH(slid=PERMISSIVE_LID, dlid=PERMISSIVE_LID)
        mad = {"hop_count": len(path or ()), "hop_pointer": int(bool(path)), **mad}
        ports = DirectedPath(initial_path=_ports(path or ()))
    route = _as_packet(over or LRH()).headers
    return _datagram(route, MAD(management_class=number, method=method, **mad), between, body, ports)


def response(
    asked: Packet, attribute: Header | Packet | None = None, *, return_path: Sequence[int] = (), **mad: Any
) -> Packet:
    """The answer to a MAD, with the ends exchanged. Without an `attribute`, it repeats that of the request.

    `return_path` has the port by which a directed SMP entered each node.
    """
    route, old, between, body, ports = _parts(asked)
    changes = {"method": _ANSWERS.get(old.method) or (old.method or 0) | RESPONSE}
    if attribute is not None:
        body, changes = _as_packet(attribute), {**changes, "attribute_id": None}  # type: ignore[dict-item]
    if ports:
        ports, changes = ports.replace(return_path=_ports(return_path)), {**changes, "returning": 1}
    return _datagram(map(turned, route), old.replace(**changes | mad), between, body, ports)


def table_response(asked: Packet, records: Sequence[Header]) -> list[Packet]:
    """The answer to an SA's GetTable, in as many RMPP segments as it takes."""
    if asked.sa is None:
        raise EncodeError("only a query of the SA is answered with a table")
    route, old, (_, sa), _, _ = _parts(asked)
    data, mad = b"".join(map(bytes, records)), old.replace(method=(old.method or 0) | RESPONSE)
    sa = sa.replace(attribute_offset=records[0]._spec.size // 8 if records else 0)
    chunks = [data[at : at + SA_ROOM] for at in range(0, len(data), SA_ROOM)] or [b""]
    segments = []
    for number, chunk in enumerate(chunks, 1):
        is_first, is_last = number == 1, number == len(chunks)
        # Each length counts the SA header, which every segment repeats.
        length = len(data) + len(chunks) * SA._spec.size if is_first else (len(chunk) + SA._spec.size) * is_last
        flags = ACTIVE | FIRST * is_first | LAST * is_last
        rmpp = RMPP(1, RMPPType.DATA, _NO_RESPONSE_TIME, flags, segment=number, length=length)
        segments.append(_datagram(map(turned, route), mad, [rmpp, sa], Packet([], chunk), None))
    return segments


def _as_packet(layers: Header | Packet) -> Packet:
    return layers if isinstance(layers, Packet) else Packet([layers])


def _ports(path: Sequence[int]) -> tuple[int, ...]:
    if len(path) > MAX_HOPS:
        raise EncodeError(f"a directed route has at most {MAX_HOPS} hops, not {len(path)}")
    return (0, *path, *[0] * (MAX_HOPS - len(path)))


def _datagram(
    route: Iterable[Header], mad: MAD, between: Sequence[Header], body: Packet, ports: Header | None
) -> Packet:
    qp = int(mad.management_class not in SMP_CLASSES)
    route = [each.replace(vl=MANAGEMENT_VL) if isinstance(each, LRH) and not qp else each for each in route]
    transport = [BTH(Opcode.UD_SEND_ONLY, dest_qp=qp), DETH(q_key=MANAGEMENT_Q_KEY * qp, src_qp=qp)]
    details = [TrapData()] if body.headers and isinstance(body.headers[-1], Notice) else []
    headers = [*route, *transport, mad, *between, *body.headers, *details, *filter(None, [ports])]
    return Packet(headers) / body.payload


def _parts(packet: Packet) -> tuple[Sequence[Header], MAD, Sequence[Header], Packet, Header | None]:
    if packet.mad is None or packet.bth is None:
        raise EncodeError(f"{packet!r} is no management datagram")
    packet = packet if isinstance(packet, DecodedPacket) else decode(bytes(packet), packet.link)
    headers, mad, ports = packet.headers, packet.mad, packet.directed_path
    start = headers.index(mad) + 1
    stop = start + (len(CLASSES[mad.management_class].headers) if mad.management_class in CLASSES else 0)
    body = Packet(headers[stop : len(headers) - bool(ports)], packet.payload)
    return headers[: headers.index(packet.bth)], mad, headers[start:stop], body, ports
