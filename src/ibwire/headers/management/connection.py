"""The Communication Manager's (CM) messages, IBTA chapter 12. "Local" is the sender; private data is the payload."""

from enum import IntEnum
from operator import methodcaller
from typing import Any

from construct import Bytes, this

from ibwire.codec.fields import octets_view
from ibwire.declare import IPV4, IPV6, Header, header, like, part, view
from ibwire.headers.management.codes import (
    GUID,
    MTU,
    MTU_BYTES,
    P_KEY,
    PER_RUN_ID,
    Q_KEY,
    RATE,
    SERVICE_ID,
    TIMEOUT,
    explain_codes,
    format_lower_case,
)
from ibwire.headers.shorthand import make_field_factory, reserved_bits, row


class RejectReason(IntEnum):
    NO_QP = 1
    NO_EEC = 2
    NO_RESOURCES = 3
    TIMEOUT = 4
    UNSUPPORTED = 5
    INVALID_COMM_ID = 6
    INVALID_COMM_INSTANCE = 7
    INVALID_SERVICE_ID = 8
    INVALID_TRANSPORT_TYPE = 9
    STALE_CONNECTION = 10
    NO_SUCH_RDC = 11
    INVALID_GID = 12
    INVALID_LID = 13
    INVALID_SL = 14
    INVALID_TRAFFIC_CLASS = 15
    INVALID_HOP_LIMIT = 16
    INVALID_PACKET_RATE = 17
    INVALID_ALTERNATE_GID = 18
    INVALID_ALTERNATE_LID = 19
    INVALID_ALTERNATE_SL = 20
    INVALID_ALTERNATE_TRAFFIC_CLASS = 21
    INVALID_ALTERNATE_HOP_LIMIT = 22
    INVALID_ALTERNATE_PACKET_RATE = 23
    PORT_AND_CM_REDIRECT = 24
    PORT_REDIRECT = 25
    INVALID_MTU = 26
    INSUFFICIENT_RESPONDER_RESOURCES = 27
    CONSUMER_REJECT = 28
    INVALID_RNR_RETRY = 29
    DUPLICATE_LOCAL_COMM_ID = 30
    INVALID_CLASS_VERSION = 31
    INVALID_FLOW_LABEL = 32
    INVALID_ALTERNATE_FLOW_LABEL = 33
    VENDOR_OPTION_NOT_SUPPORTED = 35


_ACRONYMS = {"cm", "eec", "gid", "id", "lid", "mtu", "qp", "rdc", "rnr", "sl"}
_USUAL_CAUSES: dict[int, str] = {
    RejectReason.TIMEOUT: "its sender gave up waiting",
    RejectReason.INVALID_SERVICE_ID: "nothing listens on that port or service",
    RejectReason.STALE_CONNECTION: "an old connection still holds that QP number",
    RejectReason.INVALID_GID: "the port does not have that address",
    RejectReason.INVALID_MTU: "the port cannot take the path's MTU",
    RejectReason.CONSUMER_REJECT: "the application refused",
}


def explain_reject_reason(reason: int) -> str:
    if reason not in RejectReason._value2member_map_:
        return f"unknown reason {reason}"
    name = " ".join(
        word.upper() if word in _ACRONYMS else word for word in format_lower_case(RejectReason(reason)).split()
    )
    return f"{name}: {_USUAL_CAUSES[reason]}" if reason in _USUAL_CAUSES else name


SIDR_STATUSES = dict(
    enumerate(("accepted", "no such service", "refused", "no QP", "redirected", "unsupported class version"))
)
PATH_STATUSES = dict(
    enumerate(
        (
            "loaded",
            "invalid communication ID",
            "unsupported",
            "refused",
            "redirected",
            "it is the current path",
            "invalid QP or EEC",
            *(f"invalid {what}" for what in ("LID", "GID", "flow label", "traffic class", "hop limit", "rate", "SL")),
        )
    )
)


_MESSAGES = {0: "REQ", 1: "REP", 2: "another message"}
_TRANSPORTS = {0: "RC", 1: "UC", 2: "RD"}
_EXTENDED_TRANSPORTS = {1: "XRC"}
_PORT_SPACES = {0x06: "TCP", 0x11: "UDP", 0x3F: "IB"}
# Linux's RDMA_PS_SDP and RDMA_PS_IPOIB, which lie outside the prefix of the other port spaces.
_SDP_PORT_SPACE, _IPOIB_PORT_SPACE = 1, 2


def is_rdma_cm(service_id: Any) -> Any:
    """Return whether a service ID is RDMA-CM's: a port space and a port, with IP addresses in the private data."""
    return service_id >> 24 == 1


def is_ipoib(service_id: int) -> bool:
    """Return whether a service ID is that of IPoIB's connected mode, which ends with the peer's datagram QP."""
    return service_id >> 24 == 1 << 36


def is_well_known(service_id: int) -> bool:
    """Return whether a service ID is only a fixed prefix and a port or a QPN."""
    return is_rdma_cm(service_id) or is_ipoib(service_id) or service_id >> 16 in (_SDP_PORT_SPACE, _IPOIB_PORT_SPACE)


def explain_service_id(service_id: int) -> str:
    if is_rdma_cm(service_id):
        space, port = divmod(service_id & 0xFFFFFF, 1 << 16)
        return f"{_PORT_SPACES.get(space, 'RDMA-CM')} port {port}"
    return f"IPoIB at QP {service_id & 0xFFFFFF:#x}" if is_ipoib(service_id) else ""


def _format_service_id(service_id: int) -> str:
    return explain_service_id(service_id) or f"service {service_id:#018x}"


def _rdma_cm_view(shift: int, bits: int, doc: str, **options: Any) -> Any:
    """Declare a part of an RDMA-CM service ID."""
    return view(this.service_id >> shift & (1 << bits) - 1, bits, doc, when=is_rdma_cm(this.service_id), **options)


def _destination_port_view(wireshark: str = "") -> Any:
    return _rdma_cm_view(0, 16, "RDMA-CM's port, in the service ID", wireshark=wireshark)


def _ipv4_view(gid: Any, doc: str, wireshark: str) -> Any:
    """Declare the IPv4 address in a GID of the form ::ffff:a.b.c.d."""
    is_mapped = methodcaller("startswith", bytes(10) + b"\xff\xff")
    return octets_view(gid, IPV6, doc, form=IPV4.form, when=is_mapped, wireshark=f"infiniband.cm.req.{wireshark}")


_req = make_field_factory("infiniband.cm.req")


@header("cm_req", "CM REQ", size=140, safe=True)
class CMRequest(Header):
    local_comm_id: int = row(32, "The sender's name for the connection", **PER_RUN_ID, wireshark="infiniband.cm.req")
    reserved: int = reserved_bits(8)
    vendor_id: int = row(24, "Whose optional features it offers", hex=True, quiet=True)
    service_id: int = _req(64, "What it wants to reach", ".serviceid", **SERVICE_ID, meaning=explain_service_id)
    local_ca_guid: int = _req(64, "The sender's adapter", ".localcaguid", **GUID)
    reserved2: int = reserved_bits(32)
    local_q_key: int = _req(32, "Used only by RD", ".localqkey", quiet=True, **Q_KEY)
    local_qpn: int = _req(24, "The sender's QP", ".localqpn", **PER_RUN_ID)
    responder_resources: int = _req(8, "READs and atomics that it serves at once", ".responderres")
    local_eecn: int = _req(24, "Used only by RD", ".localeecn", quiet=True, **PER_RUN_ID)
    initiator_depth: int = _req(8, "READs and atomics that it sends at once", ".initdepth")
    remote_eecn: int = _req(24, "Used only by RD", ".remoteeecn", quiet=True, **PER_RUN_ID)
    remote_response_timeout: int = _req(5, "How long it waits for a REP", ".remoteresptout", **TIMEOUT)
    transport: int = _req(
        2, "3 leaves it to `extended_transport`", ".transpsvctype", meaning=explain_codes(_TRANSPORTS)
    )
    end_to_end_flow_control: int = _req(1, "It gives credits in its ACKs", ".e2eflowctrl")
    starting_psn: int = _req(24, "The first PSN that the sender expects to receive", ".startpsn", per_run=True)
    local_response_timeout: int = _req(5, "How long it may take over its RTU", ".localresptout", **TIMEOUT)
    retry_count: int = _req(3, "Resends after a timeout or a sequence NAK", ".retrcount")
    p_key: int = _req(16, "Partition key", ".pkey", **P_KEY)
    path_mtu: int = _req(4, "The connection's MTU", ".pppmtu", **MTU)
    rdc_exists: int = _req(1, "Used only by RD", ".rdcexist", quiet=True)
    rnr_retry_count: int = _req(3, "Resends after an RNR NAK; 7 is for ever", ".rnrretrcount")
    max_cm_retries: int = _req(4, "Resends of a CM message", ".maxcmretr")
    srq: int = _req(1, "It receives through a shared queue", ".srq")
    extended_transport: int = _req(
        3, "1 is XRC", ".ext_transport", meaning=explain_codes(_EXTENDED_TRANSPORTS), quiet=True
    )

    local_lid: int = _req(16, "The sender's LID; 0xFFFF over RoCE v2", ".prim_locallid:d", per_run=True)
    remote_lid: int = _req(16, "The receiver's LID", ".prim_remotelid:d", per_run=True)
    local_gid: str = _req(IPV6, "The sender's GID", ".prim_localgid")
    remote_gid: str = _req(IPV6, "The receiver's GID", ".prim_remotegid")
    flow_label: int = row(20, "For the GRH; RoCE v2 makes the source port from it", **PER_RUN_ID)
    reserved3: int = reserved_bits(6)
    packet_rate: int = row(6, "The most that the path takes", **RATE)
    traffic_class: int = _req(8, "For the GRH or the IP header", ".prim_tfcclass")
    hop_limit: int = _req(8, "For the GRH or the IP header", ".prim_hoplim")
    sl: int = _req(4, "Service level; RoCE takes it from the VLAN", ".prim_sl")
    subnet_local: int = _req(1, "The path needs no GRH", ".prim_subnetlocal")
    reserved4: int = _req(3, "Reserved", ".prim_reserved1")
    ack_timeout: int = _req(5, "How long to wait for an ACK; 0 is for ever", ".prim_localacktout", **TIMEOUT)
    reserved5: int = _req(3, "Reserved", ".prim_reserved2")

    alternate_local_lid: int = _req(16, "The sender's LID on the alternate path", ".alt_locallid:d", quiet=True)
    alternate_remote_lid: int = _req(16, "The receiver's LID on the alternate path", ".alt_remotelid:d", quiet=True)
    alternate_local_gid: str = like(local_gid, quiet=True)
    alternate_remote_gid: str = like(remote_gid, quiet=True)
    alternate_flow_label: int = like(flow_label, quiet=True)
    reserved6: int = like(reserved3)
    alternate_packet_rate: int = like(packet_rate, quiet=True)
    alternate_traffic_class: int = like(traffic_class, quiet=True, wireshark="infiniband.cm.req.alt_tfcclass:#04x")
    alternate_hop_limit: int = like(hop_limit, quiet=True, wireshark="infiniband.cm.req.alt_hoplim:#04x")
    alternate_sl: int = like(sl, quiet=True, wireshark="infiniband.cm.req.alt_sl:#04x")
    alternate_subnet_local: int = like(subnet_local, quiet=True, wireshark="infiniband.cm.req.alt_subnetlocal:#04x")
    reserved7: int = _req(3, "Reserved", ".alt_reserved1")
    alternate_ack_timeout: int = like(ack_timeout, quiet=True, wireshark="infiniband.cm.req.alt_localacktout:#04x")
    reserved8: int = _req(3, "Reserved", ".alt_reserved1")

    dst_port = _destination_port_view("infiniband.cm.req.serviceid.dport:#06x")
    port_space = _rdma_cm_view(
        16, 8, "RDMA-CM's port space: 6 is TCP's", hex=True, wireshark="infiniband.cm.req.serviceid.protocol"
    )
    service_prefix = _rdma_cm_view(
        24, 40, "The 1 that marks RDMA-CM's service IDs", wireshark="infiniband.cm.req.serviceid.prefix:010x"
    )
    local_ipv4 = _ipv4_view(this.local_gid, "The IPv4 address in the sender's GID", "prim_localgid_ipv4")
    remote_ipv4 = _ipv4_view(this.remote_gid, "The IPv4 address in the receiver's GID", "prim_remotegid_ipv4")
    alternate_local_gid_bytes = octets_view(
        this.alternate_local_gid, IPV6, "The sender's, as bytes", wireshark="infiniband.cm.req.alt_localgid"
    )
    alternate_remote_gid_bytes = octets_view(
        this.alternate_remote_gid, IPV6, "The receiver's, as bytes", wireshark="infiniband.cm.req.alt_remotegid"
    )

    @property
    def service(self) -> str:
        """The transport service that is requested: RC, UC, RD or XRC."""
        return _TRANSPORTS.get(self.transport) or _EXTENDED_TRANSPORTS.get(self.extended_transport, "?")

    def summary(self) -> str:
        return (
            f"id={self.local_comm_id:#x} {self.service} qp={self.local_qpn:#x} psn={self.starting_psn} "
            f"mtu={MTU_BYTES.get(self.path_mtu, '?')} to {_format_service_id(self.service_id)}"
        )


@part
class _CommIDs(Header):
    local_comm_id: int = row(32, "The sender's name for the connection", **PER_RUN_ID)
    remote_comm_id: int = row(32, "The receiver's name for it", **PER_RUN_ID)

    def summary(self) -> str:
        return f"id={self.local_comm_id:#x} peer_id={self.remote_comm_id:#x}"


def _comm_id_field(name: str, wireshark: str) -> Any:
    """Declare a communication ID under the Wireshark name that it has in one message."""
    return like(vars(_CommIDs)[name], wireshark=f"infiniband.cm.{wireshark}")


_rep = make_field_factory("infiniband.cm.rep.")


@header("cm_rep", "CM REP", size=36, safe=True)
class CMReply(_CommIDs):
    local_comm_id: int = _comm_id_field("local_comm_id", "rep")
    remote_comm_id: int = _comm_id_field("remote_comm_id", "rep.remotecommid")
    local_q_key: int = _rep(32, "Used only by RD", "localqkey", quiet=True, **Q_KEY)
    local_qpn: int = _rep(24, "The sender's QP", "localqpn", **PER_RUN_ID)
    vendor_id_high: int = row(8, "Whose optional features it takes", hex=True, quiet=True)
    local_eecn: int = _rep(24, "Used only by RD", "localeecn", quiet=True, **PER_RUN_ID)
    vendor_id_middle: int = like(vendor_id_high)
    starting_psn: int = _rep(24, "The first PSN that the sender expects to receive", "startpsn", per_run=True)
    vendor_id_low: int = like(vendor_id_high)
    responder_resources: int = _rep(8, "READs and atomics that it serves at once", "respres")
    initiator_depth: int = _rep(8, "READs and atomics that it sends at once", "initdepth")
    target_ack_delay: int = _rep(5, "The longest that it takes to acknowledge", "tgtackdelay", **TIMEOUT)
    failover: int = _rep(2, "0 accepts the alternate path", "failoveracc")
    end_to_end_flow_control: int = _rep(1, "It gives credits in its ACKs", "e2eflowctrl")
    rnr_retry_count: int = _rep(3, "Resends after an RNR NAK; 7 is for ever", "rnrretrcount")
    srq: int = _rep(1, "It receives through a shared queue", "srq")
    reserved: int = _rep(4, "Reserved", "reserved")
    local_ca_guid: int = _rep(64, "The sender's adapter", "localcaguid", **GUID)

    def summary(self) -> str:
        return f"{super().summary()} qp={self.local_qpn:#x} psn={self.starting_psn}"


@header("cm_rtu", "CM RTU", size=8, safe=True)
class CMReadyToUse(_CommIDs):
    local_comm_id: int = _comm_id_field("local_comm_id", "rtu.localcommid")
    remote_comm_id: int = _comm_id_field("remote_comm_id", "rtu.remotecommid")


@header("cm_mra", "CM MRA", size=10, safe=True)
class CMMessageReceipt(_CommIDs):
    message: int = row(2, "Which message it needs more time for", meaning=explain_codes({**_MESSAGES, 2: "LAP"}))
    reserved: int = reserved_bits(6)
    service_timeout: int = row(5, "The extra time that it needs", **TIMEOUT)
    reserved2: int = reserved_bits(3)

    def summary(self) -> str:
        return f"{super().summary()} asks for {TIMEOUT['meaning'](self.service_timeout)} more"


_rej = make_field_factory("infiniband.cm.rej.")


@header("cm_rej", "CM REJ", size=84, safe=True)
class CMReject(_CommIDs):
    local_comm_id: int = _comm_id_field("local_comm_id", "rej.localcommid")
    remote_comm_id: int = _comm_id_field("remote_comm_id", "rej.remotecommid")
    message: int = _rej(2, "Which message it refuses", "msgrej", meaning=explain_codes(_MESSAGES))
    reserved: int = reserved_bits(6)
    info_length: int = _rej(7, "Bytes of `info` that count", "rejinfolen")
    reserved2: int = _rej(1, "Reserved", "reserved1")
    reason: int = _rej(16, "Why it is rejected", "reason", enum=RejectReason, meaning=explain_reject_reason)
    info: bytes = _rej(Bytes(72), "Additional information, by reason", "ari", quiet=True)

    def summary(self) -> str:
        message = _MESSAGES.get(self.message, "a message")
        return f"{super().summary()} refuses {message}, {explain_reject_reason(self.reason)}"


@header("cm_dreq", "CM DREQ", size=12, safe=True)
class CMDisconnectRequest(_CommIDs):
    local_comm_id: int = _comm_id_field("local_comm_id", "dreq.localcommid")
    remote_comm_id: int = _comm_id_field("remote_comm_id", "dreq.remotecommid")
    remote_qpn: int = _req(24, "The receiver's QP", ".remoteqpneecn", **PER_RUN_ID)
    reserved: int = reserved_bits(8)

    def summary(self) -> str:
        return f"{super().summary()} peer_qp={self.remote_qpn:#x}"


@header("cm_drep", "CM DREP", size=8, safe=True)
class CMDisconnectReply(_CommIDs):
    local_comm_id: int = _comm_id_field("local_comm_id", "drsp.localcommid")
    remote_comm_id: int = _comm_id_field("remote_comm_id", "drsp.remotecommid")


def _like_request_field(name: str) -> Any:
    return like(CMRequest._spec.fields[name])


@header("cm_lap", "CM LAP", size=64, safe=True)
class CMLoadAlternatePath(_CommIDs):
    reserved: int = reserved_bits(32)
    remote_qpn: int = row(24, "The receiver's QP", **PER_RUN_ID)
    remote_response_timeout: int = row(5, "How long it waits for an APR", **TIMEOUT)
    reserved2: int = reserved_bits(35)
    local_lid: int = _like_request_field("local_lid")
    remote_lid: int = _like_request_field("remote_lid")
    local_gid: str = _like_request_field("local_gid")
    remote_gid: str = _like_request_field("remote_gid")
    flow_label: int = _like_request_field("flow_label")
    reserved3: int = reserved_bits(4)
    traffic_class: int = _like_request_field("traffic_class")
    hop_limit: int = _like_request_field("hop_limit")
    reserved4: int = reserved_bits(2)
    packet_rate: int = _like_request_field("packet_rate")
    sl: int = _like_request_field("sl")
    subnet_local: int = _like_request_field("subnet_local")
    reserved5: int = reserved_bits(3)
    ack_timeout: int = _like_request_field("ack_timeout")
    reserved6: int = reserved_bits(3)

    def summary(self) -> str:
        return f"{super().summary()} path {self.local_gid} → {self.remote_gid}"


@header("cm_apr", "CM APR", size=84, safe=True)
class CMAlternatePathResponse(_CommIDs):
    info_length: int = row(8, "Bytes of `info` that count")
    status: int = row(8, "What became of the path", meaning=explain_codes(PATH_STATUSES))
    reserved: int = reserved_bits(16)
    info: bytes = row(Bytes(72), "Additional information, by status", quiet=True)

    def summary(self) -> str:
        return f"{super().summary()} {PATH_STATUSES.get(self.status, f'status {self.status}')}"


@header("cm_sidr_req", "CM SIDR_REQ", size=16, safe=True)
class CMServiceRequest(Header):
    """A service ID resolution request, which asks for the UD QP that offers a service."""

    request_id: int = row(32, "Ties the reply to it", **PER_RUN_ID)
    p_key: int = _like_request_field("p_key")
    reserved: int = reserved_bits(16)
    service_id: int = _like_request_field("service_id")

    dst_port = _destination_port_view()

    def summary(self) -> str:
        return f"id={self.request_id:#x} to {_format_service_id(self.service_id)}"


@header("cm_sidr_rep", "CM SIDR_REP", size=96, safe=True)
class CMServiceReply(Header):
    request_id: int = row(32, "The ID of the request", **PER_RUN_ID)
    status: int = row(8, "0 if the QP is valid", meaning=explain_codes(SIDR_STATUSES))
    info_length: int = row(8, "Bytes of `info` that count")
    vendor_id_high: int = row(16, "Whose optional features it takes", hex=True, quiet=True)
    qpn: int = row(24, "The service's QP", **PER_RUN_ID)
    vendor_id_low: int = row(8, "The rest of that vendor's ID", hex=True, quiet=True)
    service_id: int = _like_request_field("service_id")
    q_key: int = row(32, "The service's Q_Key", **Q_KEY)
    info: bytes = row(Bytes(72), "Additional information, by status", quiet=True)

    def summary(self) -> str:
        answer = SIDR_STATUSES.get(self.status, f"status {self.status}") if self.status else f"qp={self.qpn:#x}"
        return f"id={self.request_id:#x} {answer}"
