"""RC traces that each break one rule of the transport, between good messages."""

from collections.abc import Callable
from typing import NamedTuple

import ibwire
from ibwire.craft import Connection, End
from ibwire.headers import NakCode, Opcode

from support.conversations import MEMORY, A, B, changed

REQUESTER, RESPONDER = End(A, 0x99, psn=100), End(B, 0x11)
SPACING_NS = 100_000


class Trace(NamedTuple):
    build: Callable
    # The host at fault, by the code of each rule that is broken; and those codes that a lossy tap cannot fake.
    culprits: dict
    by_default: set

    def list_packets(self):
        connection = connect()
        return [*acked(connection.write(bytes(3000), **MEMORY)), *self.build(connection), *good(connection)]

    def list_timed(self):
        return add_times(self.list_packets())


TRACES = {}


def trace(name, culprit, *, by_default=False, accepted=False):
    def register(build):
        culprits = {f"rule.{name}": culprit} | ({"rule.accepted": B} if accepted else {})
        TRACES[build.__name__] = Trace(build, culprits, {f"rule.{name}"} if by_default else set())

    return register


def connect(psn=REQUESTER.psn, **options):
    return Connection(End(A, REQUESTER.qpn, psn=psn), RESPONDER, **options)


def add_times(packets):
    return [(at * SPACING_NS, packet) for at, packet in enumerate(packets)]


def list_rules(packets, **options):
    """Return the `rule.*` findings of some packets, by code."""
    findings = ibwire.analyze(add_times(packets), **options).findings
    return {each.code: each for each in findings if each.code.startswith("rule.")}


def acked(request):
    return [*request, request.ack()]


def good(connection, count=1):
    return [packet for _ in range(count) for packet in acked(connection.write(b"good", **MEMORY))]


def edited(packets, at, fields=None, **options):
    """Return the packets with one of them changed."""
    packets = list(packets)
    packets[at] = packets[at].replace(fields or {}, **options)
    return packets


def ack(psn, msn, syndrome=0x1F):
    return good(connect())[-1].replace({"bth.psn": psn, "aeth.msn": msn, "aeth.syndrome": syndrome})


def send(connection, size=3000):
    return acked(connection.send(bytes(size)))


def write(connection, size=3000):
    return acked(connection.write(bytes(size), **MEMORY))


def read(connection, size):
    request = connection.read(size, **MEMORY)
    return [*request, *request.response(bytes(size))]


def atomic(connection, value=5):
    request = connection.fetch_add(1, **MEMORY)
    return [*request, *request.response(value)]


@trace("opcode_sequence", A, by_default=True, accepted=True)
def middle_without_first(c):
    return edited(send(c), 0, {"bth.opcode": Opcode.RC_SEND_MIDDLE})


@trace("opcode_sequence", A, by_default=True, accepted=True)
def first_first(c):
    return edited(send(c), 1, {"bth.opcode": Opcode.RC_SEND_FIRST})


@trace("opcode_sequence", A, by_default=True, accepted=True)
def write_first_send_last(c):
    return edited(write(c, 2000), 1, {"bth.opcode": Opcode.RC_SEND_LAST})


@trace("opcode_sequence", A, accepted=True)
def middle_after_long_read(c):
    return [*read(c, 3000), *edited(send(c), 0, {"bth.opcode": Opcode.RC_SEND_MIDDLE})]


@trace("mtu", A, by_default=True, accepted=True)
def first_1000(c):
    return edited(send(c), 0, payload=bytes(1000))


@trace("mtu", A, by_default=True, accepted=True)
def middle_512_on_1024(c):
    return edited(send(c), 1, payload=bytes(512))


@trace("mtu", A, by_default=True, accepted=True)
def last_over_mtu(c):
    return edited(send(c), 2, payload=bytes(2000))


@trace("mtu", A, accepted=True)
def last_empty(c):
    return edited(send(c), 2, payload=b"")


@trace("dma_length", A, accepted=True)
def dma_only(c):
    return edited(write(c, 30), 0, {"reth.dma_length": 64})


@trace("dma_length", A, by_default=True, accepted=True)
def dma_multi_short(c):
    return edited(write(c), 0, {"reth.dma_length": 9000})


@trace("dma_length", A, by_default=True, accepted=True)
def dma_multi_overrun(c):
    return edited(write(c), 0, {"reth.dma_length": 1500})


@trace("dma_length", A, accepted=True)
def dma_short_after_loss(c):
    request = c.write(bytes(3000), **MEMORY)
    first, middle, last = edited(request, 0, {"reth.dma_length": 9000})
    return [first, last, request.nak(at=1), middle, last, request.ack()]


@trace("dma_length", A, by_default=True, accepted=True)
def dma_over_2g(c):
    return edited(read(c, 4), 0, {"reth.dma_length": 0xFFFFFFFF})


@trace("atomic_alignment", A, by_default=True, accepted=True)
def misaligned_atomic(c):
    return edited(atomic(c), 0, {"atomiceth.va": 0x1003})


@trace("p_key", A, by_default=True, accepted=True)
def pkey_zero(c):
    return changed(good(c), "bth.p_key", 0)


@trace("version", A, accepted=True)
def version_1(c):
    return edited(good(c), 0, {"bth.version": 1})


@trace("opcode", A, accepted=True)
def reserved_opcode(c):
    return edited(send(c, 4), 0, {"bth.opcode": 0x1F})


@trace("opcode", A, accepted=True)
def read_with_payload(c):
    return edited(read(c, 4), 0, payload=b"abcd")


@trace("response_header", B)
def ack_with_pkey_zero(c):
    return edited(good(c), 1, {"bth.p_key": 0})


@trace("ack_unsent", B)
def ack_with_psn_zero(c):
    return edited(good(c), 1, {"bth.psn": 0})


@trace("service", A, by_default=True, accepted=True)
def uc_opcode_on_rc(c):
    return edited(send(c, 4), 0, {"bth.opcode": Opcode.UC_SEND_ONLY})


@trace("special_qp", A, by_default=True)
def rc_to_qp0(c):
    return changed(good(connect(psn=9000))[:1], "bth.dest_qp", 0)


@trace("solicited", A, by_default=True)
def se_on_middle(c):
    return edited(write(c), 1, {"bth.solicited": 1})


@trace("psn_order", A)
def read_psn_not_skipped(c):
    packets, c.psn = read(c, 3000), c.psn - 2
    return [*packets, *good(c, 2)]


@trace("resend_differs", A)
def resend_other_data(c):
    request = c.send(bytes(3000))
    return [*request, request.nak(at=1), *edited(request.resend(at=1), 0, payload=b"\xff" * 1024), request.ack()]


@trace("rnr_timer", A)
def rnr_timer_ignored(c):
    request = c.send(b"abcd")
    return [*request, request.rnr_nak(31), *acked(request)]


@trace("msn", B, by_default=True)
def msn_backwards(c):
    return edited(good(c, 3), -1, {"aeth.msn": 1})


@trace("msn", B)
def msn_stuck(c):
    return [each.replace({"aeth.msn": 1}) if each.aeth else each for each in good(c, 5)]


@trace("msn", B)
def msn_counts_packets(c):
    packets, c.msn = edited(send(c), -1, {"aeth.msn": 4}), 4
    return packets


@trace("ack_unsent", B)
def ghost_ack(c):
    return [ack(150, 1), *good(c)]


@trace("ack_unsent", B)
def ack_plus_one(c):
    return [each.replace({"bth.psn": each.bth.psn + 1}) if each.aeth else each for each in good(c, 5)]


@trace("ack_unsent", B)
def ack_over_gap(c):
    first, _, *rest = send(c, 5000)
    return [first, *rest]


@trace("ack_unsent", B)
def ack_to_other_qp_and_psn(c):
    return [ack(0x670000, 1).replace({"bth.dest_qp": 0x990000})]


@trace("icrc_accepted", B)
def bad_icrc_acked(c):
    return edited(good(c), 0, icrc=1)


@trace("read_response", B, by_default=True)
def read_short(c):
    return edited(read(c, 100), 1, payload=bytes(60))


@trace("read_response", B, by_default=True)
def read_long(c):
    return edited(read(c, 2100), 3, payload=bytes(1000))


@trace("read_response", B)
def read_ends_early(c):
    request, first, *_ = read(c, 3000)
    return [request, first.replace({"bth.opcode": Opcode.RC_RDMA_READ_RESPONSE_ONLY})]


@trace("response_missing", B)
def read_lacks_middle(c):
    request, first, _, last = read(c, 3000)
    return [request, first, last]


@trace("response_missing", B)
def atomic_passed_over(c):
    return atomic(c)[:1]


@trace("response_opcode", B)
def read_answered_by_ack(c):
    return [read(c, 100)[0], ack(103, 2)]


@trace("response_opcode", B)
def atomic_answered_by_ack(c):
    return [atomic(c)[0], ack(103, 2)]


@trace("response_opcode", B, by_default=True)
def write_answered_by_read_resp(c):
    return [write(c, 4)[0], read(connect(psn=103), 4)[1].replace({"aeth.msn": 2})]


@trace("nak_repeated", B)
def nak_repeated(c):
    request = c.send(bytes(5000))
    nak = request.nak(at=1)
    return [request[0], request[2], nak, request[3], nak, request[4], nak, *request.resend(at=1), request.ack()]


@trace("nak_psn", B)
def nak_wrong_psn(c):
    request = c.send(bytes(5000))
    return [request[0], request[2], request.nak(at=2), *request.resend(at=1), request.ack()]


@trace("nak_psn", B)
def nak_after_ack(c):
    request = c.send(bytes(3000))
    return [*acked(request), request.nak(at=1)]


@trace("nak_psn", B)
def nak_in_sequence(c):
    request = c.send(b"abcd")
    return [*request, request.nak(), *acked(request)]


@trace("atomic_replay", B, by_default=True)
def dup_atomic_reexecuted(c):
    before, packets = good(c, 8), atomic(c)
    return [*before, *packets, *edited(packets, 1, {"atomicacketh.original_value": 6})]


@trace("rnr_opcode", B)
def rnr_for_plain_write(c):
    packets = good(c)
    return [packets[0], ack(103, 1, 0x21), *packets]


@trace("after_fatal", B, by_default=True)
def alive_after_fatal(c):
    request = c.write(b"abcd", **MEMORY)
    return [*request, request.nak(NakCode.REMOTE_ACCESS_ERROR)]
