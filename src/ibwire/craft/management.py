"""Builders of management datagrams (MADs): requests, responses and SA tables."""

from collections.abc import Iterable, Sequence
from typing import Any

from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.packet import Header, Packet
from ibwire.craft.connection import swap_addresses
from ibwire.errors import EncodeError
from ibwire.headers import BTH, DETH, LRH, MAD, RMPP, SA, DirectedPath, ManagementClass, Method, Opcode, RMPPType
from ibwire.headers.extensions import MANAGEMENT_Q_KEY
from ibwire.headers.management.attributes import MAD_CLASSES, SA_DATA_SIZE
from ibwire.headers.management.codes import RESPONSE_BIT, SMP_CLASSES
from ibwire.headers.management.common import MAX_HOPS, RMPP_ACTIVE, RMPP_FIRST, RMPP_LAST
from ibwire.headers.management.notices import Notice, TrapData
from ibwire.headers.routing import MANAGEMENT_VL
from ibwire.transport.rmpp import Transfer, transfers
from ibwire.values import PERMISSIVE_LID

__all__ = ["Transfer", "request", "response", "table_response", "transfers"]

_RESPONSE_METHODS: dict[int | None, int] = {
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
    """Build a request MAD for an attribute, which may have notice details or private data stacked on it.

    `over` is the headers before the BTH, by default an LRH, and `mad` sets fields of the MAD header. A `path` of
    port numbers makes it a directed-route SMP as it leaves its sender. The default method is Get, or Send for the CM.
    """
    body = _to_packet(attribute)
    first = type(body.headers[0])
    classes = [number for number, each in MAD_CLASSES.items() if first in each.attributes.values()]
    wanted = mad.pop("management_class", None if path is None else ManagementClass.SUBNET_DIRECTED)
    if not classes or wanted not in (None, *classes):
        raise EncodeError(f"{first.__name__} is no attribute of {'that class of' if classes else 'any'} MAD")
    number = wanted or classes[0]
    class_headers: list[Header] = [
        SA(component_mask=component_mask) if cls is SA else cls() for cls in MAD_CLASSES[number].headers
    ]
    directed_path = None
    if number == ManagementClass.SUBNET_DIRECTED:
        over = over or LRH(slid=PERMISSIVE_LID, dlid=PERMISSIVE_LID)
        mad = {"hop_count": len(path or ()), "hop_pointer": int(bool(path)), **mad}
        directed_path = DirectedPath(initial_path=_pad_path(path or ()))
    lower = _to_packet(over or LRH()).headers
    return _build_mad(lower, MAD(management_class=number, method=method, **mad), class_headers, body, directed_path)


def response(
    asked: Packet, attribute: Header | Packet | None = None, *, return_path: Sequence[int] = (), **mad: Any
) -> Packet:
    """Build the response to the MAD `asked`. Without an `attribute`, it repeats the request's.

    `return_path` has the port by which a directed-route SMP entered each node.
    """
    lower, old, class_headers, body, directed_path = _split_mad(asked)
    changes = {"method": _RESPONSE_METHODS.get(old.method) or (old.method or 0) | RESPONSE_BIT}
    if attribute is not None:
        body, changes = _to_packet(attribute), {**changes, "attribute_id": None}  # type: ignore[dict-item]
    if directed_path:
        directed_path, changes = directed_path.replace(return_path=_pad_path(return_path)), {**changes, "returning": 1}
    return _build_mad(map(swap_addresses, lower), old.replace(**changes | mad), class_headers, body, directed_path)


def table_response(asked: Packet, records: Sequence[Header]) -> list[Packet]:
    """Build the response to an SA GetTable query, in as many RMPP segments as the records need."""
    if asked.sa is None:
        raise EncodeError("only a query of the SA is answered with a table")
    lower, old, (_, sa), _, _ = _split_mad(asked)
    data, mad = b"".join(map(bytes, records)), old.replace(method=(old.method or 0) | RESPONSE_BIT)
    sa = sa.replace(attribute_offset=records[0]._spec.size // 8 if records else 0)
    chunks = [data[at : at + SA_DATA_SIZE] for at in range(0, len(data), SA_DATA_SIZE)] or [b""]
    segments = []
    for number, chunk in enumerate(chunks, 1):
        is_first, is_last = number == 1, number == len(chunks)
        # Each length counts the SA header, which every segment repeats.
        length = len(data) + len(chunks) * SA._spec.size if is_first else (len(chunk) + SA._spec.size) * is_last
        flags = RMPP_ACTIVE | RMPP_FIRST * is_first | RMPP_LAST * is_last
        rmpp = RMPP(1, RMPPType.DATA, _NO_RESPONSE_TIME, flags, segment=number, length=length)
        segments.append(_build_mad(map(swap_addresses, lower), mad, [rmpp, sa], Packet([], chunk), None))
    return segments


def _to_packet(layers: Header | Packet) -> Packet:
    return layers if isinstance(layers, Packet) else Packet([layers])


def _pad_path(path: Sequence[int]) -> tuple[int, ...]:
    if len(path) > MAX_HOPS:
        raise EncodeError(f"a directed route has at most {MAX_HOPS} hops, not {len(path)}")
    return (0, *path, *[0] * (MAX_HOPS - len(path)))


def _build_mad(
    lower: Iterable[Header], mad: MAD, class_headers: Sequence[Header], body: Packet, directed_path: Header | None
) -> Packet:
    # Subnet management uses QP 0 on VL 15, and every other class QP 1.
    qp = int(mad.management_class not in SMP_CLASSES)
    lower = [each.replace(vl=MANAGEMENT_VL) if isinstance(each, LRH) and not qp else each for each in lower]
    transport = [BTH(Opcode.UD_SEND_ONLY, dest_qp=qp), DETH(q_key=MANAGEMENT_Q_KEY * qp, src_qp=qp)]
    details = [TrapData()] if body.headers and isinstance(body.headers[-1], Notice) else []
    headers = [*lower, *transport, mad, *class_headers, *body.headers, *details, *filter(None, [directed_path])]
    return Packet(headers) / body.payload


def _split_mad(packet: Packet) -> tuple[Sequence[Header], MAD, Sequence[Header], Packet, Header | None]:
    """Return a MAD's headers before the BTH, MAD header, class headers, attribute and directed path."""
    if packet.mad is None or packet.bth is None:
        raise EncodeError(f"{packet!r} is no management datagram")
    packet = packet if isinstance(packet, DecodedPacket) else decode(bytes(packet), packet.link)
    headers, mad, directed_path = packet.headers, packet.mad, packet.directed_path
    start = headers.index(mad) + 1
    stop = start + (len(MAD_CLASSES[mad.management_class].headers) if mad.management_class in MAD_CLASSES else 0)
    body = Packet(headers[stop : len(headers) - bool(directed_path)], packet.payload)
    return headers[: headers.index(packet.bth)], mad, headers[start:stop], body, directed_path
