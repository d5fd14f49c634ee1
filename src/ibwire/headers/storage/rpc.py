"""RPC-over-RDMA version 1 (RFC 8166), and the RPC header (RFC 5531). Each item of a list is a header, as is its end."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, ClassVar

from construct import Bytes, this

from ibwire.declare import Header, Key, bind, part, text_of, view
from ibwire.headers.management.connection import CMReply
from ibwire.headers.management.private_data import CMIPv4, CMIPv6
from ibwire.headers.shorthand import reserved_bits, row
from ibwire.headers.storage.common import (
    ADDRESS,
    R_KEY,
    TAG,
    StorageHeader,
    bind_sends,
    decimal,
    hexadecimal,
    if_fields,
    join_summaries,
    make_declarer,
    name_code,
    xdr_length,
    xdr_padding,
)

CM_MAGIC = 0xF6AB0E18
NFS_PROGRAM, NFSACL_PROGRAM = 100003, 100227
CALL, REPLY = 0, 1
AUTH_NONE, AUTH_SYS = 0, 1


class RPCOverRDMAType(IntEnum):
    MSG = 0
    NOMSG = 1
    MSGP = 2
    DONE = 3
    ERROR = 4


class RPCOverRDMAErrorCode(IntEnum):
    ERR_VERS = 1
    ERR_CHUNK = 2


class AcceptState(IntEnum):
    SUCCESS = 0
    PROG_UNAVAIL = 1
    PROG_MISMATCH = 2
    PROC_UNAVAIL = 3
    GARBAGE_ARGS = 4
    SYSTEM_ERR = 5


class RejectState(IntEnum):
    RPC_MISMATCH = 0
    AUTH_ERROR = 1


_header = make_declarer("nfs")


@_header("rpcordma", "RPC-over-RDMA", size=16)
class RPCOverRDMA(StorageHeader):
    xid: int = hexadecimal(32, "The RPC message's ID", "rpcordma.xid", **TAG)
    version: int = decimal(32, "Version of RPC-over-RDMA", "rpcordma.version", default=1)
    credits: int = decimal(32, "Calls that may be open, as asked or as granted", "rpcordma.flow_control", default=1)
    type: int = decimal(32, "NOMSG: the RPC message is in a chunk", "rpcordma.msg_type", enum=RPCOverRDMAType)

    def _summary_with(self, following: Sequence[Header]) -> str:
        at = next((at for at, each in enumerate(following) if isinstance(each, RPC)), len(following))
        if at < len(following):
            words = [following[at]._summary_with(following[at + 1 :])]
        else:
            words = [f"RPC-over-RDMA {name_code(RPCOverRDMAType, self.type, 'type')} xid={self.xid:#x}"]
        for cls, name in _CHUNK_NAMES.items():
            if lengths := [each.length for each in following if isinstance(each, cls)]:
                words.append(f"{name}={sum(lengths)}")
        return " ".join(filter(None, [*words, join_summaries(following[:at])]))


def _follows(default: int) -> Any:
    return row(32, "1 before each item of a list, and 0 at its end", default=default)


@part
class _Segment(StorageHeader):
    key: int = hexadecimal(32, "The R_Key of the requester's buffer", "rpcordma.rdma_handle", **R_KEY)
    length: int = decimal(32, "Its size in bytes. In a reply: the bytes written", "rpcordma.rdma_length")
    address: int = hexadecimal(64, "Its address", "rpcordma.rdma_offset", **ADDRESS)


@part
class _ReadPosition(StorageHeader):
    follows: int = _follows(1)
    position: int = decimal(32, "Where its data belongs in the RPC message", "rpcordma.position")


@part
class _ChunkStart(StorageHeader):
    follows: int = _follows(1)
    count: int = decimal(32, "Segments in the chunk", "rpcordma.segment_count", default=1)


@part
class _ListEnd(StorageHeader):
    follows: int = _follows(0)


@_header("rpcordma_read", "Read segment", size=24, repeats=True)
class ReadSegment(_ReadPosition, _Segment):
    """A buffer from which the responder READs a part of the message."""


@_header("rpcordma_reads_end", "End of the read list", size=4)
class ReadListEnd(_ListEnd):
    """It follows the last read segment."""


@_header("rpcordma_write_chunk", "Write chunk", size=8, repeats=True)
class WriteChunk(_ChunkStart):
    """The start of the segments for one result."""


@_header("rpcordma_write", "Write segment", size=16, repeats=True)
class WriteSegment(_Segment):
    """A buffer into which the responder WRITEs a result."""


@_header("rpcordma_writes_end", "End of the write list", size=4)
class WriteListEnd(_ListEnd):
    """It follows the last write chunk."""


@_header("rpcordma_reply_chunk", "Reply chunk", size=8)
class ReplyChunk(_ChunkStart):
    """The start of the segments for a long reply."""


@_header("rpcordma_reply", "Reply segment", size=16, repeats=True)
class ReplySegment(_Segment):
    """A buffer into which the responder WRITEs the reply."""


@_header("rpcordma_no_reply", "No reply chunk", size=4)
class NoReplyChunk(_ListEnd):
    """It stands in place of a reply chunk."""


_CHUNK_NAMES: dict[type[ReadSegment | WriteSegment | ReplySegment], str] = {
    ReadSegment: "read_chunk",
    WriteSegment: "write_chunk",
    ReplySegment: "reply_chunk",
}


@_header("rpcordma_error", "RPC-over-RDMA error", size=4)
class RPCOverRDMAError(StorageHeader):
    code: int = decimal(32, "What was wrong", "rpcordma.errcode", default=2, enum=RPCOverRDMAErrorCode)

    def summary(self) -> str:
        return name_code(RPCOverRDMAErrorCode, self.code, "error")


@_header("rpcordma_versions", "RPC-over-RDMA versions", size=8)
class RPCOverRDMAVersions(StorageHeader):
    lowest: int = decimal(32, "The lowest version that it takes", "rpcordma.vers_low", default=1)
    highest: int = decimal(32, "The highest", "rpcordma.vers_high", default=1)

    def summary(self) -> str:
        return f"versions={self.lowest}-{self.highest}"


@_header("rpcordma_cm", "RPC-over-RDMA connection options", size=8)
class RPCOverRDMACM(StorageHeader):
    magic: int = row(32, "Marks the format of RFC 8797", default=CM_MAGIC, hex=True)
    version: int = row(8, "Its version", default=1)
    reserved: int = reserved_bits(7)
    remote_invalidation: int = row(1, "It can use Send with Invalidate")
    send_size: int = row(8, "The longest message that it sends, in KiB less one")
    receive_size: int = row(8, "The longest that it receives")

    def summary(self) -> str:
        return f"RPC-over-RDMA send={self.send_size + 1}KiB receive={self.receive_size + 1}KiB"


@_header("rpc", "RPC", size=8)
class RPC(StorageHeader):
    xid: int = hexadecimal(32, "Ties a reply to its call", "rpc.xid", **TAG)
    type: int = decimal(32, "0 is a call, and 1 a reply", "rpc.msgtyp")

    # `nfs` sets it, since the words for a message are mostly its program's.
    _format: ClassVar[Any]

    def _summary_with(self, following: Sequence[Header]) -> str:
        return str(type(self)._format(self, following))


def _procedure_view(version: int) -> Any:
    is_nfs = (this.program == NFS_PROGRAM) & (this.program_version == version)
    return view(this.procedure, 32, f"The same, for NFSv{version}", when=is_nfs, wireshark=f"nfs.procedure_v{version}")


@_header("rpc_call", "RPC call", size=16)
class RPCCall(StorageHeader):
    version: int = decimal(32, "Version of RPC", "rpc.version", default=2)
    program: int = decimal(32, "100003 is NFS", "rpc.program", default=NFS_PROGRAM)
    program_version: int = decimal(32, "The program's version", "rpc.programversion", default=3)
    procedure: int = decimal(32, "What to do", "rpc.procedure")

    nfs3_procedure = _procedure_view(3)
    nfs4_procedure = _procedure_view(4)


def _flavor(default: int = AUTH_NONE) -> Any:
    return decimal(32, "0 is none, 1 AUTH_SYS and 6 RPCSEC_GSS", "rpc.auth.flavor", default=default)


@part
class _OpaqueAuth(StorageHeader):
    flavor: int = _flavor()
    length: int | None = xdr_length("rpc.auth.length")
    body: bytes = row(Bytes(this.length), "Its format depends on the flavor", quiet=True)
    padding: bytes | None = xdr_padding()


@_header("rpc_credential", "RPC credential", size=8)
class RPCCredential(_OpaqueAuth):
    """A credential of any flavor but AUTH_SYS."""


@_header("rpc_auth_sys", "RPC AUTH_SYS credential", size=16)
class RPCAuthSys(StorageHeader):
    flavor: int = _flavor(AUTH_SYS)
    size: int = decimal(32, "Bytes after this word, with the groups", "rpc.auth.length", default=20)
    stamp: int = hexadecimal(32, "Any number", "rpc.auth.stamp", identifies=Key(), hex=True)
    length: int | None = xdr_length()
    machine_name: str = hexadecimal(text_of(this.length), "The client's name", "rpc.auth.machinename")
    padding: bytes | None = xdr_padding()
    uid: int = decimal(32, "The user", "rpc.auth.uid", identifies=Key(), per_run=False)
    gid: int = decimal(32, "The user's group", "rpc.auth.gid", identifies=Key(), per_run=False)


@_header("rpc_groups", "RPC AUTH_SYS groups", size=4)
class RPCGroups(StorageHeader):
    count: int = row(32, "How many more groups the user is in")


@_header("rpc_group", "RPC AUTH_SYS group", size=4, repeats=True)
class RPCGroup(StorageHeader):
    gid: int = decimal(32, "One of them", "rpc.auth.gid", identifies=Key(), per_run=False)


@_header("rpc_verifier", "RPC verifier", size=8)
class RPCVerifier(_OpaqueAuth):
    """It follows the credential of a call, and starts an accepted reply."""


@_header("rpc_reply", "RPC reply", size=4)
class RPCReply(StorageHeader):
    denied: int = decimal(32, "0 if the call was accepted", "rpc.replystat")


@_header("rpc_accepted", "RPC accept state", size=4)
class RPCAccepted(StorageHeader):
    state: int = decimal(32, "0 if the procedure ran", "rpc.state_accept", enum=AcceptState)

    def summary(self) -> str:
        return name_code(AcceptState, self.state, "accept state") * bool(self.state)


@_header("rpc_denied", "RPC reject state", size=8)
class RPCDenied(StorageHeader):
    state: int = decimal(32, "Why the call was denied", "rpc.state_reject", enum=RejectState)
    detail: int = row(32, "What is wrong with the credential, or the lowest version of RPC")

    auth_state = view(this.detail, 32, "The former", when=this.state == 1, wireshark="rpc.state_auth")

    def summary(self) -> str:
        return f"denied: {name_code(RejectState, self.state, 'state')} {self.detail}"


bind((CMIPv4, CMIPv6, CMReply), RPCOverRDMACM, peek={"magic": CM_MAGIC}, _protocol="nfs")
bind_sends("nfs", RPCOverRDMA)
bind(RPCOverRDMA, RPCOverRDMAError, type=RPCOverRDMAType.ERROR)
bind(RPCOverRDMAError, RPCOverRDMAVersions, code=RPCOverRDMAErrorCode.ERR_VERS)


def _bind_list(parents: Any, item: type[Header], end: type[Header], **when: Any) -> None:
    bind(parents, item, peek={"follows": 1}, **when)
    bind(parents, end, peek={"follows": 0}, **when)


for _type in (RPCOverRDMAType.MSG, RPCOverRDMAType.NOMSG):
    _bind_list(RPCOverRDMA, ReadSegment, ReadListEnd, version=1, type=_type)
_bind_list(ReadSegment, ReadSegment, ReadListEnd)
_bind_list(WriteChunk, WriteChunk, WriteListEnd, count=0)
bind(WriteChunk, WriteSegment, _times=if_fields(int, "rpcordma_write_chunk.count"))
_bind_list((ReadListEnd, WriteSegment), WriteChunk, WriteListEnd)
_bind_list(WriteListEnd, ReplyChunk, NoReplyChunk)
_IS_INLINE = {"rpcordma.type": RPCOverRDMAType.MSG}
bind(ReplyChunk, RPC, count=0, after=_IS_INLINE)
bind(ReplyChunk, ReplySegment, _times=if_fields(int, "rpcordma_reply_chunk.count"))
bind((ReplySegment, NoReplyChunk), RPC, after=_IS_INLINE)

bind(RPC, RPCCall, type=CALL)
bind(RPCCall, RPCAuthSys, RPCGroups, version=2, peek={"flavor": AUTH_SYS})
bind(RPCGroups, RPCVerifier, count=0)
bind(RPCGroups, RPCGroup, _times=if_fields(int, "rpc_groups.count"))
bind(RPCGroup, RPCVerifier)
bind(RPCCall, RPCCredential, RPCVerifier, version=2)
bind(RPC, RPCReply, type=REPLY)
bind(RPCReply, RPCVerifier, RPCAccepted, denied=0)
bind(RPCReply, RPCDenied, denied=1)
