"""Well-formed management datagrams, derived from the table of attributes."""

from collections.abc import Sequence

from ibwire.codec.packet import Header, Packet
from ibwire.craft import management
from ibwire.fuzzing.choices import Choices
from ibwire.fuzzing.generators import CARRIERS, route, valid_header
from ibwire.headers import LRH, CMIPv4, CMIPv6, CMRequest, CMServiceRequest, ManagementClass, Method, Notice
from ibwire.headers.management.attributes import CLASSES
from ibwire.headers.management.codes import SMP_CLASSES
from ibwire.headers.management.common import MAX_HOPS
from ibwire.headers.management.graph import SA_ROOM
from ibwire.headers.management.notices import DETAILS

# A class, and one of its attributes.
Topic = tuple[int, type[Header]]
_BY_IP = 0x0106_0000


def topics_of(link: str, attributes: Sequence[type[Header]] = ()) -> list[Topic]:
    """RoCE has the CM alone."""
    classes = CLASSES if LRH in CARRIERS[link] else [ManagementClass.CM]
    every = [(number, cls) for number in classes for cls in CLASSES[number].attributes.values()]
    return [topic for topic in every if topic[1] in attributes or not attributes]


def management_packet(choices: Choices, link: str, topics: Sequence[Topic]) -> Packet:
    number, cls = choices.pick("attribute", topics)
    is_directed = number == ManagementClass.SUBNET_DIRECTED
    path = [choices.number(f"path{hop}", 1, 254) for hop in range(choices.number("hops", 0, MAX_HOPS) * is_directed)]
    asked = management.request(
        _body(choices, cls),
        None if number == ManagementClass.CM else choices.pick("mad.method", (Method.GET, Method.SET)),
        over=Packet(route(choices, link, number not in SMP_CLASSES)),
        path=path if is_directed else None,
        management_class=number,
        transaction_id=choices.number("mad.transaction_id", 0, 2**64 - 1),
        attribute_modifier=choices.number("mad.attribute_modifier", 0, 2**32 - 1),
    )
    if number == ManagementClass.CM or choices.pick("is_request", (True, False)):
        return asked
    if not cls._spec.repeats or choices.pick("is_one_record", (True, False)):
        return management.response(asked, return_path=path)
    records = [valid_header(choices, cls, {})] * choices.number("records", 0, 2 * SA_ROOM // cls._spec.size)
    return choices.pick("segment", management.table_response(asked.replace({"mad.method": Method.GET_TABLE}), records))


def _body(choices: Choices, cls: type[Header]) -> Packet:
    if cls is Notice:
        details = choices.pick("details", list(DETAILS))
        given = {"is_generic": 1, "trap_number": choices.pick("notice.trap_number", DETAILS[details])}
        return valid_header(choices, cls, given) / valid_header(choices, details, {})
    if cls in (CMRequest, CMServiceRequest):
        addresses = choices.pick("addresses", list[type[Header]]([CMIPv4, CMIPv6]))
        version = {"ip_version": addresses._spec.fields["ip_version"].default}
        service = {"service_id": _BY_IP | choices.number("port", 0, 0xFFFF)}
        return valid_header(choices, cls, service) / valid_header(choices, addresses, version)
    return Packet([valid_header(choices, cls, {})])
