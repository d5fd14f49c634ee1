"""Reading the MADs of a whole table at once, as the rows that `mads` and `matcher` take."""

from collections.abc import Callable, Collection, Iterator
from functools import lru_cache, partial
from itertools import repeat
from typing import Any, TypeVar

import numpy as np

from ibwire.capture.links import UNKNOWN
from ibwire.codec.registry import CRCS
from ibwire.fabric.mads import Addressing, Defect, IcrcStatus, Mad, MadKind, MadType
from ibwire.fabric.model import FrameRef
from ibwire.headers import MAD, DirectedPath, ManagementClass, Method, Notice, RMPPType
from ibwire.headers.management.attributes import MAD_CLASSES
from ibwire.headers.management.codes import RESPONSE_BIT, SMP_CLASSES
from ibwire.headers.management.common import MAX_HOPS, RMPP_ACTIVE
from ibwire.headers.management.summary import explain_status, format_attribute
from ibwire.table.columns import Array, Bools, Ints, factorize
from ibwire.table.table import Table, get_integers, has_field, map_to_integers

T = TypeVar("T")

_CLASSES = {*SMP_CLASSES, ManagementClass.ADMINISTRATION, ManagementClass.PERFORMANCE}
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


def select_mads(table: Table) -> Table:
    """Return the frames that have a MAD, or that cannot be read far enough to tell."""
    keep = has_field(table, "mad") | _is_one_of(table, "frame.link", [UNKNOWN])
    if (is_native := _is_one_of(table, "frame.link", ["infiniband"]) & ~keep).any():
        keep |= is_native & _is_one_of(table, "stop.limit", ["snaplen"]) & _is_one_of(table, "stop.layer", _UP_TO_MAD)
    return table.where(keep)


def read_mads(table: Table) -> Iterator[Mad]:
    """Return a row for each frame of a table that `select_mads` gave."""
    if not len(table):
        return iter(())
    method, management_class, attribute_id, status = (
        get_integers(table, f"mad.{name}") for name in ("method", "management_class", "attribute_id", "status")
    )
    is_trap = method == Method.TRAP
    is_from_node = is_trap | (method & RESPONSE_BIT != 0)
    is_directed = (management_class == ManagementClass.SUBNET_DIRECTED) & ~is_trap
    is_bad_path = is_directed & (get_integers(table, "mad.hop_count") > MAX_HOPS)
    is_rmpp_control = (get_integers(table, "rmpp.flags") & RMPP_ACTIVE != 0) & (
        get_integers(table, "rmpp.type") > RMPPType.DATA
    )
    is_native = has_field(table, "mad") & has_field(table, "lrh")
    header = management_class, method, status, attribute_id, is_from_node, is_native, is_rmpp_control
    types = _map_distinct(_make_type, *header, _check_icrcs(table) * is_native, _find_defects(table, is_bad_path))
    addressings, ends = _read_addressings(table, is_from_node, is_directed & ~is_bad_path)
    transaction_ids = get_integers(table, "mad.transaction_id") & _TID_LOW_32_BITS
    transactions = zip(
        transaction_ids.tolist(), (management_class << 16 | attribute_id).tolist(), ends.tolist(), strict=True
    )
    # A trap's details and the SA's records vary in kind and number, so these are decoded as packets.
    records = np.full(len(table), None)
    for at in np.flatnonzero(is_native & (is_trap | is_from_node & has_field(table, "sa"))).tolist():
        records[at] = table.batch.record(int(table.rows[at]))
    columns = (
        _make_tuples(FrameRef, repeat(table.file or ""), get_integers(table, "frame.number").tolist()),
        get_integers(table, "frame.time_ns").tolist(),
        types.tolist(),
        addressings.tolist(),
        transactions,
        *(each.tolist() for each in _read_attributes(table, method != Method.GET)),
        records.tolist(),
    )
    return _make_tuples(Mad, *columns)


def _make_tuples(cls: type[T], *columns: Any) -> Iterator[T]:
    """Return a named tuple for each row, without a call of its constructor, which is Python code."""
    return map(partial(tuple.__new__, cls), zip(*columns, strict=False))  # type: ignore[arg-type]


def _is_one_of(table: Table, name: str, values: Collection[str]) -> Bools:
    return map_to_integers(table, name, values.__contains__).astype(bool)


def _map_distinct(make: Callable[..., object], *columns: Array) -> Array:
    """Return `make(*row)` for each row of the columns. It is called once for all the rows that are equal."""
    firsts, which = factorize(len(columns[0]), (each.astype(np.int64) for each in columns))
    results: Array = np.fromiter(map(make, *(each[firsts].tolist() for each in columns)), object)[which]
    return results


def _check_icrcs(table: Table) -> Ints:
    """Return each frame's `IcrcStatus`."""
    is_good, is_bad = (_is_one_of(table, "icrc.status", [status]) for status in ("good", "bad"))
    is_zero = is_bad & (get_integers(table, "icrc.value") == 0)
    return np.select([is_good, is_zero, is_bad], [IcrcStatus.GOOD, IcrcStatus.ZERO, IcrcStatus.BAD])


def _find_defects(table: Table, is_bad_path: Bools) -> Ints:
    """Return each frame's `Defect`."""
    is_cut = _is_one_of(table, "stop.limit", ["snaplen"])
    defects = {
        Defect.UNKNOWN_LINK: _is_one_of(table, "frame.link", [UNKNOWN]),
        Defect.MISSING: ~has_field(table, "mad"),
        Defect.PARTIAL: is_cut & ~_is_one_of(table, "stop.layer", _AFTER_PAYLOAD),
        Defect.SHORT: ~is_cut & has_field(table, "stop.limit"),
        Defect.BAD_PATH: is_bad_path,
    }
    return np.select(list(defects.values()), list(defects))


@lru_cache(maxsize=1024)
def _make_type(
    management_class: int,
    method: int,
    status: int,
    attribute_id: int,
    is_from_node: bool,
    is_native: bool,
    is_rmpp_control: bool,
    icrc: int,
    defect: int,
) -> MadType:
    header = MAD(management_class=management_class, status=status, attribute_id=attribute_id)
    kind = _KINDS.get(method) if is_native and management_class in _CLASSES else None
    is_sa = management_class == ManagementClass.ADMINISTRATION
    cls = None
    if kind and kind != "get" and not (is_sa or status):
        cls = MAD_CLASSES[management_class].attributes.get(attribute_id)
    return MadType(
        kind=kind,
        is_from_node=is_from_node,
        is_smp=management_class in SMP_CLASSES,
        is_sa=is_sa,
        is_rmpp_control=is_rmpp_control,
        attribute_name=format_attribute(header),
        attribute=cls if (kind == "trap") == (cls is Notice) else None,
        error=explain_status(header) if status else "",
        icrc=IcrcStatus(icrc),
        defect=Defect(defect),
    )


def _read_addressings(table: Table, is_from_node: Bools, is_directed: Bools) -> tuple[Array, Array]:
    """Return each MAD's `Addressing`, and the path or the LIDs that a query has in common with its reply."""
    slid, dlid = get_integers(table, "lrh.slid"), get_integers(table, "lrh.dlid")
    node, sender = np.where(is_from_node, slid, dlid), np.where(is_from_node, dlid, slid)
    count, *directed = (
        get_integers(table, name) * is_directed
        for name in ("mad.hop_count", "mad.hop_pointer", "directed_smp.slid", "directed_smp.dlid")
    )
    hops = _read_paths(table, "initial_path", count)
    in_ports = _read_paths(table, "return_path", count * is_from_node)
    numbers = node, sender, is_directed, *directed
    firsts, which = factorize(
        len(table), [*(each.astype(np.int64) for each in (*numbers, is_from_node, count)), *hops.T, *in_ports.T]
    )
    paths = _cut_rows(hops[firsts], count[firsts]), _cut_rows(in_ports[firsts], (count * is_from_node)[firsts])
    distinct = list(map(Addressing, *(each[firsts].tolist() for each in numbers), *paths))
    ends = (each.hops if each.is_directed else (each.node_lid, each.sender_lid) for each in distinct)
    return np.fromiter(distinct, object)[which], np.fromiter(ends, object)[which]


def _read_paths(table: Table, name: str, counts: Ints) -> Ints:
    """Return a matrix with entries 1 to `counts` of a field of `DirectedPath` in each row, and then zeros."""
    paths = np.zeros((len(table), counts.max()), np.uint8)
    for group in table.groups:
        if DirectedPath._spec in group.stack.innermost:
            first = group.stack.bits(f"directed_path.{name}").start + 1
            paths[group.rows] = group.frames.octets(first, first + paths.shape[1])
    paths *= np.arange(paths.shape[1]) < counts[:, None]
    return paths


def _cut_rows(matrix: Ints, sizes: Ints) -> list[bytes]:
    data, width = matrix.tobytes(), matrix.shape[1]
    return [data[row * width : row * width + size] for row, size in enumerate(sizes.tolist())]


def _read_attributes(table: Table, is_wanted: Bools) -> tuple[Array, Ints, Ints]:
    """Return the bytes of each wanted SMP or performance attribute, and the port and the block that it describes."""
    data, rows = np.full(len(table), b"", object), np.arange(len(table))
    for group in table.groups:
        if placed := next((each for each in group.stack.placed if each.spec in _ATTRIBUTES), None):
            keep = is_wanted[group.rows]
            octets = np.ascontiguousarray(group.frames.octets(placed.start, placed.stop)[keep])
            data[rows[group.rows][keep]] = octets.view(f"V{octets.shape[1]}")[:, 0]
    modifier = get_integers(table, "mad.attribute_modifier")
    is_port_info = has_field(table, "port_info") | has_field(table, "mellanox_port_info")
    is_p_key_table = has_field(table, "p_key_table")
    selected = get_integers(table, "port_counters.port") | get_integers(table, "port_counters_extended.port")
    port = np.select([is_port_info, is_p_key_table], [modifier & 0xFF, modifier >> 16], selected)
    block = np.select([has_field(table, "linear_forwarding"), is_p_key_table], [modifier, modifier & 0xFFFF])
    return data, port, block
