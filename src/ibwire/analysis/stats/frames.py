"""Reduces a table to the few columns that `stats` adds up, on any thread."""

import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ibwire.analysis.arrays import NONE, Columns
from ibwire.analysis.links.events import WHOLE_LINK, PauseRequests, extract_pause_requests
from ibwire.analysis.report import format_address
from ibwire.codec.forms import Unsigned
from ibwire.codec.spec import PlacedHeader
from ibwire.filters import Filter
from ibwire.headers import ECN
from ibwire.table.columns import Ints, factorize
from ibwire.table.groups import FrameGroup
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


class HostNumbers:
    """Numbers addresses as they are met, in any order."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._numbers: dict[tuple[str, bytes], int] = {}
        self._by_name: dict[str, int] = {}
        self._lock = threading.Lock()

    def number(self, group: FrameGroup, placed: PlacedHeader, name: str) -> Ints:
        """Return the number of each frame's address in one field."""
        frames, member = group.frames, placed.spec.fields[name]
        start, stop = placed.bits(member)[:2]
        firsts, which = factorize(len(frames), frames.words(start, stop))
        raws = np.ascontiguousarray(frames.octets(start, stop)[firsts]).view(f"V{stop - start}")[:, 0].tolist()
        with self._lock:
            for raw in (raw for raw in raws if (member.name, raw) not in self._numbers):
                text = format_address(int.from_bytes(raw) if isinstance(member.form, Unsigned) else member.value(raw))
                self._numbers[member.name, raw] = self._by_name.setdefault(text, len(self.names))
                self.names += [text] * (len(self._by_name) > len(self.names))
            return np.array([self._numbers[member.name, raw] for raw in raws], np.int32)[which]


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
    columns: Columns = {name: np.full(size, NONE, np.int32) for name in ("src", "dst", "key")}
    columns |= {"flags": COUNTED["resent_packets"] * has_field(table, "rdma.retransmission").view(np.uint8)}
    columns |= {"priorities": np.zeros(size, np.int16), "bytes": batch.wire_lengths[table.rows]}
    columns |= {"time": get_frame_metadata(table, np.arange(size))[1] - first_ns}
    for group in table.groups:
        for name, values in _read_group(group, by, hosts).items():
            if name == "flags":
                columns[name][group.rows] |= values
            else:
                columns[name][group.rows] = values
    if by == "connection" and (numbers := table.column("rdma.connection")):
        columns["key"] = np.where(numbers.present, numbers.values, NONE).astype(np.int32)
    if by != "total" and not (has_key := columns["src" if by in ("host", "pair") else "key"] != NONE).all():
        columns = {name: each[has_key] for name, each in columns.items()}
    last = batch.first_number + len(batch) - 1
    return Reduced(columns, pauses, table.file or "", last, size - len(columns["time"]))


def _flag_opcodes() -> NDArray[np.uint8]:
    is_cnp = np.asarray(opcodes.OPCODE_FLAGS) & opcodes.IS_CNP != 0
    return np.array(COUNTED["cnps"] * is_cnp | IS_DATA * np.asarray(opcodes.IS_DATA), np.uint8)


def _read_group(group: FrameGroup, by: str, hosts: HostNumbers) -> Columns:
    stack, frames, columns = group.stack, group.frames, Columns()
    # The addresses are those that the listing shows.
    if placed := next((each for each in reversed(stack.placed) if each.spec.ends), None):
        for name, member in zip(("src", "dst"), placed.spec.ends or (), strict=True):
            columns[name] = hosts.number(group, placed, member)
    key = {"dscp": "dscp", "udp-port": "src_port"}.get(by, "")
    wanted = {key, "opcode", "syndrome", "ecn", "fecn", "dscp", "priority"}
    own = {name: frames.read(bits) for name, bits in locate_fields(stack).items() if name in wanted}
    names = {spec.name for spec in stack.innermost}
    flags = (
        _flag_opcodes()[own["opcode"]] if "opcode" in own and "mad" not in names else np.zeros(len(frames), np.uint8)
    )
    if "syndrome" in own:
        flags |= _SYNDROME_FLAGS[own["syndrome"]]
    flags |= np.uint8(COUNTED["ecn_marked"]) * ((own.get("ecn", 0) == ECN.CE) | (own.get("fecn", 0) == 1))
    if key in own:
        columns["key"] = own[key]
    if "priority" in own or "dscp" in own:
        # A switch that trusts DSCP takes its top three bits.
        columns["priorities"] = np.int16(1) << (own["priority"] if "priority" in own else own["dscp"] >> 3)
    if "pfc" in names:
        columns["priorities"] = frames.read(stack.bits("pfc.enable")) & (1 << WHOLE_LINK) - 1
    if "lrh" in names or "flow_control" in names:
        columns["priorities"] = np.full(len(frames), NATIVE)
    return columns | {"flags": flags}
