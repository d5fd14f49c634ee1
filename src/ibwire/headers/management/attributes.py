"""The attribute IDs of each MAD class, and the bindings inside a MAD. The rest of its 256 bytes is payload."""

from functools import partial
from typing import NamedTuple

from ibwire.codec.spec import Heuristic
from ibwire.declare import Header, bind
from ibwire.headers.management import connection, counters, nodes, paths, ports, records, tables
from ibwire.headers.management.codes import VENDOR_CLASSES, ManagementClass, Method
from ibwire.headers.management.common import (
    MAD,
    MAD_SIZE,
    RMPP,
    RMPP_ACTIVE,
    RMPP_FIRST,
    RMPP_LAST,
    SA,
    SMP,
    ClassPortInfo,
    DirectedPath,
    DirectedSMP,
    Performance,
    RMPPType,
    SMPData,
    VendorMAD,
)
from ibwire.headers.management.connection import CMRequest, CMServiceRequest, is_ipoib, is_rdma_cm
from ibwire.headers.management.notices import TRAP_DETAILS, InformInfo, Notice, NoticeIssuer, TrapData
from ibwire.headers.management.paths import MultiPathGID, MultiPathRecord
from ibwire.headers.management.private_data import CMIPoIB, CMIPv4, CMIPv6


class MadClass(NamedTuple):
    """A management class: its version, its own headers, and its attributes by ID."""

    # What the specification puts before a method's name.
    prefix: str
    version: int
    # Between the common header and the attribute.
    headers: tuple[type[Header], ...]
    attributes: dict[int, type[Header]]


_COMMON: dict[int, type[Header]] = {0x01: ClassPortInfo, 0x02: Notice, 0x03: InformInfo}

_SUBNET: dict[int, type[Header]] = {
    0x02: Notice,
    0x10: nodes.NodeDescription,
    0x11: nodes.NodeInfo,
    0x12: nodes.SwitchInfo,
    0x14: nodes.GUIDInfo,
    0x15: ports.PortInfo,
    0x16: tables.PKeyTable,
    0x17: tables.SLToVL,
    0x18: tables.VLArbitration,
    0x19: tables.LinearForwarding,
    0x1A: tables.RandomForwarding,
    0x1B: tables.MulticastForwarding,
    0x20: nodes.SMInfo,
    0x30: nodes.VendorDiag,
    0x31: nodes.LedInfo,
    0xFF90: ports.MellanoxPortInfo,
}

_RECORDS: dict[int, type[Header]] = {
    0x11: records.NodeRecord,
    0x12: records.PortInfoRecord,
    0x13: records.SLToVLRecord,
    0x14: records.SwitchInfoRecord,
    0x15: records.LinearForwardingRecord,
    0x17: records.MulticastForwardingRecord,
    0x18: records.SMInfoRecord,
    0x20: paths.LinkRecord,
    0x30: records.GUIDInfoRecord,
    0x31: paths.ServiceRecord,
    0x33: records.PKeyTableRecord,
    0x35: paths.PathRecord,
    0x36: records.VLArbitrationRecord,
    0x38: paths.MCMemberRecord,
    0x39: paths.TraceRecord,
    0x3A: paths.MultiPathRecord,
    0x3B: paths.ServiceAssociationRecord,
    0xF3: records.InformInfoRecord,
}

_COUNTERS: dict[int, type[Header]] = {
    0x10: counters.PortSamplesControl,
    0x11: counters.PortSamplesResult,
    0x12: counters.PortCounters,
    0x1D: counters.PortCountersExtended,
}

_MESSAGES: dict[int, type[Header]] = {
    0x01: ClassPortInfo,
    0x10: connection.CMRequest,
    0x11: connection.CMMessageReceipt,
    0x12: connection.CMReject,
    0x13: connection.CMReply,
    0x14: connection.CMReadyToUse,
    0x15: connection.CMDisconnectRequest,
    0x16: connection.CMDisconnectReply,
    0x17: connection.CMServiceRequest,
    0x18: connection.CMServiceReply,
    0x19: connection.CMLoadAlternatePath,
    0x1A: connection.CMAlternatePathResponse,
}

MAD_CLASSES: dict[int, MadClass] = {
    ManagementClass.SUBNET: MadClass("Subn", 1, (SMP,), _SUBNET),
    ManagementClass.SUBNET_DIRECTED: MadClass("Subn", 1, (DirectedSMP,), _SUBNET),
    ManagementClass.ADMINISTRATION: MadClass("SubnAdm", 2, (RMPP, SA), _COMMON | _RECORDS),
    ManagementClass.PERFORMANCE: MadClass("Performance", 1, (Performance,), _COMMON | _COUNTERS),
    ManagementClass.CM: MadClass("CM", 2, (), _MESSAGES),
}


# The bytes that one SA MAD has for records.
SA_DATA_SIZE = MAD_SIZE - MAD._spec.size - RMPP._spec.size - SA._spec.size
TABLE_RESPONSES = (Method.GET_TABLE_RESP, Method.GET_MULTI_RESP)


def _count_records(size: int, _data: bytes, _start: int, _end: int, *fields: int) -> int:
    """Return how many records certainly lie whole at the start of this MAD."""
    method, rmpp_type, flags, length, stride = fields
    is_segment = flags & RMPP_ACTIVE and rmpp_type != RMPPType.NONE
    if is_segment and (rmpp_type != RMPPType.DATA or not flags & RMPP_FIRST):
        return 0  # a later segment may start in the middle of a record
    if method not in TABLE_RESPONSES:
        return 1
    # A table that was taken above the RMPP layer has no length; what follows its first record may be stale.
    if not is_segment:
        return bool(stride)
    used = min(SA_DATA_SIZE, max(0, length - SA._spec.size)) if flags & RMPP_LAST else SA_DATA_SIZE
    return used // size if 8 * stride == size else bool(stride) and used >= size


_RECORD_COUNT_FIELDS = ("mad.method", "rmpp.type", "rmpp.flags", "rmpp.length", "sa.attribute_offset")

for number, each in MAD_CLASSES.items():
    if each.headers:
        bind(MAD, *each.headers, management_class=number, _implies={"mad.class_version": each.version})
for number in VENDOR_CLASSES:
    bind(MAD, RMPP, VendorMAD, management_class=number)

for number, attribute in MAD_CLASSES[ManagementClass.SUBNET].attributes.items():
    bind(SMP, attribute, after={"mad.attribute_id": number})
    bind(DirectedSMP, attribute, *[DirectedPath] * (attribute is not Notice), after={"mad.attribute_id": number})
bind(DirectedSMP, SMPData, DirectedPath)

for number, attribute in MAD_CLASSES[ManagementClass.PERFORMANCE].attributes.items():
    bind(Performance, attribute, after={"mad.attribute_id": number})

for number, attribute in MAD_CLASSES[ManagementClass.ADMINISTRATION].attributes.items():
    size = attribute._spec.size
    count = partial(_count_records, size if attribute._spec.repeats else SA_DATA_SIZE)
    stride = {"sa.attribute_offset": size // 8 * attribute._spec.repeats}
    bind(
        SA,
        attribute,
        after={"mad.attribute_id": number},
        _times=Heuristic(count, _RECORD_COUNT_FIELDS),
        _implies=stride,
    )

_MAX_GIDS = (SA_DATA_SIZE - MultiPathRecord._spec.size) // MultiPathGID._spec.size
_GID_COUNT_FIELDS = ("multi_path_record.sgid_count", "multi_path_record.dgid_count")
bind(
    MultiPathRecord,
    MultiPathGID,
    _times=Heuristic(lambda _data, _start, _end, *ends: min(sum(ends), _MAX_GIDS), _GID_COUNT_FIELDS),
)

for details, numbers in TRAP_DETAILS.items():
    for number in numbers:
        bind(Notice, details, is_generic=1, trap_number=number)
bind(Notice, TrapData)
bind((*TRAP_DETAILS, TrapData), DirectedPath, after={"mad.management_class": ManagementClass.SUBNET_DIRECTED})
bind((*TRAP_DETAILS, TrapData), NoticeIssuer, after={"mad.management_class": ManagementClass.ADMINISTRATION})

_CM = MAD_CLASSES[ManagementClass.CM]
for number, attribute in _CM.attributes.items():
    usual = {"mad.class_version": _CM.version, "mad.method": Method.GET if attribute is ClassPortInfo else Method.SEND}
    bind(MAD, attribute, management_class=ManagementClass.CM, attribute_id=number, _implies=usual)
for request in (CMRequest, CMServiceRequest):
    service = [f"{request._spec.name}.service_id"]
    for addresses, version in ((CMIPv4, 4), (CMIPv6, 6)):
        by_ip = Heuristic(lambda _data, _start, _end, service_id: is_rdma_cm(service_id), service)
        bind(request, addresses, evidence=[by_ip], peek={"ip_version": version})
bind(CMRequest, CMIPoIB, evidence=[Heuristic(lambda *arguments: is_ipoib(arguments[-1]), ["cm_req.service_id"])])
