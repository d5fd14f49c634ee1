"""The storage fields against tshark, as text. docs/reference/wireshark.md lists the differences."""

import ibwire
from ibwire.cli.render.field_lines import FieldLayout
from ibwire.codec import registry
from ibwire.craft import management
from ibwire.headers import (
    RPC,
    CMReject,
    NFS4Call,
    NoReplyChunk,
    NVMeCMReject,
    ReadListEnd,
    RPCDenied,
    RPCOverRDMA,
    RPCOverRDMAError,
    RPCOverRDMAVersions,
    RPCReply,
    WriteListEnd,
)

from support import needs_program, run
from support.storage import frames_of, path_of

pytestmark = needs_program("tshark")

HEADERS = {name for name, spec in registry.SPECS.items() if spec.protocol}
NAMES = sorted({alias for entry in registry.iter_named_values() if entry.group in HEADERS for alias in entry.aliases})
FROM_THE_CALL = ("rpc.program", "rpc.procedure", "nfs.procedure_v", "scsi_sbc.opcode")


def difference(name, packet, ours, theirs):
    """Why the two may differ here, or None."""
    if not theirs:
        return why_only_ibwire_has(name, packet)
    if name in ("rpc.programversion", "scsi_sbc.opcode") and theirs == f"{ours},{ours}":
        return "tshark lists it twice"
    if ours:
        return None
    if name.startswith(FROM_THE_CALL) and not (packet.rpc_call or packet.scsi_cdb):
        return "tshark copies it from the call to the reply"
    if packet["rpcordma.type"] == 1 and not name.startswith("rpcordma."):
        return "tshark shows the message that came in a chunk"
    if name.startswith("nfs.") and packet.payload:
        return "it is in what ibwire leaves as payload"
    if name.startswith("scsi_sbc.rdwr10.") and packet.scsi_cdb.blocks is None:
        return "tshark has it for other commands than READ and WRITE"
    return None


def why_only_ibwire_has(name, packet):
    if packet.bth.opcode == 0:
        return "tshark decodes a SEND of several packets at its last, or not at all"
    if packet.rpcordma_read and not name.startswith("rpcordma."):
        return "tshark shows the call where its read chunk ends"
    if name.startswith("nvme.cqe.") and packet.nvme_cqe.sqid:
        return "tshark needs the command, and has missed one of several packets"
    if name.startswith("nvme.cmd.") and (packet.nvme_fabrics or name.startswith("nvme.cmd.dword")):
        return "tshark has other names in a Fabrics command, and for the dwords that it knows"
    if name in ("nfs.name", "nfs.pathname.component"):
        return "tshark has one name in NFSv3 and another in NFSv4"
    if name.startswith("nfs.stateid.") and packet["nfs4_result.opcode"] == 4:
        return "tshark does not divide the state ID that CLOSE returns"
    if name == "iscsi.scsiresponse.residualcount" and packet.iscsi.status is None:
        return "tshark has it only in a SCSI Response"
    if name == "scsi_sbc.opcode" and packet.scsi_cdb.opcode >= 0xC0:
        return "tshark does not know the opcode"
    return None


def compare(path, protocol):
    """Return the names that had equal values somewhere."""
    options = [] if protocol == "nfs" else ["--disable-protocol=rpcordma"]
    table = run("tshark", "-2", "-n", "-r", path, *options, "-T", "fields", *(f"-e{name}" for name in NAMES))
    agreed, unexplained, layout = set(), {}, FieldLayout()
    for frame, line in zip(ibwire.read(path), table.split("\n")[:-1], strict=True):
        cells = (
            zip(NAMES, layout.line(frame, NAMES).split("\t"), line.split("\t"), strict=True) if frame._storage else ()
        )
        for name, ours, theirs in cells:
            if ours and theirs in (ours, f"{ours},{ours}" * (name == "rpc.programversion")):
                agreed.add(name)
            elif ours != theirs and not difference(name, frame.packet, ours, theirs):
                unexplained.setdefault(name, (frame.number, ours, theirs))
    assert not unexplained, "\n".join(map(str, unexplained.items()))
    return agreed


def carrying(packet, message):
    """Return a packet like this one, with another message."""
    return ibwire.Packet(packet._with_storage(None).headers) / message


def with_rare_nvme_messages():
    frames = frames_of("nvme-errors")
    request, reply = frames[0].packet, frames[1].packet
    connect = next(frame for frame in frames if frame["nvme_connect_data"])
    reject = CMReject(remote_comm_id=request.cm_req.local_comm_id, reason=28) / NVMeCMReject(status=3)
    mad = management.request(reject, transaction_id=request.mad.transaction_id)
    yield from (frame.packet for frame in frames[: connect.number - 1])
    yield connect.packet.replace({"bth.opcode": 4}, payload=bytes(256))
    yield ibwire.Packet(reply.headers[:5]) / ibwire.Packet(mad.headers[mad.headers.index(mad.mad) :])


def with_rare_nfs_messages():
    packets = [frame.packet for frame in frames_of("nfs4")[:70]]
    calls = [packet for packet in packets if packet.nfs4_call]
    reply, xid = next(packet for packet in packets if packet.nfs4_reply), calls[-1].rpc.xid
    yield from (packet for packet in packets if not packet.rpc_reply)
    yield calls[0].replace(nfs4_call=NFS4Call(tag="remark", count=calls[0].nfs4_call.count))
    lists = RPCOverRDMA(xid=xid) / ReadListEnd() / WriteListEnd() / NoReplyChunk()
    yield carrying(reply, lists / RPC(xid=xid, type=1) / RPCReply(denied=1) / RPCDenied(state=1, detail=5))
    yield carrying(reply, RPCOverRDMA(xid=7, type=4) / RPCOverRDMAError(code=1) / RPCOverRDMAVersions(1, 2))


def test_each_field_has_the_text_of_tshark(tmp_path):
    agreed = set()
    for name, protocol in (("nvme-errors", "nvme"), ("nfs3", "nfs"), ("nfs4", "nfs"), ("iser", "iser")):
        agreed |= compare(path_of(name), protocol)
    for packets, protocol in ((with_rare_nvme_messages(), "nvme"), (with_rare_nfs_messages(), "nfs")):
        ibwire.write(tmp_path / "rare.pcap", packets)
        agreed |= compare(tmp_path / "rare.pcap", protocol)
    # Every OPEN's result came in a chunk.
    assert set(NAMES) - agreed == {"nfs.open.delegation_type"}
