"""Names of Wireshark's that ibwire lacks. docs/reference/wireshark.md lists the same table."""

from ibwire.codec.registry import UNSUPPORTED_NAMES

_WRONG_BITS = "tshark 4.0 reads the wrong bits."
_NO_VALUE = "tshark 4.0 never gives it a value."
_OVERLAPS = "It spans several headers, and no field of ibwire does."

_REASONS = {
    "payload": "tshark has it only for IPoIB's header. Use `ipoib` for that, and `payload.data` for a payload.",
    "rawdata": f"{_NO_VALUE} Use `rwh and payload.data`.",
    "vendor": (
        "It is what follows a BTH whose opcode tshark does not know, such as a CNP's or XRC's. "
        "Use `cnp`, `xrceth`, `feth` or `bth.opcode`, and `payload.data` for what ibwire does not decode."
    ),
    "reserved": (
        "It mixes the reserved bytes of all headers. Name one, such as `deth.reserved`. "
        "The BTH's byte is `bth.fecn`, `bth.becn` and `bth.reserved`."
    ),
    "cm.*.private": "A CM message's private data is its payload. Use `payload.data`, as in `cm_rej and payload.data`.",
    "cm.req.*_flowlabel": f"{_WRONG_BITS} Use `cm_req.flow_label` or `cm_req.alternate_flow_label`.",
    "cm.req.*_pktrate": f"{_WRONG_BITS} Use `cm_req.packet_rate` or `cm_req.alternate_packet_rate`.",
    "cm.req.*_reserved0": f"{_WRONG_BITS} Use `cm_req.reserved3` or `cm_req.reserved6`.",
    "cm.rej.reserved0": "tshark 4.0 reads two of its six bits. Use `cm_rej.reserved`.",
    "mad.data smplid.smpdata rmpp.transferreddata rmpp.extendederrordata": (
        f"{_OVERLAPS} Use the attribute's fields, such as `port_info.lid`. "
        "What ibwire does not decode is `payload.data`, or `smp_data.data` in a directed SMP."
    ),
    "rmpp.rresptime rmpp.rmppflags": f"{_WRONG_BITS} Use `rmpp.response_time` or `rmpp.flags`.",
    "smpdirected.d": f"{_WRONG_BITS} Use `mad.returning`.",
    "sa.subnetadmindata": f"{_NO_VALUE} Use the record's fields, such as `path_record.dlid`.",
    "sltovlmappingtable.*": "Each has every other entry of the table. Use `sl_to_vl.vls` or `sl_to_vl_record.vls`.",
    "linkspeedwidthpairstable.*": f"{_NO_VALUE} Use `smp_data.data`, or `payload.data` if the SMP is routed by LID.",
    "linkrecord.servicedata": (
        "It is four arrays. Use `service_record.data8`, `service_record.data16`, `service_record.data32` or "
        "`service_record.data64`."
    ),
    "notice.datadetails": (
        "ibwire decodes the details by trap number. Use their fields, such as `trap_link.lid`, or `trap_data.data`."
    ),
    "trap.datavalid trap.pkey trap.swlidaddr": (
        "tshark 4.0 fails on trap 259. Use `trap_switch_key.valid`, `trap_switch_key.p_key` or `trap_switch_key.lid`."
    ),
    "trap.comp_mask trap.wait_for_repath": "ibwire does not decode traps 68 and 69. Use `trap_data.data`.",
    "eoib eoib.*": "ibwire does not decode Mellanox's Ethernet over InfiniBand. Use `deth and payload.data`.",
}

for _names, _reason in _REASONS.items():
    UNSUPPORTED_NAMES[" ".join(f"infiniband.{name}" for name in _names.split())] = _reason
UNSUPPORTED_NAMES |= {
    "udp.payload": "Use `payload.data`, or a slice of `udp`.",
    "udp.stream tcp.stream": "Use `rdma.connection`, or the addresses and ports.",
    "frame.time_delta_displayed _ws.col.Time": "Use `frame.time_relative` or `frame.time_delta`; or -t dd.",
    "*.checksum.status": "Use `ipv4.checksum_status` or `udp.checksum_status`.",
}
