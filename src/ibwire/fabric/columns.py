"""Reading the MADs of a whole table at once."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat
from operator import call

import numpy as np

from ibwire import bulk
from ibwire.capture.links import UNKNOWN
from ibwire.codec.compiler import compile_unpacker
from ibwire.codec.registry import CRCS
from ibwire.codec.spec import PlacedHeader
from ibwire.fabric.mads import Addressing, MadKind, MadType, Skip
from ibwire.headers import MAD, SA, ManagementClass, Method, RMPPType
from ibwire.headers.management.attributes import MAD_CLASSES
from ibwire.headers.management.codes import RESPONSE_BIT, SMP_CLASSES
from ibwire.headers.management.common import MAX_HOPS, RMPP_ACTIVE
from ibwire.headers.management.summary import explain_status, format_attribute
from ibwire.table.columns import Array, Bools, Ints, Rows, factorize
from ibwire.table.frame_bytes import gather_bytes
from ibwire.table.kinds import Kind, locate_field
from ibwire.table.table import Table, get_integers, has_field, map_to_integers

_CLASSES = (*SMP_CLASSES, ManagementClass.ADMINISTRATION, ManagementClass.PERFORMANCE)
_KINDS: dict[int, MadKind] = {
    Method.GET: "get",
    Method.GET_TABLE: "get",
    Method.SET: "set",
    Method.GET_RESP: "reply",
    Method.GET_TABLE_RESP: "reply",
    Method.TRAP: "trap",
}
_ATTRIBUTES = {
    cls._spec
    for each in (ManagementClass.SUBNET, ManagementClass.PERFORMANCE)
    for cls in MAD_CLASSES[each].attributes.values()
}
_UP_TO_MAD = ("lrh", "grh", "bth", "deth", "mad")
_AFTER_PAYLOAD = ("pad", *CRCS)
# The upper half of a transaction ID is the kernel's, and software may see it only in the reply.
_TID_LOW_32_BITS = 0xFFFF_FFFF


@dataclass(eq=False)
class MadColumns:
    """Frames that have a MAD, or may have. An array with the name of a field of `Mad` holds that field."""

    file: Array
    number: Ints
    time_ns: Ints
    skip: Ints
    is_trap: Bools
    is_from_node: Bools
    is_icrc_good: Bools
    is_icrc_bad: Bools
    # Bad, and all zeros.
    is_icrc_zero: Bools
    type: Array
    addressing: Array
    transaction: Array
    attribute: Array
    port: Ints
    block: Ints
    record: Array

    def __len__(self) -> int:
        return len(self.number)

    def take(self, rows: Rows) -> "MadColumns":
        return MadColumns(**{name: column[rows] for name, column in vars(self).items()})

    def join(self, later: "MadColumns") -> "MadColumns":
        return MadColumns(**{name: np.concatenate([each, getattr(later, name)]) for name, each in vars(self).items()})


def select_mads(table: Table) -> Table:
    """Return the frames that have a MAD, or that cannot be read far enough to tell."""
    keep = has_field(table, "mad") | _is_one_of(table, "frame.link", [UNKNOWN])
    if (is_native := _is_one_of(table, "frame.link", ["infiniband"]) & ~keep).any():
        keep |= is_native & _is_one_of(table, "stop.limit", ["snaplen"]) & _is_one_of(table, "stop.layer", _UP_TO_MAD)
    return table.where(keep)


def read_mads(table: Table) -> MadColumns:
    """Return the columns of a table that `select_mads` gave, which must not be empty."""
    method, management_class, attribute_id, status = (
        get_integers(table, f"mad.{name}") for name in ("method", "management_class", "attribute_id", "status")
    )
    is_native, is_trap = has_field(table, "mad") & has_field(table, "lrh"), method == Method.TRAP
    is_from_node = is_trap | (method & RESPONSE_BIT != 0)
    is_directed = (management_class == ManagementClass.SUBNET_DIRECTED) & ~is_trap
    is_wanted = is_native & np.isin(management_class, _CLASSES) & np.isin(method, list(_KINDS))
    skip = _find_skips(table, is_wanted, is_directed)
    is_used = skip == Skip.NONE
    is_icrc_bad = is_native & _is_one_of(table, "icrc.status", ["bad"])
    addressing, transaction = _read_addressing(table, is_from_node, is_directed & is_used)
    has_value = is_used & (status == 0) & (method != Method.GET) & (method != Method.GET_TABLE)
    port, block = _read_ports_and_blocks(table)
    # A trap's details and the SA's records vary in kind and number, so these are decoded as packets.
    record = np.full(len(table), None)
    for at in np.flatnonzero(is_used & (is_trap | is_from_node & has_field(table, "sa"))).tolist():
        record[at] = table.batch.record(int(table.rows[at]))
    return MadColumns(
        file=np.array([table.file or ""], object).repeat(len(table)),
        number=get_integers(table, "frame.number"),
        time_ns=get_integers(table, "frame.time_ns"),
        skip=skip,
        is_trap=is_trap,
        is_from_node=is_from_node,
        is_icrc_good=is_native & _is_one_of(table, "icrc.status", ["good"]),
        is_icrc_bad=is_icrc_bad,
        is_icrc_zero=is_icrc_bad & (get_integers(table, "icrc.value") == 0),
        type=_map_distinct(_make_type, *(each * is_used for each in (management_class, method, status, attribute_id))),
        addressing=addressing,
        transaction=transaction,
        attribute=_read_attributes(table, has_value & (is_trap == has_field(table, "notice"))),
        port=port,
        block=block,
        record=record,
    )


def _is_one_of(table: Table, name: str, values: Collection[str]) -> Bools:
    return map_to_integers(table, name, values.__contains__).astype(bool)


def _map_distinct(make: Callable[..., object], *columns: Ints) -> Array:
    """Return `make(*row)` for each row of the columns. It is called once for all the rows that are equal."""
    firsts, which = factorize(len(columns[0]), columns)
    results: Array = np.fromiter(map(make, *(each[firsts].tolist() for each in columns)), object)[which]
    return results


def _number_rows(octets: Ints) -> tuple[Ints, Ints]:
    """Number the distinct rows of a matrix of bytes. Return the first row of each number, and each row's number."""
    return bulk.number_rows(np.pad(octets, ((0, 0), (0, -octets.shape[1] % 8))).view(np.uint64))


def _find_skips(table: Table, is_wanted: Bools, is_directed: Bools) -> Ints:
    """Return each frame's `Skip`: the first reason that holds."""
    is_cut = _is_one_of(table, "stop.limit", ["snaplen"])
    is_rmpp = get_integers(table, "rmpp.flags") & RMPP_ACTIVE != 0
    reasons = {
        Skip.UNKNOWN_LINK: _is_one_of(table, "frame.link", [UNKNOWN]),
        Skip.MISSING: ~has_field(table, "mad"),
        Skip.OTHER: ~is_wanted,
        Skip.PARTIAL: is_cut & ~_is_one_of(table, "stop.layer", _AFTER_PAYLOAD),
        Skip.SHORT: ~is_cut & has_field(table, "stop.limit"),
        Skip.BAD_PATH: is_directed & (get_integers(table, "mad.hop_count") > MAX_HOPS),
        Skip.RMPP_CONTROL: is_rmpp & (get_integers(table, "rmpp.type") > RMPPType.DATA),
    }
    return np.select(list(reasons.values()), list(reasons), Skip.NONE).astype(np.uint8)


@lru_cache(maxsize=1024)
def _make_type(management_class: int, method: int, status: int, attribute_id: int) -> MadType | None:
    if not (kind := _KINDS.get(method)):
        return None
    header = MAD(management_class=management_class, status=status, attribute_id=attribute_id)
    return MadType(
        kind=kind,
        is_smp=management_class in SMP_CLASSES,
        is_sa=management_class == ManagementClass.ADMINISTRATION,
        attribute_name=format_attribute(header),
        error=explain_status(header) if status else "",
    )


def _read_addressing(table: Table, is_from_node: Bools, is_directed: Bools) -> tuple[Array, Array]:
    """Return each MAD's `Addressing`, and the bytes that identify its transaction."""
    slid, dlid = get_integers(table, "lrh.slid"), get_integers(table, "lrh.dlid")
    node, sender = np.where(is_from_node, slid, dlid), np.where(is_from_node, dlid, slid)
    count, *directed = (
        get_integers(table, name) * is_directed
        for name in ("mad.hop_count", "mad.hop_pointer", "directed_smp.slid", "directed_smp.dlid")
    )
    returned = count * is_from_node
    hops, in_ports = _read_paths(table, "initial_path", count), _read_paths(table, "return_path", returned)
    numbers = node, sender, is_directed, *directed
    octets = np.hstack([np.column_stack([*numbers, count, returned]).astype(np.uint16).view(np.uint8), hops, in_ports])
    firsts, which = _number_rows(octets)
    paths = _cut_rows(hops[firsts], count[firsts]), _cut_rows(in_ports[firsts], returned[firsts])
    distinct = map(Addressing, *(each[firsts].tolist() for each in numbers), *paths)

    # A query and its reply have these in common, and their path or else their LIDs.
    shared = [
        get_integers(table, "mad.transaction_id") & _TID_LOW_32_BITS,
        get_integers(table, "mad.management_class") << 24 | get_integers(table, "mad.attribute_id") << 8 | count,
        np.where(is_directed, 0, node << 16 | sender),
    ]
    keys = np.hstack([np.stack(shared, axis=1).astype(">u4").view(np.uint8), hops])
    # Strings drop their last zeros, so a key does not depend on the table's longest path.
    return np.fromiter(distinct, object)[which], keys.view(f"S{keys.shape[1]}")[:, 0]


def _read_paths(table: Table, name: str, counts: Ints) -> Ints:
    """Return a matrix with entries 1 to `counts` of a field of `DirectedPath` in each row, and then zeros."""
    frames, paths = table.dissections, np.zeros((len(table), counts.max()), np.uint8)
    if len(rows := np.flatnonzero(counts)):
        starts = frames.frames.starts + frames.kinds.look_up(_locate_path, name) + 1
        paths[rows] = gather_bytes(table.batch, starts[rows], paths.shape[1])
        paths *= np.arange(paths.shape[1]) < counts[:, None]
    return paths


def _locate_path(kind: Kind, name: str) -> int:
    return bits.start if (bits := locate_field(kind, f"directed_path.{name}")) else 0


def _cut_rows(matrix: Ints, sizes: Ints) -> list[bytes]:
    data, width = matrix.tobytes(), matrix.shape[1]
    return [data[row * width : row * width + size] for row, size in enumerate(sizes.tolist())]


def _read_attributes(table: Table, is_wanted: Bools) -> Array:
    """Return each wanted SMP or performance attribute as a header, or else None. Equal ones are unpacked once."""
    attributes, kinds = np.full(len(table), None), table.dissections.kinds
    placed = [_find_attribute(kind) for kind in kinds.distinct]
    starts, sizes = np.array([(each.start, each.spec.size) if each else (0, 0) for each in placed]).T
    if len(rows := np.flatnonzero(is_wanted & (sizes > 0)[kinds.which])):
        which = kinds.which[rows]
        width = int(sizes[which].max())
        octets = gather_bytes(table.batch, table.dissections.frames.starts[rows] + starts[which], width)
        firsts, numbers = _number_rows(np.hstack([which.astype(np.uint64)[:, None].view(np.uint8), octets]))
        unpackers = np.array([each and compile_unpacker(each.spec) for each in placed], object)[which[firsts]]
        headers = map(call, unpackers, repeat(octets[firsts].tobytes()), range(0, len(firsts) * width, width))
        attributes[rows] = np.fromiter(headers, object)[numbers]
    return attributes


def _find_attribute(kind: Kind) -> PlacedHeader | None:
    if SA._spec in kind.stack.innermost:
        return None
    return next((each for each in kind.stack.placed if each.spec in _ATTRIBUTES), None)


def _read_ports_and_blocks(table: Table) -> tuple[Ints, Ints]:
    """Return the port and the block number that each SMP or performance attribute describes, or else 0."""
    modifier = get_integers(table, "mad.attribute_modifier")
    is_port_info = has_field(table, "port_info") | has_field(table, "mellanox_port_info")
    is_p_key_table = has_field(table, "p_key_table")
    selected = get_integers(table, "port_counters.port") | get_integers(table, "port_counters_extended.port")
    port = np.select([is_port_info, is_p_key_table], [modifier & 0xFF, modifier >> 16], selected)
    block = np.select([has_field(table, "linear_forwarding"), is_p_key_table], [modifier, modifier & 0xFFFF])
    return port, block
