"""The facts of each finding about a connection, under the names that findings/connections.toml uses."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from statistics import median_low
from typing import Any

import numpy as np

from ibwire.analysis.arrays import NONE
from ibwire.analysis.bench import Bench
from ibwire.analysis.connections.cases import Case
from ibwire.analysis.connections.collector import Connections
from ibwire.analysis.connections.silence import SilenceExplainer
from ibwire.analysis.connections.symptoms import FATAL_NAKS, RELIABLE
from ibwire.analysis.senders.stalls import find_signs_of_loss
from ibwire.findings import Severity
from ibwire.findings.catalogue import list_entries
from ibwire.headers import RETH, AtomicETH, rnr_wait_ns
from ibwire.headers.flow_control import list_priorities
from ibwire.headers.operations import OPERATIONS, format_opcode
from ibwire.table.columns import Bools, Ints
from ibwire.transport import opcodes
from ibwire.transport.columns import Addresses, Host
from ibwire.transport.events import PsnError, Violation
from ibwire.transport.records import describe_scope
from ibwire.transport.rules import faults

# The totals that say what a loss cost, and the names of their facts.
COSTS = {"packets": "resent_packets", "bytes": "resent_bytes", "time": "time_lost_ns"}

# A summary describes the connection that has most of this total; for any other code, the most occurrences.
WORST_BY = {
    **dict.fromkeys(("loss.timeout", "loss.nak", "loss.read_response", "reorder.nak", "nak.rnr"), "time"),
    **dict.fromkeys(("resend.spurious", "class.lossy", "class.odd"), "bytes"),
    **dict.fromkeys(("resend.unexplained", "ecn.unused", "capture.gap", "psn.gap"), "packets"),
    **dict.fromkeys(("ecn.no_cnp", "ecn.marked"), "marked"),
    "ecn.no_marks": "cnps",
    "ports.no_entropy": "sharing",
    **dict.fromkeys(("request.unanswered", "flow.stall"), "wait"),
    **dict.fromkeys(("flow.slow", "ecn.throttled"), "time"),
    "ecn.ignored": "cnps",
    "congestion.incast": "senders",
    "ports.uneven": "port_bytes",
}

_MAX_MISSED_ACKS = 8


class FactFinder:
    """Adds to a case what is known of its connection. A fact that is not known is None."""

    def __init__(
        self,
        found: Connections,
        addresses: Addresses,
        silence: SilenceExplainer,
        bench: Bench,
        refused_ios: Mapping[int, Mapping[str, Any]],
        *,
        is_filtered: bool,
    ) -> None:
        """`refused_ios` has by direction the facts of the storage I/O that a fatal NAK hit."""
        self._found, self._bench, self._refused_ios = found, bench, refused_ios
        self._ends, self._addresses, self._silence, self._is_filtered = found.ends.rows, addresses, silence, is_filtered
        # By connection: whether the capture lacks some of its packets.
        self._has_gaps = np.zeros(len(self._ends) // 2, bool)
        for gaps in filter(None, map(found.cases.get, ("capture.gap", "psn.gap"))):
            self._has_gaps[gaps.direction // 2] = True
        # By direction: whether the tap may have missed the last ACKs. Of a long run of them, it would have some.
        may_miss = not found.is_whole_after_drops
        self._may_lack_acks = (self._has_gaps.repeat(2) & may_miss) | is_filtered
        if found.is_sampled and (unanswered := found.cases.get("request.unanswered")):
            is_few = may_miss & (unanswered.totals["requests"] <= _MAX_MISSED_ACKS)
            self._may_lack_acks[unanswered.direction] |= is_few | (unanswered.get_first("frame") < found.last_drop)
        self._has_tenants = len(np.unique(self._ends["scope"][self._ends["packets"] > 0])) > 1

    def is_doubtful(self, code: str, directions: Ints) -> Bools:
        """Return where a finding may be the capture's doing, or is a test bench's."""
        result: Bools = self._may_lack_acks[directions] & (code == "request.unanswered")
        if code == "flow.stall":
            result = ~self._shows_loss[directions]
        return result | self._bench.find_excused(code, directions, self._found)

    @cached_property
    def _shows_loss(self) -> Bools:
        return find_signs_of_loss(self._found.traffic)

    def get_severity(self, code: str, direction: int) -> Severity | None:
        return "info" if self.is_doubtful(code, np.array([direction]))[0] else None

    def list_facts(self, code: str, case: Case) -> dict[str, Any]:
        """Return the facts of one direction's finding."""
        own, other = self._ends[case.direction], self._ends[case.direction ^ 1]
        facts = self._name("requester", own, other) | self._name("responder", other, own) | _list_common_facts(case)
        facts["is_lossless"] = self._bench.is_lossless
        match code:
            case _ if code.startswith("rule."):
                facts |= faults.list_facts(Violation(NONE, *map(case.first, Violation._fields[1:])))
            case _ if code in FATAL_NAKS:
                facts |= self._refused_ios.get(case.direction, {})
            case "peer.silent" | "request.unanswered":
                facts |= self._silence.explain(case.direction, case.first("size"), case.first("largest_acknowledged"))
                facts |= {"has_responses": bool(own["has_responses"]), "requests": case.total.get("requests")}
            case "flow.slow":
                facts["culprit"] = str(self._get_host(case.first("culprit")))
            case "flow.stall":
                facts["shows_loss"] = bool(self._shows_loss[case.direction])
            case "reorder.seen":
                facts["has_gaps"] = bool(self._has_gaps[case.direction // 2])
            case "mtu.mismatch":
                facts |= {"responder_mtu": None if other["mtu"] == NONE else int(other["mtu"])}
                facts |= {"agreed_mtu": int(own["agreed_mtu"]), "responder_max_payload": int(other["largest"])}
            case "capture.gap" | "psn.gap":
                facts |= {"missing_share": case.total["packets"] / max(int(own["span"]), case.total["packets"])}
                facts |= {"is_reliable": own["service"] in RELIABLE, "is_filtered": self._is_filtered}
        return facts | _list_specific_facts(code, case)

    def list_hosts(self, code: str, directions: Ints, culprits: Ints | None) -> tuple[str | int, ...]:
        """Return the addresses at fault for a finding in these directions. Some findings name an end as `culprits`."""
        if not (role := list_entries()[code].blames):
            return ()
        ends = directions ^ (role == "responder") if culprits is None else culprits
        firsts = np.sort(np.unique(self._ends["address"][ends], return_index=True)[1]) if ends[1:].size else slice(None)
        return tuple(self._get_host(each).address for each in ends[firsts].tolist())

    def _get_host(self, direction: int) -> Host:
        return self._addresses.get_host(self._ends[direction], self._ends[direction ^ 1])

    def _name(self, role: str, end: np.void, other: np.void) -> dict[str, str]:
        address, scope = str(self._addresses.get_host(end, other)), describe_scope(int(end["scope"]))
        name = address if end["qpn"] == NONE else f"{address} QP {end['qpn']:#x}"
        if role == "requester" and self._has_tenants:
            name += "".join(f" on {kind.upper()} {scope[kind]}" for kind in ("vni", "vlan") if scope[kind] is not None)
        return {role: name, f"{role}_address": address}


def _list_common_facts(case: Case) -> dict[str, Any]:
    facts: dict[str, Any] = {"occurrences": case.times}
    if psns := case.each.get("psn"):
        facts |= {"psn": psns[0], "psns": psns, "has_more_psns": case.times > len(psns)}
    if COSTS.keys() <= case.total.keys():
        facts |= {name: case.total[total] for total, name in COSTS.items()}
    if waits := case.each.get("wait"):
        facts |= {"first_wait_ns": waits[0], "median_wait_ns": _compute_median(waits) or 0}
        facts |= {"min_wait_ns": min(waits), "max_wait_ns": max(waits)}
    if "is_open" in case.total:
        facts["is_unacknowledged"] = bool(case.total["is_open"])
    if "has_unpaired_responses" in case.each:
        facts["has_unmatched_responses"] = bool(case.first("has_unpaired_responses"))
    if "is_selective" in case.total:
        facts["is_selective"] = 2 * case.total["is_selective"] > case.times
    return facts


def _list_specific_facts(code: str, case: Case) -> dict[str, Any]:
    first, total = case.first, case.total

    def known(name: str) -> int | None:
        return None if first(name) == NONE else first(name)

    def read_class(prefix: str = "", fact_prefix: str = "") -> dict[str, int | None]:
        return {fact_prefix + name: known(prefix + name) for name in ("dscp", "priority")}

    match code:
        case "peer.silent":
            return {
                "opcode": format_opcode(first("opcode")),
                "was_answered": bool(first("was_answered")),
                "is_still_sending": bool(first("is_peer_sending")),
                "last_response_frame": known("response_frame"),
                "last_response_ns": first("response_at"),
            }
        case _ if code in FATAL_NAKS:
            nak = {"nak_code": first("code"), "nak_frame": first("frame"), "resent_packets": total["packets"]}
            return {**nak, "request_frame": known("request_frame"), **_list_request_facts(case)}
        case "nak.rnr":
            return {"rnr_timer_ns": rnr_wait_ns(first("code"))}
        case "loss.timeout":
            is_read = bool(opcodes.OPCODE_FLAGS[first("opcode")] & opcodes.IS_READ)
            answers = {"times_acked": total["was_answered"], "times_naked": total["was_naked"]}
            return {"is_read": is_read, "may_be_restart": total["may_be_restart"] == case.times, **answers}
        case "loss.nak":
            return {f"{fate}_packets": total[f"was_{fate}"] for fate in ("seen", "missing", "trimmed", "damaged")}
        case "reorder.seen":
            return {"max_psns_late": max(case.each["depth"])}
        case "resend.spurious":
            return {"round_trip_ns": _compute_median(case.each["round_trip"])}
        case "resend.unexplained":
            return {"has_responses": bool(first("has_responses"))}
        case "psn.unexpected":
            return {"expected_psn": first("expected"), "cm_frame": first("other_frame")}
        case "psn.wrong":
            return {
                "expected_psn": first("expected"),
                "other_frame": first("other_frame"),
                "kind": PsnError(first("kind")).name,
            }
        case "mac.zero":
            return {"packets": first("packets")}
        case "mtu.mismatch":
            return {"first_payload": first("first_size")}
        case "mtu.differs":
            return {"requester_mtu": first("mtu"), "responder_mtu": first("other")}
        case "class.lossy":
            return {**read_class(), "lossless_priorities": list_priorities(first("lossless"))}
        case "class.odd":
            return {**read_class(), **read_class("usual_", "other_"), "other_senders": first("usual")}
        case "class.asymmetric":
            return read_class() | read_class("other_", "other_")
        case "ecn.no_cnp" | "ecn.marked" | "ecn.no_marks":
            return {"marked_packets": first("marked"), "packets": first("packets"), "cnps": first("cnps")}
        case "ecn.unused":
            return {"ecn_capable_packets": first("capable"), "packets": first("packets")}
        case "ports.no_entropy":
            return {"qps": first("sharing"), "src_port": first("port")}
        case "capture.gap" | "psn.gap":
            return {"missing_packets": total["packets"], "sniffer_drops": total["dropped"]}
        case "flow.slow" | "ecn.throttled" | "ecn.ignored" | "congestion.incast" | "ports.uneven":
            return {name: first(name) for name in case.each if not name.endswith(("frame", "culprit"))}
        case "flow.stall":
            return {"timeout": first("timeout"), "is_within": bool(first("is_within")), "total_wait": total["wait"]}
        case "connection.unpaired":
            return {"has_both_directions": bool(first("has_both_directions"))}
    return {}


def _list_request_facts(case: Case) -> dict[str, Any]:
    """Return the facts of the request that a fatal NAK refused, or none if the capture lacks it."""
    if case.first("request_frame") == NONE:
        return {}
    opcode = case.first("opcode")
    headers = OPERATIONS[opcode].headers if opcode in OPERATIONS else ()
    size = case.first("length" if RETH in headers else "size")
    return {
        "opcode": format_opcode(opcode),
        "request_bytes": size if opcodes.HAS_PAYLOAD[opcode] and AtomicETH not in headers else None,
        "has_address": RETH in headers or AtomicETH in headers,
        "is_truncated": bool(case.first("is_cut")),
        "va": case.first("va") % 2**64,
        "r_key": case.first("r_key"),
    }


def _compute_median(values: Iterable[int]) -> int | None:
    known = [each for each in values if each != NONE]
    return median_low(known) if known else None
