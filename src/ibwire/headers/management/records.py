"""The SA records that hold an SMP attribute: a key, such as a LID, and then that attribute's fields.

Each is padded to a multiple of 8 bytes, as it is in a table.
"""

from ibwire.declare import IPV6, Header, header, part
from ibwire.headers.management.codes import format_lower_case
from ibwire.headers.management.nodes import GUIDInfoPart, NodeDescriptionPart, NodeInfoPart, SMInfoPart, SwitchInfoPart
from ibwire.headers.management.notices import InformInfoPart
from ibwire.headers.management.ports import PortInfoPart
from ibwire.headers.management.tables import (
    LinearForwardingPart,
    MulticastForwardingPart,
    PKeyTablePart,
    SLToVLPart,
    VLArbitrationPart,
)
from ibwire.headers.shorthand import make_field_factory, reserved_bits, row

_sa = make_field_factory("infiniband.sa.")


@part
class _LIDKey(Header):
    lid: int = _sa(16, "The LID of the node", "lid")


@part
class _KeyPadding(Header):
    reserved_key: int = reserved_bits(16)


@header("node_record", "NodeRecord", size=112, safe=True, repeats=True)
class NodeRecord(_LIDKey, _KeyPadding, NodeInfoPart, NodeDescriptionPart):
    reserved: int = reserved_bits(32)

    def summary(self) -> str:
        known = (
            f' {format_lower_case(self.node_type)} {self.node_guid:#018x} "{self.description}"'
            if self.node_guid
            else ""
        )
        return f"LID {self.lid}{known}"


@part
class _PortKey(Header):
    endport_lid: int = _sa(16, "The port's LID; on a switch, that of port 0", "endportlid")
    port: int = _sa(8, "Which port", "portnum")
    options: int = row(8, "Options of the query", quiet=True)


@header("port_info_record", "PortInfoRecord", size=72, safe=True, repeats=True)
class PortInfoRecord(_PortKey, PortInfoPart):
    reserved5: int = reserved_bits(32)

    def summary(self) -> str:
        return f"LID {self.endport_lid} port {self.port} {super().summary()}".rstrip()


@part
class _PortPairKey(Header):
    input_port: int = _sa(8, "On a switch, the way in", "inputportnum")
    output_port: int = _sa(8, "On a switch, the way out", "outputportnum")
    reserved: int = reserved_bits(32)


@header("sl_to_vl_record", "SLtoVLMappingTableRecord", size=16, safe=True, repeats=True)
class SLToVLRecord(_LIDKey, _PortPairKey, SLToVLPart):
    def summary(self) -> str:
        return f"LID {self.lid} port {self.input_port} to {self.output_port} {super().summary()}"


@header("switch_info_record", "SwitchInfoRecord", size=24, safe=True, repeats=True)
class SwitchInfoRecord(_LIDKey, _KeyPadding, SwitchInfoPart):
    def summary(self) -> str:
        return f"LID {self.lid} {super().summary()}"


@part
class _LinearBlock(Header):
    block: int = _sa(16, "Which block of the table", "blocknum_sixteenbit")
    reserved: int = reserved_bits(32)


@header("linear_forwarding_record", "LinearForwardingTableRecord", size=72, safe=True, repeats=True)
class LinearForwardingRecord(_LIDKey, _LinearBlock, LinearForwardingPart):
    def summary(self) -> str:
        return f"LID {self.lid} block {self.block} {super().summary()}"


@part
class _MulticastBlock(Header):
    position: int = _sa(4, "Which 16 ports", "position")
    reserved: int = reserved_bits(3)
    block: int = _sa(9, "Which block of the table", "blocknum_ninebit")
    reserved2: int = reserved_bits(32)


@header("multicast_forwarding_record", "MulticastForwardingTableRecord", size=72, safe=True, repeats=True)
class MulticastForwardingRecord(_LIDKey, _MulticastBlock, MulticastForwardingPart):
    def summary(self) -> str:
        return f"LID {self.lid} block {self.block} {super().summary()}"


@header("sm_info_record", "SMInfoRecord", size=32, safe=True, repeats=True)
class SMInfoRecord(_LIDKey, _KeyPadding, SMInfoPart):
    reserved: int = reserved_bits(56)

    def summary(self) -> str:
        return f"LID {self.lid} {super().summary()}"


@part
class _GUIDBlock(Header):
    block: int = _sa(8, "Which block of the table", "blocknum_eightbit")
    reserved: int = reserved_bits(40)


@header("guid_info_record", "GUIDInfoRecord", size=72, safe=True, repeats=True)
class GUIDInfoRecord(_LIDKey, _GUIDBlock, GUIDInfoPart):
    def summary(self) -> str:
        return f"LID {self.lid} block {self.block} {super().summary()}"


@part
class _PKeyBlock(Header):
    block: int = _sa(16, "Which block of the table", "blocknum_sixteenbit")
    port: int = _sa(8, "On a switch, which port", "portnum")
    reserved: int = reserved_bits(24)


@header("p_key_table_record", "P_KeyTableRecord", size=72, safe=True, repeats=True)
class PKeyTableRecord(_LIDKey, _PKeyBlock, PKeyTablePart):
    def summary(self) -> str:
        return f"LID {self.lid} port {self.port} block {self.block} {super().summary()}"


@part
class _ArbitrationBlock(Header):
    port: int = _sa(8, "Which port", "outputportnum")
    block: int = _sa(8, "1 and 2 are low priority, 3 and 4 high", "blocknum_eightbit")
    reserved: int = reserved_bits(32)


@header("vl_arbitration_record", "VLArbitrationTableRecord", size=72, safe=True, repeats=True)
class VLArbitrationRecord(_LIDKey, _ArbitrationBlock, VLArbitrationPart):
    def summary(self) -> str:
        return f"LID {self.lid} port {self.port} block {self.block} {super().summary()}"


_subscriber = make_field_factory("infiniband.informinforecord.")


@part
class _Subscriber(Header):
    subscriber_gid: str = _subscriber(IPV6, "Who subscribed", "subscribergid")
    number: int = _subscriber(16, "Which of its subscriptions", "enum")
    reserved_key: int = reserved_bits(48)


@header("inform_info_record", "InformInfoRecord", size=64, safe=True, repeats=True)
class InformInfoRecord(_Subscriber, InformInfoPart):
    reserved4: int = reserved_bits(32)

    def summary(self) -> str:
        return f"{self.subscriber_gid} {super().summary()}"
