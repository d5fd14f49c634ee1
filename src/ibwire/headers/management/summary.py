"""Formats a MAD as one line: `SubnGetResp PortInfo port 3 path 0,1,4: Active 4xEDR LID 7`."""

from collections.abc import Callable, Sequence

from ibwire.declare import Header
from ibwire.headers.management import counters, nodes, ports, tables
from ibwire.headers.management.attributes import MAD_CLASSES
from ibwire.headers.management.codes import VENDOR_CLASSES, ManagementClass, Method, explain_codes, format_camel_case
from ibwire.headers.management.common import (
    MAD,
    RMPP,
    RMPP_ACTIVE,
    RMPP_FIRST,
    RMPP_LAST,
    SA,
    SMP,
    DirectedPath,
    DirectedSMP,
    Performance,
    RMPPType,
    VendorMAD,
)

_STATUS_CODES = {1: "unsupported version", 2: "unsupported method", 3: "unsupported attribute", 7: "invalid field"}
_SA_STATUS_CODES = {
    1: "no resources",
    2: "invalid request",
    3: "no records",
    4: "too many records",
    5: "invalid GID",
    6: "too few components",
    7: "denied",
}
_SM_CONTROLS = {1: "handover", 2: "acknowledge", 3: "disable", 4: "standby", 5: "discover"}
_RECORDS_SHOWN = 3

# Which port or block the attribute modifier stands for.
_MODIFIERS: dict[type[Header], Callable[[int], str]] = {
    ports.PortInfo: lambda modifier: f"port {modifier & 0xFF}",
    ports.MellanoxPortInfo: lambda modifier: f"port {modifier & 0xFF}",
    nodes.GUIDInfo: lambda modifier: f"block {modifier}",
    nodes.SMInfo: explain_codes(_SM_CONTROLS),
    tables.PKeyTable: lambda modifier: f"port {modifier >> 16} " * bool(modifier >> 16) + f"block {modifier & 0xFFFF}",
    tables.SLToVL: lambda modifier: f"port {modifier >> 8 & 0xFF} to {modifier & 0xFF}",
    tables.VLArbitration: lambda modifier: f"port {modifier & 0xFF} block {modifier >> 16}",
    tables.LinearForwarding: lambda modifier: f"block {modifier}",
    tables.RandomForwarding: lambda modifier: f"block {modifier}",
    tables.MulticastForwarding: lambda modifier: f"block {modifier & 0x1FF} position {modifier >> 28}",
}


def explain_status(mad: MAD) -> str:
    """Return a MAD's status in words, or "" for success."""
    own, common = divmod(mad.status, 0x100)
    words = ["busy" * (common & 1), "redirect" * (common >> 1 & 1), _STATUS_CODES.get(common >> 2 & 7, "")]
    if mad.management_class == ManagementClass.ADMINISTRATION:
        words.append(_SA_STATUS_CODES.get(own, ""))
    return ", ".join(filter(None, words)) or f"status {mad.status:#06x}" * bool(mad.status)


def format_attribute(mad: MAD) -> str:
    known = MAD_CLASSES.get(mad.management_class or 0)
    attribute = known and known.attributes.get(mad.attribute_id or 0)
    return attribute._spec.title if attribute else f"attribute {mad.attribute_id or 0:#06x}"


def _format_path(mad: MAD, path: DirectedPath) -> str:
    """Return a directed route as infiniband-diags write it, from the 0 that stands for the sender."""
    return ",".join(map(str, (0, *path.initial_path[1 : mad.hop_count + 1])))


def _format_mad(mad: MAD, following: Sequence[Header]) -> str:
    by_class = {type(header): header for header in following}
    body = [
        header
        for header in following
        if not isinstance(header, SMP | DirectedSMP | DirectedPath | RMPP | SA | Performance | VendorMAD)
    ]
    if mad.management_class == ManagementClass.CM and mad.method == Method.SEND and body:
        return " ".join([format_attribute(mad), *(header.summary() for header in body)])

    words = [_format_method(mad), format_attribute(mad)]
    if body and type(body[0]) in _MODIFIERS:
        words.append(_MODIFIERS[type(body[0])](mad.attribute_modifier))
    elif body and isinstance(
        body[0], counters.PortCounters | counters.PortCountersExtended | counters.PortSamplesControl
    ):
        words.append("all ports" if body[0].port == counters.ALL_PORTS else f"port {body[0].port}")
    if isinstance(path := by_class.get(DirectedPath), DirectedPath):
        words.append(f"path {_format_path(mad, path)}")
    if isinstance(vendor := by_class.get(VendorMAD), VendorMAD):
        words.append(f"OUI {vendor.oui:#08x}")
    if isinstance(rmpp := by_class.get(RMPP), RMPP):
        words.append(_format_segment(rmpp))
    sa = by_class.get(SA)
    details = explain_status(mad) or _format_contents(mad, sa if isinstance(sa, SA) else None, body, words[-1])
    return " ".join(filter(None, words)) + f": {details}" * bool(details)


def _format_method(mad: MAD) -> str:
    number = mad.management_class or 0
    method = format_camel_case(mad.method) if isinstance(mad.method, Method) else f" method {mad.method or 0:#04x}"
    if number in MAD_CLASSES:
        return MAD_CLASSES[number].prefix + method
    if isinstance(number, ManagementClass):
        return format_camel_case(number) + method
    is_vendors = number in VENDOR_CLASSES or 0x09 <= number <= 0x0F
    return f"{'Vendor class' if is_vendors else 'Class'} {number:#04x} {method.strip()}"


def _format_segment(rmpp: RMPP) -> str:
    if not rmpp.flags & RMPP_ACTIVE or rmpp.type == RMPPType.NONE:
        return ""
    if rmpp.type == RMPPType.ACK:
        return f"ACK of segment {rmpp.segment}, window to {rmpp.length}"
    if rmpp.type != RMPPType.DATA:
        return f"{getattr(rmpp.type, 'name', 'RMPP')} status {rmpp.status}"
    return (
        ""
        if rmpp.flags & RMPP_FIRST and rmpp.flags & RMPP_LAST
        else f"segment {rmpp.segment}" + " (last)" * bool(rmpp.flags & RMPP_LAST)
    )


def _format_contents(mad: MAD, sa: SA | None, body: Sequence[Header], segment: str) -> str:
    """Return the summary of a MAD's attribute or records. A Get has none, unless it is an SA query with a mask."""
    is_reading = mad.method in (Method.GET, Method.GET_TABLE) and not (sa and sa.component_mask)
    if is_reading or (
        mad.method == Method.SET and isinstance(body and body[0], counters.PortCounters | counters.PortCountersExtended)
    ):
        return ""
    if not body:
        return "no records" * (sa is not None and mad.method == Method.GET_TABLE_RESP and not segment)
    if not body[0]._spec.repeats:
        return " ".join(filter(None, (header.summary() for header in body)))
    more = len(body) - _RECORDS_SHOWN
    return "; ".join(header.summary() for header in body[:_RECORDS_SHOWN]) + f"; {more} more" * (more > 0)


MAD._format = _format_mad
