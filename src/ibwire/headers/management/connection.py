"""The messages that set a connection up and take it down. "Local" is the sender; private data is the payload."""

from typing import Any

from construct import Bytes, this

from ibwire.declare import IPV6, Header, header, like, part, view
from ibwire.headers.management.codes import (
    GUID,
    HANDLE,
    MTU,
    MTU_BYTES,
    P_KEY,
    Q_KEY,
    RATE,
    SERVICE_ID,
    TIMEOUT,
    one_of,
)
from ibwire.headers.management.reasons import PATH_STATUSES, SIDR_STATUSES, RejectReason, reject_meaning
from ibwire.headers.rows import row, rows_under, unused

_MESSAGES = {0: "REQ", 1: "REP", 2: "another message"}
_TRANSPORTS = {0: "RC", 1: "UC", 2: "RD"}
_EXTENDED_TRANSPORTS = {1: "XRC"}
_PORT_SPACES = {0x06: "TCP", 0x11: "UDP", 0x3F: "IB"}
# Linux's RDMA_PS_SDP and RDMA_PS_IPOIB, which lie outside the prefix of the other port spaces.
_SDP_PORT_SPACE, _IPOIB_PORT_SPACE = 1, 2


def is_by_ip(service_id: Any) -> Any:
    """RDMA-CM's service IDs hold a port space and a port, and their private data starts with IP addresses."""
    return service_id >> 24 == 1


def is_ipoib(service_id: int) -> bool:
    """The service ID of IPoIB's connected mode ends with the peer's datagram QP."""
    return service_id >> 24 == 1 << 36


def is_well_known(service_id: int) -> bool:
    """Return whether a service ID is only a fixed prefix and a port or a QPN."""
    return is_by_ip(service_id) or is_ipoib(service_id) or service_id >> 16 in (_SDP_PORT_SPACE, _IPOIB_PORT_SPACE)


def service_meaning(service_id: int) -> str:
    if is_by_ip(service_id):
        space, port = divmod(service_id & 0xFFFFFF, 1 << 16)
        return f"{_PORT_SPACES.get(space, 'RDMA-CM')} port {port}"
    return f"IPoIB at QP {service_id & 0xFFFFFF:#x}" if is_ipoib(service_id) else ""


def _service(service_id: int) -> str:
    return service_meaning(service_id) or f"service {service_id:#018x}"


def _destination_port(wireshark: str = "") -> Any:
    doc = "RDMA-CM's port, in the service ID"
    return view(this.service_id & 0xFFFF, 16, doc, when=is_by_ip(this.service_id), wireshark=wireshark)


_req = rows_under("infiniband.cm.req")


@header("cm_req", "CM REQ", size=140, safe=True)
class CMRequest(Header):
    local_comm_id: int = row(32, "The sender's name for the connection", **HANDLE, wireshark="infiniband.cm.req")
    reserved: int = unused(8)
    vendor_id: int = row(24, "Whose optional features it offers", hex=True, quiet=True)
    service_id: int = _req(64, "What it wants to reach", ".serviceid", **SERVICE_ID, meaning=service_meaning)
    local_ca_guid: int = _req(64, "The sender's adapter", ".localcaguid", **GUID)
    reserved2: int = unused(32)
    local_q_key: int = _req(32, "For RD", ".localqkey", quiet=True, **Q_KEY)
    local_qpn: int = _req(24, "The sender's QP", ".localqpn", **HANDLE)
    responder_resources: int = _req(8, "READs and atomics that it serves at once", ".responderres")
    local_eecn: int = _req(24, "For RD", ".localeecn", quiet=True, **HANDLE)
    initiator_depth: int = _req(8, "READs and atomics that it sends at once", ".initdepth")
    remote_eecn: int = _req(24, "For RD", ".remoteeecn", quiet=True, **HANDLE)
    remote_response_timeout: int = _req(5, "How long it waits for a REP", ".remoteresptout", **TIMEOUT)
    transport: int = _req(2, "3 leaves it to `extended_transport`", ".transpsvctype", meaning=one_of(_TRANSPORTS))
    end_to_end_flow_control: int = _req(1, "It gives credits in its ACKs", ".e2eflowctrl")
    starting_psn: int = _req(24, "The first PSN that the sender expects to receive", ".startpsn", per_run=True)
    local_response_timeout: int = _req(5, "How long it may take over its RTU", ".localresptout", **TIMEOUT)
    retry_count: int = _req(3, "Resends after a timeout or a sequence NAK", ".retrcount")
    p_key: int = _req(16, "Partition key", ".pkey", **P_KEY)
    path_mtu: int = _req(4, "The connection's MTU", ".pppmtu", **MTU)
    rdc_exists: int = _req(1, "For RD", ".rdcexist", quiet=True)
    rnr_retry_count: int = _req(3, "Resends after an RNR NAK; 7 is for ever", ".rnrretrcount")
    max_cm_retries: int = _req(4, "Resends of a CM message", ".maxcmretr")
    srq: int = _req(1, "It receives through a shared queue", ".srq")
    extended_transport: int = _req(3, "1 is XRC", ".ext_transport", meaning=one_of(_EXTENDED_TRANSPORTS), quiet=True)

    local_lid: int = _req(16, "The sender's LID; 0xFFFF over RoCE v2", ".prim_locallid:d", per_run=True)
    remote_lid: int = _req(16, "The receiver's LID", ".prim_remotelid:d", per_run=True)
    local_gid: str = _req(IPV6, "The sender's GID", ".prim_localgid")
    remote_gid: str = _req(IPV6, "The receiver's GID", ".prim_remotegid")
    flow_label: int = row(20, "For the GRH; RoCE v2 makes the source port from it", **HANDLE)
    reserved3: int = unused(6)
    packet_rate: int = row(6, "The most that the path takes", **RATE)
    traffic_class: int = _req(8, "For the GRH or the IP header", ".prim_tfcclass")
    hop_limit: int = _req(8, "For the GRH or the IP header", ".prim_hoplim")
    sl: int = _req(4, "Service level; RoCE takes it from the VLAN", ".prim_sl")
    subnet_local: int = _req(1, "The path needs no GRH", ".prim_subnetlocal")
    reserved4: int = unused(3)
    ack_timeout: int = _req(5, "How long to wait for an ACK; 0 is for ever", ".prim_localacktout", **TIMEOUT)
    reserved5: int = unused(3)

    alternate_local_lid: int = _req(16, "The same for a second path, if any", ".alt_locallid:d", quiet=True)
    alternate_remote_lid: int = _req(16, "The receiver's LID there", ".alt_remotelid:d", quiet=True)
    alternate_local_gid: str = like(local_gid, quiet=True)
    alternate_remote_gid: str = like(remote_gid, quiet=True)
    alternate_flow_label: int = like(flow_label, quiet=True)
    reserved6: int = like(reserved3)
    alternate_packet_rate: int = like(packet_rate, quiet=True)
    alternate_traffic_class: int = like(traffic_class, quiet=True, wireshark="infiniband.cm.req.alt_tfcclass:#04x")
    alternate_hop_limit: int = like(hop_limit, quiet=True, wireshark="infiniband.cm.req.alt_hoplim:#04x")
    alternate_sl: int = like(sl, quiet=True, wireshark="infiniband.cm.req.alt_sl:#04x")
    alternate_subnet_local: int = like(subnet_local, quiet=True, wireshark="infiniband.cm.req.alt_subnetlocal:#04x")
    reserved7: int = like(reserved4)
    alternate_ack_timeout: int = like(ack_timeout, quiet=True, wireshark="infiniband.cm.req.alt_localacktout:#04x")
    reserved8: int = like(reserved5)

    dst_port = _destination_port("infiniband.cm.req.serviceid.dport:#06x")

    @property
    def service(self) -> str:
        """RC, UC, RD or XRC."""
        return _TRANSPORTS.get(self.transport) or _EXTENDED_TRANSPORTS.get(self.extended_transport, "?")

    def summary(self) -> str:
        return (
            f"id={self.local_comm_id:#x} {self.service} qp={self.local_qpn:#x} psn={self.starting_psn} "
            f"mtu={MTU_BYTES.get(self.path_mtu, '?')} to {_service(self.service_id)}"
        )


@part
class _Identified(Header):
    local_comm_id: int = row(32, "The sender's name for the connection", **HANDLE)
    remote_comm_id: int = row(32, "The receiver's name for it", **HANDLE)

    def summary(self) -> str:
        return f"id={self.local_comm_id:#x} peer_id={self.remote_comm_id:#x}"


def _comm_id(name: str, wireshark: str) -> Any:
    """Wireshark has a name of its own for each message's."""
    return like(vars(_Identified)[name], wireshark=f"infiniband.cm.{wireshark}")


_rep = rows_under("infiniband.cm.rep.")


@header("cm_rep", "CM REP", size=36, safe=True)
class CMReply(_Identified):
    local_comm_id: int = _comm_id("local_comm_id", "rep")
    remote_comm_id: int = _comm_id("remote_comm_id", "rep.remotecommid")
    local_q_key: int = _rep(32, "For RD", "localqkey", quiet=True, **Q_KEY)
    local_qpn: int = _rep(24, "The sender's QP", "localqpn", **HANDLE)
    vendor_id_high: int = row(8, "Whose optional features it takes", hex=True, quiet=True)
    local_eecn: int = _rep(24, "For RD", "localeecn", quiet=True, **HANDLE)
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
    reserved: int = unused(4)
    local_ca_guid: int = _rep(64, "The sender's adapter", "localcaguid", **GUID)

    def summary(self) -> str:
        return f"{super().summary()} qp={self.local_qpn:#x} psn={self.starting_psn}"


@header("cm_rtu", "CM RTU", size=8, safe=True)
class CMReadyToUse(_Identified):
    local_comm_id: int = _comm_id("local_comm_id", "rtu.localcommid")
    remote_comm_id: int = _comm_id("remote_comm_id", "rtu.remotecommid")


@header("cm_mra", "CM MRA", size=10, safe=True)
class CMMessageReceipt(_Identified):
    message: int = row(2, "Which message it needs more time for", meaning=one_of({**_MESSAGES, 2: "LAP"}))
    reserved: int = unused(6)
    service_timeout: int = row(5, "How much more", **TIMEOUT)
    reserved2: int = unused(3)

    def summary(self) -> str:
        return f"{super().summary()} asks for {TIMEOUT['meaning'](self.service_timeout)} more"


_rej = rows_under("infiniband.cm.rej.")


@header("cm_rej", "CM REJ", size=84, safe=True)
class CMReject(_Identified):
    local_comm_id: int = _comm_id("local_comm_id", "rej.localcommid")
    remote_comm_id: int = _comm_id("remote_comm_id", "rej.remotecommid")
    message: int = _rej(2, "Which message it refuses", "msgrej", meaning=one_of(_MESSAGES))
    reserved: int = unused(6)
    info_length: int = _rej(7, "Bytes of `info` that count", "rejinfolen")
    reserved2: int = unused(1)
    reason: int = _rej(16, "Why", "reason", enum=RejectReason, meaning=reject_meaning)
    info: bytes = _rej(Bytes(72), "More about it, by reason", "ari", quiet=True)

    def summary(self) -> str:
        return f"{super().summary()} refuses {_MESSAGES.get(self.message, 'a message')}, {reject_meaning(self.reason)}"


@header("cm_dreq", "CM DREQ", size=12, safe=True)
class CMDisconnectRequest(_Identified):
    local_comm_id: int = _comm_id("local_comm_id", "dreq.localcommid")
    remote_comm_id: int = _comm_id("remote_comm_id", "dreq.remotecommid")
    remote_qpn: int = _req(24, "The receiver's QP", ".remoteqpneecn", **HANDLE)
    reserved: int = unused(8)

    def summary(self) -> str:
        return f"{super().summary()} peer_qp={self.remote_qpn:#x}"


@header("cm_drep", "CM DREP", size=8, safe=True)
class CMDisconnectReply(_Identified):
    local_comm_id: int = _comm_id("local_comm_id", "drsp.localcommid")
    remote_comm_id: int = _comm_id("remote_comm_id", "drsp.remotecommid")


def _as_in_the_request(name: str) -> Any:
    return like(CMRequest._spec.fields[name])


@header("cm_lap", "CM LAP", size=64, safe=True)
class CMLoadAlternatePath(_Identified):
    reserved: int = unused(32)
    remote_qpn: int = row(24, "The receiver's QP", **HANDLE)
    remote_response_timeout: int = row(5, "How long it waits for an APR", **TIMEOUT)
    reserved2: int = unused(35)
    local_lid: int = _as_in_the_request("local_lid")
    remote_lid: int = _as_in_the_request("remote_lid")
    local_gid: str = _as_in_the_request("local_gid")
    remote_gid: str = _as_in_the_request("remote_gid")
    flow_label: int = _as_in_the_request("flow_label")
    reserved3: int = unused(4)
    traffic_class: int = _as_in_the_request("traffic_class")
    hop_limit: int = _as_in_the_request("hop_limit")
    reserved4: int = unused(2)
    packet_rate: int = _as_in_the_request("packet_rate")
    sl: int = _as_in_the_request("sl")
    subnet_local: int = _as_in_the_request("subnet_local")
    reserved5: int = unused(3)
    ack_timeout: int = _as_in_the_request("ack_timeout")
    reserved6: int = unused(3)

    def summary(self) -> str:
        return f"{super().summary()} path {self.local_gid} → {self.remote_gid}"


@header("cm_apr", "CM APR", size=84, safe=True)
class CMAlternatePathResponse(_Identified):
    info_length: int = row(8, "Bytes of `info` that count")
    status: int = row(8, "What became of the path", meaning=one_of(PATH_STATUSES))
    reserved: int = unused(16)
    info: bytes = row(Bytes(72), "More about it, by status", quiet=True)

    def summary(self) -> str:
        return f"{super().summary()} {PATH_STATUSES.get(self.status, f'status {self.status}')}"


@header("cm_sidr_req", "CM SIDR_REQ", size=16, safe=True)
class CMServiceRequest(Header):
    """Asks which UD QP offers a service."""

    request_id: int = row(32, "Ties the reply to it", **HANDLE)
    p_key: int = _as_in_the_request("p_key")
    reserved: int = unused(16)
    service_id: int = _as_in_the_request("service_id")

    dst_port = _destination_port()

    def summary(self) -> str:
        return f"id={self.request_id:#x} to {_service(self.service_id)}"


@header("cm_sidr_rep", "CM SIDR_REP", size=96, safe=True)
class CMServiceReply(Header):
    request_id: int = row(32, "That of the request", **HANDLE)
    status: int = row(8, "0 if the QP is valid", meaning=one_of(SIDR_STATUSES))
    info_length: int = row(8, "Bytes of `info` that count")
    vendor_id_high: int = row(16, "Whose optional features it takes", hex=True, quiet=True)
    qpn: int = row(24, "The service's QP", **HANDLE)
    vendor_id_low: int = row(8, "The rest of that vendor's ID", hex=True, quiet=True)
    service_id: int = _as_in_the_request("service_id")
    q_key: int = row(32, "The service's Q_Key", **Q_KEY)
    info: bytes = row(Bytes(72), "More about it, by status", quiet=True)

    def summary(self) -> str:
        answer = SIDR_STATUSES.get(self.status, f"status {self.status}") if self.status else f"qp={self.qpn:#x}"
        return f"id={self.request_id:#x} {answer}"
