"""What follows what inside a MAD. What is left of its 256 bytes after the last header is the payload."""

from functools import partial

from ibwire.codec.spec import Clue
from ibwire.declare import bind
from ibwire.headers.management.attributes import CLASSES
from ibwire.headers.management.codes import VENDOR_CLASSES, ManagementClass, Method
from ibwire.headers.management.common import (
    ACTIVE,
    FIRST,
    LAST,
    MAD,
    MAD_SIZE,
    RMPP,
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
from ibwire.headers.management.connection import CMRequest, CMServiceRequest, is_by_ip, is_ipoib
from ibwire.headers.management.notices import DETAILS, Notice, NoticeIssuer, TrapData
from ibwire.headers.management.paths import MultiPathGID, MultiPathRecord
from ibwire.headers.management.private_data import CMIPoIB, CMIPv4, CMIPv6

# What one MAD has for records.
SA_ROOM = MAD_SIZE - MAD._spec.size - RMPP._spec.size - SA._spec.size
TABLE_RESPONSES = (Method.GET_TABLE_RESP, Method.GET_MULTI_RESP)


def _records(size: int, _data: bytes, _start: int, _end: int, *fields: int) -> int:
    """How many records lie whole, and for certain, at the start of this MAD."""
    method, kind, flags, length, stride = fields
    is_segment = flags & ACTIVE and kind != RMPPType.NONE
    if is_segment and (kind != RMPPType.DATA or not flags & FIRST):
        return 0  # a later segment may start in the middle of a record
    if method not in TABLE_RESPONSES:
        return 1
    # A table that was taken above the RMPP layer has no length; what follows its first record may be stale.
    if not is_segment:
        return bool(stride)
    used = min(SA_ROOM, max(0, length - SA._spec.size)) if flags & LAST else SA_ROOM
    return used // size if 8 * stride == size else bool(stride) and used >= size


_COUNTED_BY = ("mad.method", "rmpp.type", "rmpp.flags", "rmpp.length", "sa.attribute_offset")

for number, each in CLASSES.items():
    if each.headers:
        bind(MAD, *each.headers, management_class=number, _implies={"mad.class_version": each.version})
for number in VENDOR_CLASSES:
    bind(MAD, RMPP, VendorMAD, management_class=number)

for number, attribute in CLASSES[ManagementClass.SUBNET].attributes.items():
    bind(SMP, attribute, after={"mad.attribute_id": number})
    bind(DirectedSMP, attribute, *[DirectedPath] * (attribute is not Notice), after={"mad.attribute_id": number})
bind(DirectedSMP, SMPData, DirectedPath)

for number, attribute in CLASSES[ManagementClass.PERFORMANCE].attributes.items():
    bind(Performance, attribute, after={"mad.attribute_id": number})

for number, attribute in CLASSES[ManagementClass.ADMINISTRATION].attributes.items():
    size = attribute._spec.size
    count = partial(_records, size if attribute._spec.repeats else SA_ROOM)
    stride = {"sa.attribute_offset": size // 8 * attribute._spec.repeats}
    bind(SA, attribute, after={"mad.attribute_id": number}, _times=Clue(count, _COUNTED_BY), _implies=stride)

_MOST_GIDS = (SA_ROOM - MultiPathRecord._spec.size) // MultiPathGID._spec.size
_ENDS = ("multi_path_record.sgid_count", "multi_path_record.dgid_count")
bind(MultiPathRecord, MultiPathGID, _times=Clue(lambda _data, _start, _end, *ends: min(sum(ends), _MOST_GIDS), _ENDS))

for details, numbers in DETAILS.items():
    for number in numbers:
        bind(Notice, details, is_generic=1, trap_number=number)
bind(Notice, TrapData)
bind((*DETAILS, TrapData), DirectedPath, after={"mad.management_class": ManagementClass.SUBNET_DIRECTED})
bind((*DETAILS, TrapData), NoticeIssuer, after={"mad.management_class": ManagementClass.ADMINISTRATION})

_CM = CLASSES[ManagementClass.CM]
for number, attribute in _CM.attributes.items():
    usual = {"mad.class_version": _CM.version, "mad.method": Method.GET if attribute is ClassPortInfo else Method.SEND}
    bind(MAD, attribute, management_class=ManagementClass.CM, attribute_id=number, _implies=usual)
for request in (CMRequest, CMServiceRequest):
    service = [f"{request._spec.name}.service_id"]
    for addresses, version in ((CMIPv4, 4), (CMIPv6, 6)):
        by_ip = Clue(lambda _data, _start, _end, service_id: is_by_ip(service_id), service)
        bind(request, addresses, evidence=[by_ip], peek={"ip_version": version})
bind(CMRequest, CMIPoIB, evidence=[Clue(lambda *asked: is_ipoib(asked[-1]), ["cm_req.service_id"])])
