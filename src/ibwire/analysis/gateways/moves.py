"""Finds the GIDs that moved to another port. A gateway may keep its LID when it moves, so four signs are used."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from ibwire.analysis.gateways.events import FrameInfo, GuidBlock, PathReply, Traffic, Trap
from ibwire.analysis.gateways.model import Move, MoveSign
from ibwire.values import GID, GUID

# Changes that are kept for each GID and sign.
_MAX_CHANGES = 16
# No packet takes this long from one tap to the next.
_MAX_TRANSIT_NS = 10**6


class _Change(NamedTuple):
    """A GID's old and new place, with the last frame that shows the old and the first that shows the new."""

    before: str
    after: str
    old: FrameInfo
    new: FrameInfo
    # Whether it counts as a move even if the GID is no known gateway's.
    is_certain: bool


class MoveTracker:
    """Keeps the LID and the port of each GID, and records each change."""

    def __init__(self) -> None:
        self.lids: dict[str, int] = {}
        self._paths: dict[str, dict[str, tuple[PathReply, FrameInfo]]] = defaultdict(dict)
        self._ports: dict[int, tuple[str, FrameInfo]] = {}
        self._port_guids: dict[str, int] = {}
        self._out_of_service: dict[str, FrameInfo] = {}
        # A GUID's changes are under the GUID, whose prefix GUIDInfo does not give.
        self._changes: dict[tuple[str | int, MoveSign], list[_Change]] = defaultdict(list)

    def _add_change(self, subject: str | int, sign: MoveSign, change: _Change) -> None:
        if len(changes := self._changes[subject, sign]) < _MAX_CHANGES:
            changes.append(change)

    def add_path(self, seen: FrameInfo, path: PathReply) -> None:
        replies = self._paths[path.gid]
        # A port with several LIDs may give each requester another, so the same requester's last answer counts for more.
        own = replies.pop(path.requester, None)
        last = own or next(reversed(replies.values()), None)
        if last and not last[0].lids & path.lids:
            before, after = (f"LID {min(each.lids)}" for each in (last[0], path))
            if own or not any(each.lids & path.lids for each, _ in replies.values()):
                self._add_change(path.gid, "lid", _Change(before, after, last[1], seen, bool(own)))
            replies.clear()
        replies[path.requester], self.lids[path.gid] = (path, seen), min(path.lids)

    def add_guids(self, seen: FrameInfo, block: GuidBlock) -> None:
        guids = block.guids
        if block.block == 0:
            # The first is the port's own GUID, which never moves.
            self._port_guids[block.port], guids = guids[0] or self._port_guids.get(block.port, 0), guids[1:]
        for guid in filter(None, guids):
            if (known := self._ports.get(guid)) and known[0] != block.port:
                self._add_change(guid, "guid_info", _Change(known[0], block.port, known[1], seen, True))
            self._ports[guid] = block.port, seen

    def add_trap(self, seen: FrameInfo, trap: Trap) -> None:
        if not trap.is_in_service:
            self._out_of_service.setdefault(trap.gid, seen)
        elif old := self._out_of_service.pop(trap.gid, None):
            self._add_change(trap.gid, "trap", _Change("out of service", "in service", old, seen, False))

    def add_traffic(self, gid: str, sent: Iterable[Traffic]) -> None:
        """Record a move wherever a GID's traffic ended on one capture interface before it began on another.

        `sent` is all that the GID's LID sent, with an item for each interface.
        """
        periods = sorted(sent)
        for at, new in enumerate(periods):
            if ended := [each for each in periods[:at] if each.last.frame < new.first.frame]:
                old = max(ended, key=lambda each: each.last)
                is_next_tap = old.first_psn == new.first_psn and new.first.time - old.last.time < _MAX_TRANSIT_NS
                if not is_next_tap:
                    before, after = (f"interface {each.first.interface}" for each in (old, new))
                    self._add_change(gid, "interface", _Change(before, after, old.last, new.first, False))

    def find_port(self, gid: str) -> str | None:
        """Return the name of the port whose GUIDInfo holds a GID, or else of its LID."""
        if known := self._ports.get(int(GID(gid).guid)):
            return known[0]
        return f"LID {self.lids[gid]}" if gid in self.lids else None

    def list_moves(self, gateways: Container[str], first_ns: int) -> Iterator[Move]:
        gids = {int(GID(gid).guid): gid for gid in self.lids}
        for (subject, sign), changes in self._changes.items():
            gid = subject if isinstance(subject, str) else gids.get(subject) or str(GID.from_guid(GUID(subject)))
            for before, after, old, new, is_certain in changes:
                if (is_certain or gid in gateways) and (
                    sign != "guid_info" or self._are_different_ports(before, after)
                ):
                    frames = old.frame, new.frame
                    yield Move(gid, sign, before, after, frames, new.time - first_ns, new.time - old.time)

    def _are_different_ports(self, one: str, other: str) -> bool:
        """Return whether two names are of different ports. A LID and a directed path may name the same one."""
        guids = self._port_guids.get(one), self._port_guids.get(other)
        return guids[0] != guids[1] if all(guids) else one.split()[0] == other.split()[0]
