"""What each end of a link announces about lossless Ethernet, and whether the two agree."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ibwire.analysis.links.wording import and_others
from ibwire.codec.decoder import DecodedPacket
from ibwire.findings import Diagnosis
from ibwire.headers.flow_control import enabled
from ibwire.headers.lldp import DCBX_TLVS
from ibwire.table.accessors import has, stamps
from ibwire.table.table import Table

MOST_ANNOUNCERS = 4096
_TLVS = {cls._spec.name for cls in DCBX_TLVS}
_ETHERTYPE, _UDP, _EITHER, _DSCP = 1, 3, 4, 5
_SELECTORS = {_ETHERTYPE: "ethertype", 2: "tcp", _UDP: "udp", _EITHER: "port", _DSCP: "dscp"}
# RoCE v2, then v1.
_ROCE = (("udp", 4791), ("port", 4791), ("ethertype", 0x8915))
# A willing port has had its chance after this many announcements, or this long.
_CHANCES, _PATIENCE_NS = 3, 5 * 10**9


@dataclass(frozen=True)
class ETS:
    # By priority; the rest are by class.
    traffic_classes: tuple[int, ...]
    bandwidth: tuple[int, ...]
    algorithms: tuple[int, ...]


@dataclass(frozen=True)
class Application:
    # What `protocol` is: "ethertype", "tcp", "udp", "port" (either) or "dscp".
    selector: str
    protocol: int
    priority: int


@dataclass(frozen=True)
class DCBX:
    """The last that a sender announced. What it left out is None."""

    sender: str
    port: int
    # The first frame that said so.
    frame: int
    file: str | None = field(default=None, kw_only=True, compare=False)
    pfc: tuple[int, ...] | None
    willing: bool | None
    ets: ETS | None
    ets_willing: bool | None
    ets_recommended: ETS | None
    applications: tuple[Application, ...]

    @property
    def dscp_priorities(self) -> dict[int, int]:
        return {each.protocol: each.priority for each in self.applications if each.selector == "dscp"}

    @property
    def roce_priority(self) -> int | None:
        table = {(each.selector, each.protocol): each.priority for each in self.applications}
        return next((table[key] for key in _ROCE if key in table), None)


class _Settings(NamedTuple):
    pfc: tuple[int, ...] | None
    willing: bool | None
    ets: ETS | None
    ets_willing: bool | None
    ets_recommended: ETS | None
    applications: tuple[Application, ...]


class Announcement(NamedTuple):
    frame: int
    time: int
    port: int
    sender: str
    settings: _Settings


def announcements(table: Table) -> Iterator[Announcement]:
    if not (names := table.headers & _TLVS):
        return
    rows = np.flatnonzero(np.logical_or.reduce([has(table, name) for name in names]))
    known: dict[bytes, tuple[str, _Settings]] = {}
    columns = (column.tolist() for column in (table.rows[rows], *stamps(table, rows)))
    for row, number, time, port in zip(*columns, strict=True):
        frame = table.frame(row)
        if frame.data not in known:
            known[frame.data] = frame["ethernet.src"] or "unknown", _settings(frame.packet)
        yield Announcement(number, time, port, *known[frame.data])


def _settings(packet: DecodedPacket) -> _Settings:
    pfc, ets, table = packet.dcbx_pfc, packet.dcbx_ets, packet.dcbx_app
    own, recommended = (
        ETS(tuple(tlv.traffic_classes), tuple(tlv.bandwidth), tuple(tlv.algorithms)) if tlv else None
        for tlv in (ets, packet.dcbx_ets_recommendation)
    )
    entries = zip(table.selector, table.protocol, table.priority, strict=False) if table else ()
    return _Settings(
        tuple(enabled(pfc.enable)) if pfc else None,
        bool(pfc.willing) if pfc else None,
        own,
        bool(ets.willing) if ets else None,
        recommended,
        tuple(Application(_SELECTORS[kind], *rest) for kind, *rest in entries if kind in _SELECTORS),
    )


@dataclass
class _Announcer:
    # The first announcement of its present settings, and the last few.
    first: Announcement
    latest: deque[Announcement] = field(default_factory=lambda: deque(maxlen=_CHANCES))

    @property
    def said(self) -> DCBX:
        return DCBX(self.first.sender, self.first.port, self.first.frame, *self.first.settings)

    def may_yet_adopt(self, peer: "_Announcer") -> bool:
        has_repeated = len(self.latest) == _CHANCES and self.latest[0].frame > peer.first.frame
        has_waited = self.latest[-1].time - max(peer.first.time, self.first.time) >= _PATIENCE_NS
        return bool(self.first.settings.willing) and not (has_repeated or has_waited)


class DCBXWatcher:
    def __init__(self) -> None:
        self._announcers: dict[tuple[int, str], _Announcer] = {}
        self.is_full = False

    def see(self, said: Announcement) -> None:
        known = self._announcers.get(key := (said.port, said.sender))
        if not known and len(self._announcers) == MOST_ANNOUNCERS:
            self.is_full = True
            return
        if not known or known.first.settings != said.settings:
            known = self._announcers[key] = _Announcer(said)
        known.latest.append(said)

    def report(self) -> tuple[list[DCBX], list[Diagnosis]]:
        """Those that disagree come first."""
        quarrels = [(a, b, words) for a, b in self._peers() if (words := list(_differences(a.said, b.said)))]
        quarrels.sort(key=lambda each: _is_pending(*each[:2]))
        ordered = [*(end for *ends, _ in quarrels for end in ends), *self._announcers.values()]
        settings = list(dict.fromkeys(each.said for each in ordered))
        if not quarrels:
            return settings, []
        a, b, words = quarrels[0]
        if is_pending := _is_pending(a, b):
            outlook = "One of them is willing, and may have taken the other's settings after the capture."
        elif willing := [each.first.sender for each in (a, b) if each.first.settings.willing]:
            outlook = f"{willing[0]} says that it is willing, but has not taken its peer's settings."
        else:
            outlook = "Neither is willing to take the other's settings."
        message = f"The two ends of a link disagree: {'; '.join(words)}. {outlook}{and_others(quarrels, 'link')}"
        advice = (
            "Traffic on a priority that only one end treats as lossless is dropped under load. Give both ends the "
            "same settings, or make the host willing and check that only one DCBX agent runs on it."
        )
        frames = tuple(sorted((a.first.frame, b.first.frame)))
        return settings, [Diagnosis("dcbx.mismatch", "info" if is_pending else "warning", message, 2, frames, advice)]

    def _peers(self) -> Iterator[tuple[_Announcer, _Announcer]]:
        """LLDP goes one hop. So peers are the two senders on one port, or on the two ports of a tap."""
        by_port = defaultdict(list)
        for (port, _), announcer in self._announcers.items():
            by_port[port].append(announcer)
        for port, here in by_port.items():
            if len(here) == 2:
                yield here[0], here[1]
            elif port % 2 == 0 and len(here) == len(there := by_port.get(port + 1, [])) == 1:
                yield here[0], there[0]


def _is_pending(a: _Announcer, b: _Announcer) -> bool:
    return a.may_yet_adopt(b) or b.may_yet_adopt(a)


def listed(priorities: tuple[int, ...]) -> str:
    return ",".join(map(str, priorities)) or "none"


def _differences(a: DCBX, b: DCBX) -> Iterator[str]:
    """ETS is left out: it shares out what each end sends, and need not be the same both ways."""
    if a.pfc is not None and b.pfc is not None and a.pfc != b.pfc:
        yield f"PFC priorities are {listed(a.pfc)} at {a.sender} and {listed(b.pfc)} at {b.sender}"
    ours, theirs = (
        {"RoCE": each.roce_priority} | {f"DSCP {dscp}": priority for dscp, priority in each.dscp_priorities.items()}
        for each in (a, b)
    )
    for what, priority in ours.items():
        if priority is not None and theirs.get(what) not in (None, priority):
            yield f"{what} has priority {priority} at {a.sender} and {theirs[what]} at {b.sender}"
            return
