"""The headers at the start of a CM request's private data: RDMA-CM's IP addresses, or IPoIB's parameters."""

from typing import Any

from ibwire.declare import IPV4, IPV6, Header, header, part
from ibwire.headers.management.codes import PER_RUN_ID
from ibwire.headers.shorthand import make_field_factory, reserved_bits, row

_ip = make_field_factory("infiniband.cm.req.ip_cm.")


def _ip_version(version: int) -> Any:
    return _ip(4, "4 or 6", "ipv", default=version)


@part
class _Addressing(Header):
    major_version: int = _ip(4, "Version of this format", "majv")
    minor_version: int = _ip(4, "Its minor part", "minv")
    ip_version: int = _ip_version(4)
    reserved: int = _ip(4, "Reserved", "reserved")
    src_port: int = _ip(16, "The sender's port", "sport", per_run=True)


@header("cm_ipv4", "RDMA-CM addresses, IPv4", size=36, safe=True, wireshark="infiniband.cm.req.ip_cm")
class CMIPv4(_Addressing):
    reserved2: bytes = reserved_bits(96)
    src: str = _ip(IPV4, "The sender", "sip4", default="192.0.2.1")
    reserved3: bytes = reserved_bits(96)
    dst: str = _ip(IPV4, "The receiver", "dip4", default="192.0.2.2")

    def summary(self) -> str:
        return f"of {self.dst} from {self.src}:{self.src_port}"


@header("cm_ipv6", "RDMA-CM addresses, IPv6", size=36, safe=True, wireshark="infiniband.cm.req.ip_cm")
class CMIPv6(_Addressing):
    ip_version: int = _ip_version(6)
    src: str = _ip(IPV6, "The sender", "sip6", default="2001:db8::1")
    dst: str = _ip(IPV6, "The receiver", "dip6", default="2001:db8::2")

    def summary(self) -> str:
        return f"of {self.dst} from [{self.src}]:{self.src_port}"


@header("cm_ipoib", "IPoIB connected mode", size=8, safe=True)
class CMIPoIB(Header):
    reserved: int = reserved_bits(8)
    qpn: int = row(24, "The sender's datagram QP", **PER_RUN_ID)
    receive_size: int = row(32, "The longest message that it takes", default=0xFFF4)

    def summary(self) -> str:
        return f"from QP {self.qpn:#x}"
