"""The display filters that the page offers for its rows and charts."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ibwire.analysis.jobs.report import Edge, Job, JobStep
from ibwire.analysis.links import Credit, Pauses
from ibwire.analysis.report import AnalysisReport, Connection, End
from ibwire.findings.evidence import format_frame_filter

# A job with more is not named by its addresses, to keep its filters short.
_MAX_ADDRESSES = 256
# A host's fields as a source and as a destination. An IPv6 address and a GID look alike.
_LID, _IPV4 = [("infiniband.lrh.slid", "infiniband.lrh.dlid")], [("ip.src", "ip.dst")]
_IPV6 = [("ipv6.src", "ipv6.dst"), ("infiniband.grh.sgid", "infiniband.grh.dgid")]
_SOURCE, _DESTINATION = range(2)


def join_all(*terms: str) -> str:
    return " && ".join(filter(None, terms))


def join_any(terms: Iterable[str]) -> str:
    """Return a filter for any of some others, which `join_all` can take as a term."""
    own = list(dict.fromkeys(terms))
    return f"({' || '.join(f'({each})' if '&&' in each else each for each in own)})" if own[1:] else "".join(own)


@dataclass(frozen=True)
class Filters:
    """Makes the filters of one report, with Wireshark's names where it has them. "" stands for no filter."""

    report: AnalysisReport
    # The filter that chose the frames to analyse.
    window: str = ""

    @property
    def has_one_clock(self) -> bool:
        """Whether the report's times are those of `frame.time_relative`. Several taps' clocks were shifted."""
        return not self.report.taps[1:]

    @property
    def scope(self) -> str:
        """The term that keeps a row's or a chart's filter to the frames that were analysed."""
        return re.sub(r"[\t\r\n]", " ", self.window)

    @property
    def _has_plain_numbers(self) -> bool:
        """Whether connections have the numbers of `rdma.connection`, which is of the whole capture as one tap."""
        return self.has_one_clock and not self.window

    def select_connection(self, connection: Connection) -> str:
        if self._has_plain_numbers:
            return f"rdma.connection == {connection.number}"
        if connection.start_ns is None or connection.end_ns is None:
            return ""
        ways = (
            _select_flow(sender, receiver, connection)
            for sender, receiver in (connection.ends, connection.ends[::-1])
            if sender.packets or receiver.cnps_received
        )
        if not self.has_one_clock:
            return join_any(ways)
        # The same addresses and QPs may be another connection's, in another network or at another time.
        vlan, vni = connection.vlan, connection.vni
        return join_all(
            join_any(ways),
            "" if vlan is None else f"vlan.id == {vlan}",
            "" if vni is None else join_any(f"{each}.vni == {vni}" for each in ("vxlan", "geneve")),
            _select_times(connection.start_ns, connection.end_ns),
        )

    def select_edge(self, edge: Edge) -> str:
        if self._has_plain_numbers:
            return _select_values("rdma.connection", edge.connections)
        return select_way(edge.src, edge.dst)

    def select_step(self, step: JobStep) -> str:
        return _select_times(step.start_ns, step.start_ns + step.duration_ns) if self.has_one_clock else ""

    def select_job(self, job: Job) -> str:
        """Return a filter for the RDMA packets that a job's ranks sent."""
        addresses = [rank.address for rank in job.ranks] if len(job.ranks) <= _MAX_ADDRESSES else []
        return join_all("infiniband.bth", _select_hosts(addresses, _SOURCE))

    def select_frames(self, frames: Sequence[int], files: Sequence[str | None]) -> str:
        names = files or [None] * len(frames)
        ranges = [(file or "", frame, frame) for file, frame in zip(names, frames, strict=True)]
        return format_frame_filter(ranges, names_files=len(self.report.files) > 1)

    def select_queue(self, queue: Pauses) -> str:
        """Return a filter for the frames that pause or resume a queue."""
        # Wireshark has no interface for a frame of a pcap file.
        port = f"frame.interface_id == {queue.port}" * any(each.port for each in self.report.links.pauses)
        kind = "macc.opcode == 1" if queue.priority is None else f"macc.cbfc.enbv & {1 << queue.priority:#04x}"
        return join_all(f"eth.src == {queue.sender}", port, kind)


def select_lane(lane: Credit) -> str:
    """Return a filter for the data and link packets that a port sent on a VL."""
    return f"frame.interface_id == {lane.port} && (infiniband.lrh.vl == {lane.vl} || infiniband_link.vl == {lane.vl})"


def select_way(source: str | int, destination: str | int) -> str:
    """Return a filter for the RDMA packets from one address to another."""
    return join_all(_select_hosts([source], _SOURCE), _select_hosts([destination], _DESTINATION), "infiniband.bth")


def _select_flow(sender: End, receiver: End, connection: Connection) -> str:
    # Within a subnet, only some of a connection's packets may have a GRH.
    is_local = connection.interface is not None
    source, destination = (end.lid if is_local and end.lid is not None else end.address for end in (sender, receiver))
    is_datagram = connection.service == "UD" and sender.qpn is not None
    return join_all(
        select_way(source, destination) + ("" if receiver.qpn is None else f".destqp == {receiver.qpn:#x}"),
        f"infiniband.deth.srcqp == {sender.qpn:#x}" if is_datagram else "",
    )


def _select_hosts(addresses: Iterable[str | int], side: int) -> str:
    by_field: dict[str, list[str | int]] = {}
    for address in addresses:
        for names in _LID if isinstance(address, int) else _IPV6 if ":" in address else _IPV4:
            by_field.setdefault(names[side], []).append(address)
    return join_any(_select_values(*each) for each in by_field.items())


def _select_values(name: str, values: Sequence[object]) -> str:
    return f"{name} in {{{', '.join(map(str, values))}}}" if values[1:] else f"{name} == {values[0]}"


def _select_times(first_ns: int, last_ns: int) -> str:
    first, last = ("{}.{:09}".format(*divmod(each, 10**9)) for each in (first_ns, last_ns))
    # The report gives time 0 to a frame that is older than the first.
    return join_all(f"frame.time_relative >= {first}" * (first_ns > 0), f"frame.time_relative <= {last}")
