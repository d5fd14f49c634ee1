"""Encodes decoded headers again: after an edit, or stacked into a new packet."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence, Set
from typing import Any

from ibwire.codec.checksums import FCS_SIZE, ChecksumPlan, CrcPlan, update_fcs
from ibwire.codec.encoder import encode_header, encode_values
from ibwire.codec.fields import Checksum, Field, Length, MessageLength, NextHeader, PadCount, TailSize, UsualValue
from ibwire.codec.graph import get_entry_edges
from ibwire.codec.spec import Spec, Values, infer_next_header_values
from ibwire.codec.stack import Dissection
from ibwire.errors import EncodeError


class Editor:
    """One edit of a decoded frame. Each length, checksum and CRC stays exactly as right or as wrong as it was."""

    def __init__(
        self, old: Dissection, old_values: Sequence[Values], values: Sequence[Values], derived: Sequence[Container[int]]
    ) -> None:
        """`derived` has, for each header, the indices of the computed fields that the user did not set."""
        self.old, self.old_values, self.values, self.derived = old, old_values, list(values), derived
        self.specs = [placed.spec for placed in old.stack.placed]
        self.errors: dict[int | str, int] = {}
        # A packet that ends before its CRCs has no place for a new pad or a new CRC.
        self.is_truncated = old.extents.stop is not None and old.extents.stop.layer not in old.stack.crcs

    def encode(self, link: str, payload: bytes, given: Mapping[str, Any], named: Set[str]) -> bytes:
        """Return the edited frame. `named` are the parts that the user set; one that `given` lacks is computed."""
        self.payload, self.given, self.named = payload, dict(given), named
        # The bytes added inside the header being resized.
        self.growth = len(payload) - len(self.old.get_part("payload"))
        for plan in self.old.stack.check_plans:
            if isinstance(plan, CrcPlan):
                self._keep_crc_error(plan)
            else:
                self._keep_checksum_error(plan)
        for position in reversed(range(len(self.specs))):
            self._update_lengths(position)
        if not named & {"payload", "pad"}:
            self.given.setdefault("pad", b"")  # or a short MAD would be filled
        data = encode_values(self.specs, self.values, payload, self.given, self.errors)
        return data if "trailer" in named else restore_fcs(self.old, link, data, self._find_start, self._encode_again)

    def _find_start(self, position: int) -> int:
        return sum(map(len, map(encode_header, self.specs[:position], self.values)))

    def _encode_again(self, data: bytes) -> bytes:
        """Encode the packet again, with the trailer that these bytes end in."""
        self.given["trailer"] = data[self.old.extents.rest - len(self.old.data) :]
        return encode_values(self.specs, self.values, self.payload, self.given, self.errors)

    def _keep_checksum_error(self, plan: ChecksumPlan) -> None:
        if plan.index in self.derived[plan.position] and plan.is_maintained(self.old.data):
            self.errors[plan.position] = plan.residue(self.old.data)

    def _keep_crc_error(self, plan: CrcPlan) -> None:
        found, expected = self.old.verify_crc(plan.crc) or (None, None)
        if plan.name in self.given or (plan.name in self.named and (found is not None or not self.is_truncated)):
            return
        if found is None or expected is None:
            self.given[plan.name] = b"" if found is None else found
        else:
            self.errors[plan.name] = found ^ expected

    def _update_lengths(self, position: int) -> None:
        """Grow the decoded length fields of one header by as much as what they count has grown."""
        spec, old, new = self.specs[position], self.old_values[position], self.values[position]
        if spec.crc and spec.crc.invariant and spec.crc.name in self.old.extents.parts:
            crc = self.given.get(spec.crc.name)
            self.growth += len(crc) - spec.crc.size if isinstance(crc, bytes) else 0
        own_growth = len(encode_header(spec, new)) - len(encode_header(spec, old)) if spec.tail and new != old else 0
        values = list(new)
        for member in spec.fields.values():
            index, is_derived = member.index, member.index in self.derived[position]
            match member.role:
                case PadCount(multiple):
                    values[index] = member.raw(self._update_pad(old[index], new[index], is_derived, multiple))
                case MessageLength() as role if is_derived and self.growth and role.is_whole(self.specs, self.values):
                    values[index] = member.raw(max(0, new[index] + self.growth))
                case Length(counts_header, unit) if is_derived:
                    growth = self.growth + own_growth * counts_header
                    values[index] = member.raw(old[index] + _convert_to_units(member, growth, unit))
        self.growth += own_growth
        self.values[position] = tuple(values)

    def _update_pad(self, old_count: int, count: int | None, is_derived: bool, multiple: int) -> int | None:
        """Choose the pad, and return its count. A count that the user set changes nothing but itself."""
        pad, old_pad = self.given.get("pad"), self.old.get_part("pad")
        if not isinstance(pad, bytes):
            pad = old_pad
            if (count is None or "pad" in self.named) and not self.is_truncated:
                pad = bytes(-len(self.payload) % multiple)
            elif self.growth % multiple and not self.is_truncated:
                pad = bytes((len(pad) - self.growth) % multiple)
        self.given["pad"] = pad
        added = len(pad) - len(old_pad)
        self.growth += added
        return (old_count + added) % multiple if is_derived else count


def _convert_to_units(member: Field, size: int, unit: int) -> int:
    if size % unit:
        raise EncodeError(f"{member.name} counts in words of {unit} bytes, so it cannot change by {size} bytes")
    return size // unit


def may_have_fcs(link: str) -> bool:
    return any(edge.chain[0].has_fcs for edge in get_entry_edges(link))


def ends_in_good_fcs(frame: Dissection, link: str) -> bool:
    has_room = len(frame.data) - frame.extents.rest >= FCS_SIZE
    return has_room and may_have_fcs(link) and update_fcs(frame.data) == frame.data


def restore_fcs(
    old: Dissection, link: str, new: bytes, start_of: Callable[[int], int], repair: Callable[[bytes], bytes]
) -> bytes:
    """Return `new`, an edit of `old`, with each FCS good that was good in `old`, tunnelled or not.

    `start_of` gives the offset of the header at a position. `repair` updates the checksums that cover an inner FCS.
    """
    for position, bytes_after in _find_inner_frames_with_fcs(old):
        start, end = start_of(position), len(new) - bytes_after
        new = repair(new[:start] + update_fcs(new[start:end]) + new[end:])
    return update_fcs(new) if ends_in_good_fcs(old, link) else new


def _find_inner_frames_with_fcs(outer: Dissection) -> Iterator[tuple[int, int]]:
    """Yield the tunnelled frames that end in a good FCS, innermost first.

    Each is the position of its header in the packet, and the number of bytes after its FCS.
    """
    data, stack = outer.data, outer.stack
    for position in reversed(range(1, len(stack.placed))):
        placed = stack.placed[position]
        if placed.spec.has_fcs:
            end = min(
                (bound.end(data) for bound in stack.length_fields if bound.floor <= placed.start), default=len(data)
            )
            frame = data[placed.start : end]
            if outer.extents.rest + FCS_SIZE <= end <= len(data) and update_fcs(frame) == frame:
                yield position, len(data) - end


def find_stale_fields(specs: Sequence[Spec], values: Sequence[Values], position: int, derived: Set[int]) -> list[str]:
    """Return the `derived` fields of the header at `position` that must be computed again in this new packet."""
    members = (member for member in specs[position].fields.values() if member.index in derived)
    return [member.attribute for member in members if _is_stale(member, specs, values, position)]


def _is_stale(member: Field, specs: Sequence[Spec], values: Sequence[Values], position: int) -> bool:
    value = values[position][member.index]
    match member.role:
        case TailSize() | UsualValue():
            return False  # neither depends on the other headers
        case NextHeader() if position + 1 == len(specs):
            return False  # nothing else says what the payload is
        case NextHeader():
            edges = specs[position].edges_to(specs[position + 1])
            if all(edge.when.get(member.attribute, value) != value for edge in edges):
                return True
            # It may select a header further on, as a MAD's attribute ID does.
            inferred = infer_next_header_values(specs)[position].get(member.attribute)
            return inferred not in (None, value) and not any(member.attribute in edge.when for edge in edges)
        case MessageLength() as role:
            return role.is_whole(specs, values)
        case Checksum(optional=True):
            return bool(value)
    return True
