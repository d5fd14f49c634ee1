"""What the tracker reports besides packets and messages. Each event is of one flow's requests, by its `id`.

A PSN is as on the wire, a time is in nanoseconds, and -1 is a frame or a value that the capture does not have.
"""

from enum import IntEnum, auto
from typing import NamedTuple


class Cause(IntEnum):
    """Why a requester sent packets again."""

    SEQUENCE_NAK = auto()
    RNR_NAK = auto()
    FATAL_NAK = auto()
    TIMEOUT = auto()
    # It tried until the capture or the connection ended, and no answer reached it.
    SILENCE = auto()
    # Its timer is shorter than the round trip.
    SPURIOUS = auto()
    # A later response showed that one to a READ was missing.
    MISSING_RESPONSE = auto()
    UNKNOWN = auto()


class PairedBy(IntEnum):
    NOTHING = 0
    CM = 1
    PSN = 2
    DATAGRAM = 3
    # A stand-in for the flow that some responses are to. One of the unpaired flows of requests may be that flow.
    STAND_IN = 4
    AMBIGUOUS = 5


class PsnError(IntEnum):
    """What is wrong with a request's PSN."""

    # It is one of those that the READ before it takes; is an earlier request's; or is far from the flow's.
    WITHIN_READ = auto()
    REUSED = auto()
    LEAP = auto()
    # It is a flow's first, and not the one that the CM announced.
    NOT_ANNOUNCED = auto()


class Resend(NamedTuple):
    """One round of resends."""

    flow: int
    cause: Cause
    psn: int
    opcode: int
    frame: int
    at: int
    # The sending before, or the packet that showed the PSN to be missing, and the time since.
    sent_frame: int
    wait: int
    packets: int
    bytes: int
    # From that sending to the round's end, less what an earlier round has counted.
    time: int
    # Only the missing packets came again, and not all that followed them.
    is_selective: bool = False
    # Of a round that no NAK asked for. An ACK, or a NAK, for its PSN had passed the tap before it; or none ever did.
    was_answered: bool = False
    was_naked: bool = False
    is_open: bool = False
    round_trip: int = -1
    # It repeats the flow's first request long after that was answered, as a job that is run again also would.
    may_be_restart: bool = False
    # The capture has responses to this flow; and responses from that host that are tied to no flow.
    has_responses: bool = False
    has_unpaired_responses: bool = False
    # The last response before it, and whether the peer sent anything after it.
    response_frame: int = -1
    response_at: int = -1
    is_peer_sending: bool = False
    # The payload of its first packet, and of the largest that the flow had had acknowledged.
    size: int = 0
    largest_acknowledged: int = -1


class Nak(NamedTuple):
    """A NAK or an RNR NAK, with the resends that it led to."""

    flow: int
    syndrome: int
    psn: int
    frame: int
    at: int
    packets: int
    bytes: int
    time: int
    resend_frame: int
    is_selective: bool
    # The packet that it names passed the tap before it, whole, short on the wire or with a bad ICRC; or was missing.
    sent_frame: int
    was_trimmed: bool
    was_damaged: bool
    was_missing: bool
    # That packet was only overtaken. It was never acknowledged.
    was_overtaken: bool
    is_open: bool
    # If neither a response nor a resend followed it: for how long.
    silence: int
    # It breaks a rule, and so is no evidence of loss.
    is_broken: bool


class Refusal(NamedTuple):
    """A NAK that ends the connection, with the request that it refuses."""

    flow: int
    syndrome: int
    psn: int
    frame: int
    at: int
    # Packets that were resent all the same.
    packets: int
    request_frame: int
    opcode: int
    # The RETH's length, address and key, unless `is_cut`.
    length: int
    va: int
    r_key: int
    is_cut: bool
    # The payload of the whole request and of its first packet, and whether the NAK names that packet.
    size: int
    first_size: int
    is_at_start: bool


class Gap(NamedTuple):
    """PSNs that the capture never has."""

    flow: int
    psn: int
    packets: int
    before_frame: int
    frame: int
    at: int
    # The response that acknowledged them, and whether a NAK named one.
    answer_frame: int
    was_naked: bool


class Overtaken(NamedTuple):
    """One of a flow's first packets that came after a later one. If `is_response`, the partner sent it."""

    flow: int
    is_response: bool
    psn: int
    frame: int
    ahead_frame: int
    wait: int
    depth: int


class Copy(NamedTuple):
    """One of a flow's first packets that the capture has twice."""

    flow: int
    frame: int
    first_frame: int


class WrongPsn(NamedTuple):
    """A request with a PSN that its requester should not have used."""

    flow: int
    kind: PsnError
    psn: int
    expected: int
    frame: int
    other_frame: int


class Violation(NamedTuple):
    """A packet that breaks a rule of the transport. `rules.faults` says which, by the number `fault`."""

    flow: int
    fault: int
    frame: int
    opcode: int
    psn: int
    # The packet that shows it to be wrong.
    other_frame: int
    other_opcode: int
    other_psn: int
    found: int
    expected: int


class Unanswered(NamedTuple):
    """The requests that asked for an answer, got none, and were not sent again."""

    flow: int
    psn: int
    frame: int
    requests: int
    # From the first of them to the end of the capture or the connection.
    wait: int
    # The payload of the first of them, and of the largest that the flow had had acknowledged.
    size: int
    largest_acknowledged: int


class Lost(NamedTuple):
    """One of a flow's first PSNs that are known to have been lost in the network."""

    flow: int
    psn: int


class Replaced(NamedTuple):
    """A stand-in's responses have turned out to be to a known flow."""

    flow: int
    real_flow: int
    # The real flow may have the requests of the READs that the stand-in has the responses of.
    was_ambiguous: bool


Event = Resend | Nak | Refusal | Gap | Overtaken | Copy | WrongPsn | Violation | Unanswered | Lost | Replaced
