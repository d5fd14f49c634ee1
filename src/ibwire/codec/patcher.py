"""Repairs a decoded packet's checksums after bytes were changed in place. Several times faster than `editor`."""

from collections.abc import Callable

from ibwire.codec import editor
from ibwire.codec.checksums import ChecksumPlan, CrcPlan
from ibwire.codec.decoder import DecodedPacket

# Takes a checksum or CRC that was wrong and its error, and returns the error that it is to have.
AdjustError = Callable[[ChecksumPlan | CrcPlan, int], int]


def update_checksums(old: DecodedPacket, new: bytearray, adjust: AdjustError | None = None) -> bytes:
    """Return `new`, an edit of `old` that moved no byte, with each checksum and CRC as right or wrong as it was."""
    data, parts = bytes(old), old._dissect().extents.parts
    for plan in old._stack.check_plans:
        if isinstance(plan, CrcPlan):
            if (place := parts.get(plan.name)) and plan.start is not None:
                error = int.from_bytes(data[place], "little") ^ plan.compute(data, place.start)
                error = adjust(plan, error) if error and adjust else error
                new[place] = (plan.compute(new, place.start) ^ error).to_bytes(plan.crc.size, "little")
        elif plan.is_maintained(data):
            error = plan.residue(data)
            plan.write_with_residue(new, b"", adjust(plan, error) if error and adjust else error)
    return bytes(new)


def has_good_fcs(packet: DecodedPacket) -> bool:
    return editor.ends_in_good_fcs(packet._dissect(), packet.link)


def keep_fcs(old: DecodedPacket, new: bytes, start_of: Callable[[int], int], repair: Callable[[bytes], bytes]) -> bytes:
    """Return `new`, an edit of `old`, with each FCS good that was good in `old`. See `editor.restore_fcs`."""
    return editor.restore_fcs(old._dissect(), old.link, new, start_of, repair)
