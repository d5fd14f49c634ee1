"""The verdict on each checksum and CRC of some packets, the outer ones of a tunnel included."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ibwire.analysis.diff.packets import ABSENT, Place, fill_absent
from ibwire.codec.checksums import ChecksumPlan, CrcPlan, Verdict
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.spec import BitRange
from ibwire.codec.stack import Stack
from ibwire.table.checksums import verify_checksums, verify_crcs
from ibwire.table.columns import Array
from ibwire.table.groups import Dissections
from ibwire.table.kinds import Kind

_Check = ChecksumPlan | CrcPlan


class Verdicts(NamedTuple):
    """One checksum or CRC of each packet: its status as an index into `STATUSES`, and its value; or `ABSENT`."""

    status: Array
    value: Array


@lru_cache(maxsize=4096)
def place_checks(stack: Stack) -> dict[Place, _Check]:
    """Return the plan of each checksum, and then of each CRC, by name and depth."""
    plans: dict[Place, _Check] = {}
    for at, plan in enumerate(stack.checksum_plans, 1):
        depth = [inner.name for inner in stack.checksum_plans[at:]].count(plan.name)
        plans[tuple(stack.placed[plan.position].spec.fields.values())[plan.index].name, depth] = plan
    return plans | {(name, 0): plan for name, plan in stack.crcs.items()}


def verify_packet(packet: DecodedPacket, place: Place) -> Verdict | None:
    """Return the verdict on one checksum or CRC of a packet."""
    plan = place_checks(packet._stack)[place]
    return plan.verdict(bytes(packet)) if isinstance(plan, ChecksumPlan) else packet._crc(plan.crc)


def verify_frames(frames: Dissections) -> dict[Place, Verdicts]:
    """Return the verdicts on each checksum and CRC that any of the frames has."""
    found = {}
    for place, plan in frames.kinds.derive(_merge_checks, _list_checks).items():
        if isinstance(plan, ChecksumPlan):
            status = verify_checksums(frames, _get_checksum_plan, place)
            found[place] = Verdicts(fill_absent(status), frames.read(_locate_checksum, place).astype(np.int64))
        elif crcs := verify_crcs(frames, plan.crc):
            # That of a truncated header is unchecked, and is not compared.
            statuses = np.where(frames.kinds.look_up(_has_check, place), fill_absent(crcs.status), ABSENT)
            found[place] = Verdicts(statuses, fill_absent(crcs.value))
    return found


def _list_checks(kind: Kind) -> dict[Place, _Check]:
    return place_checks(kind.stack)


def _merge_checks(by_kind: list[dict[Place, _Check]]) -> dict[Place, _Check]:
    return {place: plan for checks in by_kind for place, plan in checks.items()}


def _has_check(kind: Kind, place: Place) -> bool:
    return place in place_checks(kind.stack)


def _get_checksum_plan(kind: Kind, place: Place) -> ChecksumPlan | None:
    plan = place_checks(kind.stack).get(place)
    return plan if isinstance(plan, ChecksumPlan) else None


def _locate_checksum(kind: Kind, place: Place) -> BitRange | None:
    plan = _get_checksum_plan(kind, place)
    return BitRange(plan.at, plan.at + 2, 0, 0xFFFF) if plan else None
