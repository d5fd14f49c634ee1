"""The facts of each finding about a connection, under the names that findings/connections.toml uses."""

from collections.abc import Iterable
from statistics import median_low
from typing import Any

from ibwire.analysis.transport import opcodes
from ibwire.analysis.transport.arrays import NONE
from ibwire.analysis.transport.cases import Case
from ibwire.headers import RETH, AtomicETH, rnr_wait_ns
from ibwire.headers.flow_control import list_priorities
from ibwire.headers.operations import OPERATIONS, format_opcode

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
    "request.unanswered": "wait",
}


def list_facts(code: str, case: Case) -> dict[str, Any]:
    """Return the facts of one direction's finding, but for the names of its ends. What is not known is None."""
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
    if "has_rumour" in case.each:
        facts["has_unmatched_responses"] = bool(case.first("has_rumour"))
    return facts | _list_specific_facts(code, case)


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
                "is_still_sending": bool(first("talks")),
                "last_response_frame": known("heard_frame"),
                "last_response_ns": first("heard_at"),
            }
        case "nak.remote_access" | "nak.invalid_request" | "nak.remote_operational" | "nak.other":
            nak = {"nak_code": first("code"), "nak_frame": first("frame"), "resent_packets": total["packets"]}
            return {**nak, "request_frame": known("request_frame"), **_list_request_facts(case)}
        case "nak.rnr":
            return {"rnr_timer_ns": rnr_wait_ns(first("code"))}
        case "loss.timeout":
            is_read = bool(opcodes.IS_READ_REQUEST[first("opcode")])
            return {"is_read": is_read, "times_acked": total["was_answered"], "times_naked": total["was_naked"]}
        case "loss.nak":
            return {f"{fate}_packets": total[f"was_{fate}"] for fate in ("seen", "missing", "trimmed", "damaged")}
        case "reorder.seen":
            return {"max_psns_late": max(case.each["depth"]), "has_gaps": bool(first("has_gaps"))}
        case "resend.spurious":
            return {"round_trip_ns": _compute_median(case.each["round_trip"])}
        case "resend.unexplained":
            return {"has_responses": bool(first("hears"))}
        case "psn.unexpected":
            return {"expected_psn": first("announced"), "cm_frame": first("cm_frame")}
        case "mtu.mismatch":
            mtus = {"responder_mtu": known("their_segment"), "agreed_mtu": first("agreed")}
            return {**mtus, "responder_max_payload": first("their_largest"), "first_payload": first("first_size")}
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
            return {
                "missing_packets": total["packets"],
                "missing_share": total["packets"] / (total["packets"] + first("seen")),
                "sniffer_drops": total["dropped"],
                "is_reliable": bool(first("is_reliable")),
            }
        case "connection.unpaired":
            return {"has_both_directions": bool(first("is_heard"))}
    return {}


def _list_request_facts(case: Case) -> dict[str, Any]:
    """Return the facts of the request that a fatal NAK refused, or none if the capture lacks it."""
    if case.first("request_frame") == NONE:
        return {}
    opcode = case.first("opcode")
    headers = OPERATIONS[opcode].headers if opcode in OPERATIONS else ()
    size = case.first("number" if RETH in headers else "size")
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
