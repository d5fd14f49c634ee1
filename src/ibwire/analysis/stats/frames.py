"""Reduces a table to the few columns that `stats` adds up, on any thread."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ibwire.analysis.arrays import NONE, Columns
from ibwire.analysis.links.events import WHOLE_LINK, PauseRequests, extract_pause_requests
from ibwire.analysis.stats.hosts import HostNumbers
from ibwire.codec.spec import BitRange, PlacedHeader
from ibwire.filters import Filter
from ibwire.headers import ECN
from ibwire.table.groups import Dissections
from ibwire.table.kinds import Kind, locate_field
from ibwire.table.selection import apply_filter
from ibwire.table.table import Table, get_frame_metadata, has_field
from ibwire.transport import opcodes
from ibwire.transport.records import locate_fields

# The bits of a frame's `flags`, by the column that counts them.
COUNTED = {"ecn_marked": 1, "cnps": 2, "naks": 4, "resent_packets": 8}
# In `priorities`: it is on an InfiniBand link, which has no pauses.
NATIVE = 1 << 14
# In `flags`: it is an RDMA packet that can carry payload, and no MAD.
IS_DATA = 16
_SYNDROME_FLAGS = np.array([COUNTED["naks"] * bool(each & opcodes.IS_NAK) for each in opcodes.SYNDROME_FLAGS], np.uint8)
_KEY_FIELDS = {"dscp": "dscp", "udp-port": "src_port"}
_NO_FRAMES: Columns = dict.fromkeys(("src", "dst", "key", "flags", "priorities"), np.zeros(0, np.uint8))


class Reduced(NamedTuple):
    """What `stats` needs of one table."""

    # For each frame that has the key: `time` since the first frame, `bytes` on the wire, the numbers of `src` and `dst`
    # or NONE, `flags`, a bit for each of its `priorities`, and its `key` unless that is its addresses.
    columns: Columns
    # Of all the table's frames, whatever the filter. `last_frame` is counted through its file.
    pauses: PauseRequests | None
    file: str
    last_frame: int
    # The frames that match the filter, and lack the key.
    keyless: int


def reduce_table(whole: Table, by: str, display_filter: Filter | None, hosts: HostNumbers) -> Reduced:
    first_ns, pauses = whole.first_ns or 0, None
    if whole.headers & {"pause", "pfc"}:
        pauses = (pauses := extract_pause_requests(whole))._replace(times=pauses.times - first_ns)
    table = apply_filter(whole, display_filter)
    size, batch = len(table), table.batch
    columns = _read_headers(table.dissections, by, hosts) if size else _NO_FRAMES.copy()
    is_resent = has_field(table, "rdma.retransmission")
    columns["flags"] = columns["flags"] | np.uint8(COUNTED["resent_packets"]) * is_resent
    columns |= {
        "bytes": batch.wire_lengths[table.selection],
        "time": get_frame_metadata(table, slice(None))[1] - first_ns,
    }
    if by == "connection" and (numbers := table.column("rdma.connection")):
        columns["key"] = np.where(numbers.present, numbers.values, NONE).astype(np.int32)
    if by != "total" and not (has_key := columns["src" if by in ("host", "pair") else "key"] != NONE).all():
        columns = {name: each[has_key] for name, each in columns.items()}
    last = batch.first_number + len(batch) - 1
    return Reduced(columns, pauses, table.file or "", last, size - len(columns["time"]))


def _flag_opcodes() -> NDArray[np.uint8]:
    is_cnp = np.asarray(opcodes.OPCODE_FLAGS) & opcodes.IS_CNP != 0
    return np.array(COUNTED["cnps"] * is_cnp | IS_DATA * np.asarray(opcodes.IS_DATA), np.uint8)


def _read_headers(frames: Dissections, by: str, hosts: HostNumbers) -> Columns:
    """Return the columns that do not depend on the tracker or on the time."""
    kinds, key = frames.kinds, _KEY_FIELDS.get(by, "")
    src, dst = hosts.number(frames, _choose_addresses)
    keys = np.full(len(frames), NONE, np.int32)
    if key:
        np.copyto(keys, frames.read(_locate, key), where=kinds.look_up(_has, key))
    flags = _flag_opcodes().take(frames.read(_locate, "opcode")) * kinds.look_up(_has_counted_opcode)
    flags |= _SYNDROME_FLAGS.take(frames.read(_locate, "syndrome"))
    is_marked = (frames.read(_locate, "ecn") == ECN.CE) | (frames.read(_locate, "fecn") == 1)
    flags |= np.uint8(COUNTED["ecn_marked"]) * is_marked
    priorities = kinds.look_up(_has_priority).astype(np.int16) << frames.read(_locate_priority)
    if (is_pfc := kinds.look_up(_has_header, "pfc")).any():
        np.copyto(priorities, frames.read(locate_field, "pfc.enable") & (1 << WHOLE_LINK) - 1, "unsafe", is_pfc)
    np.copyto(priorities, NATIVE, where=kinds.look_up(_has_header, "lrh", "flow_control"))
    return {"src": src, "dst": dst, "key": keys, "flags": flags, "priorities": priorities}


def _choose_addresses(kind: Kind) -> PlacedHeader | None:
    """Return the header whose addresses the listing shows."""
    return next((each for each in reversed(kind.stack.placed) if each.spec.ends), None)


def _locate(kind: Kind, name: str) -> BitRange | None:
    return locate_fields(kind.stack).get(name)


def _locate_priority(kind: Kind) -> BitRange | None:
    # A switch that trusts DSCP takes its top three bits.
    dscp = _locate(kind, "dscp")
    return _locate(kind, "priority") or (dscp._replace(shift=dscp.shift + 3, mask=dscp.mask >> 3) if dscp else None)


def _has(kind: Kind, name: str) -> bool:
    return name in locate_fields(kind.stack)


def _has_priority(kind: Kind) -> bool:
    return _locate_priority(kind) is not None


def _has_header(kind: Kind, *names: str) -> bool:
    return any(spec.name in names for spec in kind.stack.innermost)


def _has_counted_opcode(kind: Kind) -> bool:
    return _has(kind, "opcode") and not _has_header(kind, "mad")
