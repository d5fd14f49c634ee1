"""NFSv3's calls (RFC 1813), and the common operations of NFSv4 (RFC 8881). Each is a chain of a few small headers.

An operation has no length, so decoding ends at one that is not known here. The rest of the message is then payload.
"""

import struct
from collections.abc import Sequence
from typing import Any

from construct import Bytes, this

from ibwire.codec.fields import NonIdentifying
from ibwire.codec.spec import Heuristic
from ibwire.declare import Content, Header, Identifier, bind, list_view, text_of
from ibwire.headers.shorthand import row
from ibwire.headers.storage.common import (
    StorageHeader,
    decimal,
    hexadecimal,
    join_summaries,
    make_declarer,
    xdr_length,
    xdr_padding,
)
from ibwire.headers.storage.nfs_codes import OPERATIONS, PROCEDURES, name_operation, name_procedure, name_status
from ibwire.headers.storage.rpc import (
    AUTH_NONE,
    CALL,
    NFS_PROGRAM,
    NFSACL_PROGRAM,
    RPC,
    RPCAccepted,
    RPCCall,
    RPCVerifier,
)

_header = make_declarer("nfs")


def _status(wireshark: str) -> Any:
    return decimal(32, "0 is success", f"nfs.status:d {wireshark}", meaning=name_status)


def _identifier(size: int, doc: str, wireshark: str = "") -> Any:
    return hexadecimal(Bytes(size), doc, wireshark, identifies=Identifier(), per_run=True)


@_header("nfs_handle", "NFS file handle", size=4, repeats=True, wireshark="nfs")
class NFSHandle(StorageHeader):
    length: int | None = xdr_length("nfs.fh.length")
    handle: bytes = hexadecimal(Bytes(this.length), "Stands for a file", "nfs.fhandle", identifies=Identifier())
    padding: bytes | None = xdr_padding()


@_header("nfs_name", "NFS file name", size=4, repeats=True)
class NFSName(StorageHeader):
    length: int | None = xdr_length()
    name: str = hexadecimal(text_of(this.length), "A name in a directory", "nfs.name nfs.pathname.component")
    padding: bytes | None = xdr_padding()

    def summary(self) -> str:
        return f'"{self.name}"'


@_header("nfs_access", "NFS access check", size=4, repeats=True)
class NFSAccess(StorageHeader):
    rights: int = row(32, "The rights that are asked about", hex=True)


@_header("nfs3_range", "NFSv3 byte range", size=12)
class NFS3Range(StorageHeader):
    offset: int = decimal(64, "Where in the file", "nfs.offset3")
    count: int = decimal(32, "How many bytes", "nfs.count3")

    def summary(self) -> str:
        return f"offset={self.offset} count={self.count}"


@_header("nfs3_write", "NFSv3 WRITE", size=8)
class NFS3Write(StorageHeader):
    stable: int = decimal(32, "0 may be cached; 1 and 2 must reach the disk", "nfs.write.stable")
    length: int = row(32, "Bytes of data, which is the payload or is in a read chunk")


@_header("nfs_reply", "NFS reply", size=4, wireshark="nfs")
class NFSReply(StorageHeader):
    """The start of any reply but a COMPOUND's. What follows depends on the call, so it is payload."""

    status: int = _status("nfs.status3")

    def summary(self) -> str:
        return name_status(self.status)


@_header("nfs4_call", "NFSv4 COMPOUND call", size=4, wireshark="nfs")
class NFS4Call(StorageHeader):
    length: int | None = xdr_length()
    tag: str = hexadecimal(text_of(this.length), "The client's remark", "nfs.tag", quiet=True)
    padding: bytes | None = xdr_padding()
    minor_version: int = decimal(32, "Minor version", "nfs.minorversion", default=1)
    count: int = decimal(32, "How many operations follow", "nfs.ops.count")


@_header("nfs4_reply", "NFSv4 COMPOUND reply", size=8, wireshark="nfs")
class NFS4Reply(StorageHeader):
    status: int = _status("nfs.nfsstat4")
    length: int | None = xdr_length()
    tag: str = hexadecimal(text_of(this.length), "The call's remark", "nfs.tag", quiet=True)
    padding: bytes | None = xdr_padding()
    count: int = decimal(32, "How many results follow", "nfs.ops.count")

    def summary(self) -> str:
        return name_status(self.status)


def _opcode() -> Any:
    return decimal(32, "Which operation", "nfs.opcode", default=OPERATIONS["PUTROOTFH"], meaning=name_operation)


@_header("nfs4_op", "NFSv4 operation", size=4, repeats=True)
class NFS4Operation(StorageHeader):
    opcode: int = _opcode()


@_header("nfs4_result", "NFSv4 result", size=8, repeats=True)
class NFS4Result(StorageHeader):
    opcode: int = _opcode()
    status: int = _status("nfs.nfsstat4")


@_header("nfs4_sequence", "NFSv4 SEQUENCE", size=28)
class NFS4Sequence(StorageHeader):
    session: bytes = _identifier(16, "The session", "nfs.session_id4")
    sequence: int = hexadecimal(32, "Counts the uses of the slot", "nfs.seqid")
    slot: int = decimal(32, "The slot of the session", "nfs.slotid")
    highest_slot: int = decimal(32, "The highest slot in use, or that may be used", "nfs.high_slotid")


@_header("nfs4_cache", "NFSv4 SEQUENCE caching", size=4)
class NFS4Cache(StorageHeader):
    cache_this: int = decimal(32, "The server is to keep the reply", "nfs.cachethis4")


@_header("nfs4_session_state", "NFSv4 SEQUENCE state", size=8)
class NFS4SessionState(StorageHeader):
    target_slot: int = decimal(32, "The highest slot that the server wants used", "nfs.target_high_slotid")
    flags: int = hexadecimal(32, "What the client has lost", "nfs.sequence.flags", hex=True)


@_header("nfs4_stateid", "NFSv4 state ID", size=16, repeats=True)
class NFS4StateID(StorageHeader):
    sequence: int = decimal(32, "Counts the changes of the state", "nfs.stateid.seqid")
    other: bytes = _identifier(12, "Stands for an open file, a lock or a delegation", "nfs.stateid.other")


@_header("nfs4_range", "NFSv4 byte range", size=12, repeats=True)
class NFS4Range(StorageHeader):
    offset: int = decimal(64, "Where in the file", "nfs.offset4")
    count: int = decimal(32, "How many bytes", "nfs.count4")

    def summary(self) -> str:
        return f"offset={self.offset} count={self.count}"


@_header("nfs4_write", "NFSv4 WRITE", size=12, repeats=True)
class NFS4Write(StorageHeader):
    offset: int = decimal(64, "Where in the file", "nfs.offset4")
    stable: int = decimal(32, "0 may be cached; 1 and 2 must reach the disk", "nfs.stable_how4")

    def summary(self) -> str:
        return f"offset={self.offset}"


@_header("nfs4_read_result", "NFSv4 READ result", size=4, repeats=True)
class NFS4ReadResult(StorageHeader):
    eof: int = decimal(32, "The file ends here", "nfs.eof")


@_header("nfs4_data", "NFSv4 data", size=4, repeats=True)
class NFS4Data(StorageHeader):
    length: int | None = xdr_length()
    data: bytes = row(Bytes(this.length), "What is read or written", identifies=Content())
    padding: bytes | None = xdr_padding()

    def summary(self) -> str:
        return f"count={len(self.data)}"


@_header("nfs4_data_length", "NFSv4 data length", size=4, repeats=True)
class NFS4DataLength(StorageHeader):
    length: int = row(32, "Bytes of data, which is in a chunk or runs past this packet")

    def summary(self) -> str:
        return f"count={self.length}"


@_header("nfs4_write_result", "NFSv4 WRITE result", size=8, repeats=True)
class NFS4WriteResult(StorageHeader):
    count: int = decimal(32, "Bytes written", "nfs.count4")
    stable: int = decimal(32, "How safely", "nfs.stable_how4")

    def summary(self) -> str:
        return f"count={self.count}"


@_header("nfs4_verifier", "NFSv4 verifier", size=8, repeats=True)
class NFS4Verifier(StorageHeader):
    value: int = row(64, "Changes when the server restarts, or marks a creation", identifies=Identifier(), hex=True)


@_header("nfs4_bitmap", "NFSv4 attribute mask", size=4, repeats=True)
class NFS4Bitmap(StorageHeader):
    count: int | None = row(32, "Words in the mask", default=None)
    mask: bytes = row(Bytes(this.count * 4), "A bit for each attribute", identifies=NonIdentifying())

    words = list_view(this.mask, "Each word", stride=4, offset=0, bits=32, hex=True)


@_header("nfs4_opaque", "NFSv4 opaque value", size=4, repeats=True)
class NFS4Opaque(StorageHeader):
    length: int | None = xdr_length()
    data: bytes = row(Bytes(this.length), "Attributes, an owner, or the target of a link")
    padding: bytes | None = xdr_padding()


@_header("nfs4_change", "NFSv4 change of a directory", size=20, repeats=True)
class NFS4Change(StorageHeader):
    atomic: int = decimal(32, "Nothing else changed it meanwhile", "nfs.change_info.atomic")
    # Linux makes these from the time of day.
    before: int = decimal(
        64, "Its change attribute before", "nfs.changeid4.before", identifies=Identifier(), per_run=True
    )
    after: int = decimal(64, "And after", "nfs.changeid4.after", identifies=Identifier(), per_run=True)


@_header("nfs4_seqid", "NFSv4 owner sequence", size=4, repeats=True)
class NFS4OwnerSequence(StorageHeader):
    sequence: int = hexadecimal(32, "Counts the owner's requests, in NFSv4.0", "nfs.seqid")


@_header("nfs4_open", "NFSv4 OPEN", size=16, repeats=True)
class NFS4Open(StorageHeader):
    access: int = row(32, "1 is read and 2 is write, with wishes for a delegation above", hex=True)
    deny: int = decimal(32, "What others may not do", "nfs.open4.share_deny")
    client: int = row(64, "The client ID", identifies=Identifier(), hex=True, per_run=True)


@_header("nfs4_open_type", "NFSv4 OPEN type", size=4, repeats=True)
class NFS4OpenType(StorageHeader):
    creates: int = decimal(32, "1 if the file may be created", "nfs.open.opentype")


@_header("nfs4_create_mode", "NFSv4 OPEN creation mode", size=4, repeats=True)
class NFS4CreateMode(StorageHeader):
    mode: int = decimal(32, "0 unchecked, 1 guarded, 2 and 3 exclusive", "nfs.createmode4")


@_header("nfs4_claim", "NFSv4 OPEN claim", size=4, repeats=True)
class NFS4Claim(StorageHeader):
    type: int = decimal(32, "0 opens by name, and 4 by handle", "nfs.open.claim_type")


@_header("nfs4_delegation", "NFSv4 delegation", size=4, repeats=True)
class NFS4Delegation(StorageHeader):
    type: int = decimal(32, "0 and 3 are none, 1 read and 2 write", "nfs.open.delegation_type")


@_header("nfs4_create", "NFSv4 CREATE", size=4, repeats=True)
class NFS4Create(StorageHeader):
    type: int = row(32, "2 is a directory, and 5 a link")


@_header("nfs4_word", "NFSv4 argument", size=4, repeats=True)
class NFS4Word(StorageHeader):
    value: int = row(32, "A number or flags, by the operation")


def _format_message(rpc: RPC, following: Sequence[Header]) -> str:
    """Return the summary of an RPC message, such as `NFSv3 READ call xid=0x5 offset=0 count=4096`."""
    steps = ",".join(name_operation(each.opcode) for each in following if isinstance(each, NFS4Operation | NFS4Result))
    if following and isinstance(call := following[0], RPCCall):
        program = "NFS" if call.program in (NFS_PROGRAM, NFSACL_PROGRAM) else f"RPC program {call.program} "
        procedure = steps or name_procedure(call.program, call.program_version, call.procedure)
        name = f"{program}v{call.program_version} {procedure}"
    else:
        name = f"NFSv4 {steps}" if steps else "RPC"
    return f"{name} {'call' if rpc.type == CALL else 'reply'} xid={rpc.xid:#x} {join_summaries(following)}".rstrip()


RPC._format = _format_message

# By procedure or operation: the headers of its arguments, or of its result.
_Layouts = dict[str, tuple[type[Header], ...]]
_ATTRIBUTES = NFS4Bitmap, NFS4Opaque
_V3_CALLS: _Layouts = {
    "GETATTR SETATTR READLINK READDIR READDIRPLUS FSSTAT FSINFO PATHCONF": (NFSHandle,),
    "LOOKUP CREATE MKDIR SYMLINK MKNOD REMOVE RMDIR": (NFSHandle, NFSName),
    "ACCESS": (NFSHandle, NFSAccess),
    "READ COMMIT": (NFSHandle, NFS3Range),
    "WRITE": (NFSHandle, NFS3Range, NFS3Write),
    "RENAME": (NFSHandle, NFSName, NFSHandle, NFSName),
    "LINK": (NFSHandle, NFSHandle, NFSName),
}
_V4_CALLS: _Layouts = {
    "GETFH LOOKUPP PUTPUBFH PUTROOTFH READLINK RESTOREFH SAVEFH": (),
    "ACCESS": (NFSAccess,),
    "CLOSE": (NFS4OwnerSequence, NFS4StateID),
    "COMMIT": (NFS4Range,),
    "DELEGRETURN FREE_STATEID": (NFS4StateID,),
    "GETATTR": (NFS4Bitmap,),
    "LINK LOOKUP REMOVE SECINFO": (NFSName,),
    "PUTFH": (NFSHandle,),
    "READ READ_PLUS": (NFS4StateID, NFS4Range),
    "RECLAIM_COMPLETE SECINFO_NO_NAME": (NFS4Word,),
    "RENAME": (NFSName, NFSName),
    "SEQUENCE": (NFS4Sequence, NFS4Cache),
    "SETATTR": (NFS4StateID, *_ATTRIBUTES),
    "VERIFY NVERIFY": _ATTRIBUTES,
}
_V4_RESULTS: _Layouts = {
    "DELEGRETURN FREE_STATEID LOOKUP LOOKUPP NVERIFY PUTFH PUTPUBFH PUTROOTFH RECLAIM_COMPLETE": (),
    "RESTOREFH SAVEFH VERIFY": (),
    "ACCESS": (NFS4Word, NFSAccess),
    "CLOSE": (NFS4StateID,),
    "COMMIT": (NFS4Verifier,),
    "CREATE": (NFS4Change, NFS4Bitmap),
    "GETATTR": _ATTRIBUTES,
    "GETFH": (NFSHandle,),
    "LINK REMOVE": (NFS4Change,),
    "RENAME": (NFS4Change, NFS4Change),
    "SEQUENCE": (NFS4Sequence, NFS4SessionState),
    "SETATTR": (NFS4Bitmap,),
    "WRITE": (NFS4WriteResult, NFS4Verifier),
}

# The operations that can come first in a COMPOUND: those that need no file handle.
_FIRST_NAMES = """PUTFH PUTPUBFH PUTROOTFH RENEW SETCLIENTID SETCLIENTID_CONFIRM RELEASE_LOCKOWNER BIND_CONN_TO_SESSION
    EXCHANGE_ID CREATE_SESSION DESTROY_SESSION SEQUENCE DESTROY_CLIENTID"""
_FIRST_OPERATIONS = {OPERATIONS[name] for name in _FIRST_NAMES.split()}
_MAX_TAG, _MAX_RESULTS = 64, 1024


def _starts_compound_reply(data: bytes, start: int, end: int) -> bool:
    """Return whether a tag, a count and a first operation follow the status. No result of NFSv3 reads so."""
    at = start + 8 + -(-int.from_bytes(data[start + 4 : start + 8]) // 4) * 4
    if at + 12 > min(end, len(data)):
        return False
    count, opcode = struct.unpack_from(">II", data, at)
    return 0 < count <= _MAX_RESULTS and opcode in _FIRST_OPERATIONS


def _has_tag(data: bytes, start: int, _: int) -> bool:
    return 0 < int.from_bytes(data[start + 4 : start + 8]) <= _MAX_TAG


def _has_no_tag(data: bytes, start: int, _: int) -> bool:
    return not any(data[start + 4 : start + 8])


def _data_fits(data: bytes, start: int, end: int) -> bool:
    return start + 4 + int.from_bytes(data[start : start + 4]) <= end


def _bind_data(parent: type[Header], segment: str, following: type[Header]) -> None:
    """Declare the data of a READ or a WRITE. If the message has a segment for it, only its length is here."""
    bind(parent, NFS4DataLength, following, after={segment: 1})
    bind(parent, NFS4Data, following, evidence=[Heuristic(_data_fits, ahead=range(4), reads_payload_end=True)])
    bind(parent, NFS4DataLength)


def _bind_call(version: int, procedure: int, *chain: type[Header]) -> None:
    # With RPCSEC_GSS the arguments may be wrapped or encrypted.
    call = {"rpc_call.program": NFS_PROGRAM, "rpc_call.program_version": version, "rpc_call.procedure": procedure}
    bind(RPCVerifier, *chain, flavor=AUTH_NONE, after=call)


for _names, _chain in _V3_CALLS.items():
    for _name in _names.split():
        _bind_call(3, PROCEDURES[_name], *_chain)
_bind_call(4, 1, NFS4Call, NFS4Operation)

# Only a reply with a tag, which Linux never sends, has to be looked at afresh each time.
_IS_PLAIN_SUCCESS: dict[str, Any] = {"state": 0, "after": {"rpc_verifier.flavor": AUTH_NONE}}
# If the snap length cuts these bytes, the reply may be of either kind, and so stays payload.
_MIN_COMPOUND_REPLY = NFS4Reply._spec.size + 4 + NFS4Result._spec.size
_HAS_ROOM = [
    Heuristic(lambda _, start, end: end - start >= _MIN_COMPOUND_REPLY, reads_payload_end=True),
    Heuristic(lambda data, start, _: True, ahead=[_MIN_COMPOUND_REPLY - 1]),
]
for _tests in (
    [Heuristic(_has_no_tag, ahead=range(4, 8)), Heuristic(_starts_compound_reply, ahead=range(8, 16))],
    [
        Heuristic(_has_tag, ahead=range(4, 8)),
        Heuristic(lambda data, start, _: data[start + 8] >= ord(" "), ahead=[8]),
        Heuristic(_starts_compound_reply, ahead=None, reads_payload_end=True),
    ],
):
    bind(RPCAccepted, NFS4Reply, NFS4Result, evidence=[*_HAS_ROOM, *_tests], **_IS_PLAIN_SUCCESS)
bind(RPCAccepted, NFSReply, **_IS_PLAIN_SUCCESS)

for _parent, _layouts, _when in ((NFS4Operation, _V4_CALLS, {}), (NFS4Result, _V4_RESULTS, {"status": 0})):
    for _names, _chain in _layouts.items():
        for _name in _names.split():
            bind(_parent, *_chain, _parent, opcode=OPERATIONS[_name], **_when)  # type: ignore[arg-type]

# The operations whose layouts vary.
bind(NFS4Operation, NFS4StateID, NFS4Write, opcode=OPERATIONS["WRITE"])
_bind_data(NFS4Write, "rpcordma_read.follows", NFS4Operation)
bind(NFS4Result, NFS4ReadResult, opcode=OPERATIONS["READ"], status=0)
# A write chunk with no segment asks for the data inline.
_EMPTY_CHUNK = {"rpcordma_write_chunk.count": 0}
bind(NFS4ReadResult, NFS4Data, NFS4Result, after=_EMPTY_CHUNK)
_bind_data(NFS4ReadResult, "rpcordma_write_chunk.follows", NFS4Result)

bind(NFS4Operation, NFS4Create, opcode=OPERATIONS["CREATE"])
for _type, _chain in {2: (), 3: (NFS4Word,) * 2, 4: (NFS4Word,) * 2, 5: (NFS4Opaque,), 6: (), 7: ()}.items():
    bind(NFS4Create, *_chain, NFSName, *_ATTRIBUTES, NFS4Operation, type=_type)

bind(NFS4Operation, NFS4OwnerSequence, NFS4Open, NFS4Opaque, NFS4OpenType, opcode=OPERATIONS["OPEN"])
bind(NFS4OpenType, NFS4Claim, creates=0)
bind(NFS4OpenType, NFS4CreateMode, creates=1)
for _mode, _chain in enumerate((_ATTRIBUTES, _ATTRIBUTES, (NFS4Verifier,), (NFS4Verifier, *_ATTRIBUTES))):
    bind(NFS4CreateMode, *_chain, NFS4Claim, mode=_mode)
for _type, _chain in enumerate(((NFSName,), (NFS4Word,), (NFS4StateID, NFSName), (NFSName,), (), (NFS4StateID,), ())):
    bind(NFS4Claim, *_chain, NFS4Operation, type=_type)
bind(NFS4Result, NFS4StateID, NFS4Change, NFS4Word, NFS4Bitmap, NFS4Delegation, opcode=OPERATIONS["OPEN"], status=0)
bind(NFS4Delegation, NFS4Result, type=0)
# Its state ID, whether it is recalled, a limit for writing, and an access control entry.
_ACCESS_CONTROL_ENTRY = (*(NFS4Word,) * 3, NFS4Opaque)
bind(NFS4Delegation, NFS4StateID, NFS4Word, *_ACCESS_CONTROL_ENTRY, NFS4Result, type=1)
bind(NFS4Delegation, NFS4StateID, *(NFS4Word,) * 4, *_ACCESS_CONTROL_ENTRY, NFS4Result, type=2)
# Why there is none. Two reasons have a flag after them.
bind(NFS4Delegation, NFS4Word, NFS4Word, NFS4Result, type=3, peek={"value": range(1, 3)})
bind(NFS4Delegation, NFS4Word, NFS4Result, type=3)
