"""Every RC operation between Soft-RoCE and the reference endpoint, with either as the requester, over a lossy wire."""

import time
from collections.abc import Iterator
from copy import deepcopy
from random import Random
from typing import NamedTuple

from ibwire import Packet
from ibwire.conformance import Device
from ibwire.craft import Completion, Connection, Endpoint, MemoryRegion, Request, Scoreboard
from ibwire.headers import AckKind
from lab.conformance.deviations import is_at_least
from lab.conformance.rxe import Rxe
from lab.guest import LabError

_LOSS, _PATIENCE_S = 0.1, 90
_HOST_PSN = 0xFFFFE0
# READs use the region's first half, which is written once, since a READ that is executed again sees later WRITEs.
_SECOND_HALF, _COUNTER, RECEIVE_BYTES = 4096, 8184, 4096
# From the verbs' `ibv_wr_opcode`.
_POSTED = {
    "WRITE": 0,
    "WRITE_IMM": 1,
    "SEND": 2,
    "SEND_IMM": 3,
    "READ": 4,
    "COMPARE_SWAP": 5,
    "FETCH_ADD": 6,
    "SEND_INV": 9,
}


class Work(NamedTuple):
    """A work request, as qp.c takes it. `operand` is the immediate data, what to add or what to compare with."""

    name: str
    length: int
    va: int
    r_key: int
    operand: int
    swap: int = 0

    @property
    def data(self) -> bytes:
        return bytes((self.operand % 256 + index) % 251 for index in range(self.length))

    @property
    def immediate(self) -> int | None:
        return self.operand if self.name.endswith("_IMM") else None

    @property
    def invalidate(self) -> int | None:
        return self.r_key if self.name == "SEND_INV" else None

    def build(self, connection: Connection) -> Request:
        where = {"va": self.va, "r_key": self.r_key}
        match self.name:
            case "WRITE" | "WRITE_IMM":
                return connection.write(self.data, immediate=self.immediate, **where)
            case "READ":
                return connection.read(self.length, **where)
            case "COMPARE_SWAP":
                return connection.compare_swap(self.operand, self.swap, **where)
            case "FETCH_ADD":
                return connection.fetch_add(self.operand, **where)
            case "ATOMIC_WRITE":
                return connection.atomic_write(self.data, **where)
        return connection.send(self.data, immediate=self.immediate, invalidate=self.invalidate)


def _list_work(device: Device, kernel: str, *, has_atomic_write: bool) -> Iterator[Work]:
    region, _, window = device.regions
    # The only key with which Linux answers the duplicate of an empty READ.
    empty_read_key = 0 if is_at_least(kernel, 6, 3) else region.r_key
    longest = 3 * device.mtu + 2
    yield Work("WRITE", longest, region.va, region.r_key, 1)
    for turn, length in enumerate((longest, 0, 2 * device.mtu, 3, device.mtu + 1, longest - 9)):
        for number, name in enumerate(("WRITE", "WRITE_IMM", "SEND", "SEND_IMM")):
            yield Work(name, length, region.va + _SECOND_HALF + 100 * turn, region.r_key, 0xCAFE00 + 4 * turn + number)
        yield Work("READ", length, region.va + turn, region.r_key if length else empty_read_key, 0)
        yield Work("FETCH_ADD", 8, region.va + _COUNTER, region.r_key, 10)
        yield Work("COMPARE_SWAP", 8, region.va + _COUNTER, region.r_key, 10, 1 << 40)
        if has_atomic_write:
            yield Work("ATOMIC_WRITE", 8, region.va + _COUNTER - 8, region.r_key, turn)
    yield Work("SEND_INV", device.mtu + 5, 0, window.r_key, 7)


def _predict(work: list[Work], region: MemoryRegion) -> tuple[list[tuple[object, ...]], list[tuple[object, ...]]]:
    """Do the work on `region` without any packets, and return what the requester and the responder must complete."""
    sent, received = [], []
    for each in work:
        operation, data, original = each.name.removesuffix("_IMM").removesuffix("_INV"), b"", None
        if operation in ("WRITE", "ATOMIC_WRITE"):
            region.write(each.va, each.data)
        elif operation == "READ":
            data = region.read(each.va, each.length)
        elif operation in ("FETCH_ADD", "COMPARE_SWAP"):
            original = int.from_bytes(region.read(each.va, 8), "little")
            swapped = each.swap if original == each.operand else original
            region.write(
                each.va, (original + each.operand if operation == "FETCH_ADD" else swapped).to_bytes(8, "little")
            )
        sent.append((operation, data, original, None, None))
        if operation == "SEND":
            received.append(("RECV", each.data, None, each.immediate, each.invalidate))
        elif each.immediate:
            received.append(("RECV_RDMA_WITH_IMM", b"", None, each.immediate, None))
    return sent, received


def _compare(side: str, found: list[Completion], due: list[tuple[object, ...]]) -> None:
    for number, (one, other) in enumerate(zip(found, due, strict=False), 1):
        if one.status or (one.opcode, one.data, one.original, one.immediate, one.invalidated_r_key) != other:
            raise LabError(f"the {side}'s completion {number} is {one} with {one.data[:16]!r}, not {other}")
    if len(found) != len(due):
        raise LabError(f"the {side} has {len(found)} completions, not {len(due)}")


class _Wire:
    """Drops packets in both directions, on the host's side of the recording."""

    def __init__(self, seed: int) -> None:
        self._random, self._deadline = Random(seed), time.monotonic() + _PATIENCE_S
        self.carried = self.lost = 0

    def carry(self, packets: list[Packet]) -> list[Packet]:
        if time.monotonic() > self._deadline:
            raise LabError(f"the work did not complete in {_PATIENCE_S} s")
        kept = [packet for packet in packets if self._random.random() >= _LOSS]
        self.carried, self.lost = self.carried + len(packets), self.lost + len(packets) - len(kept)
        return kept


def _finish(
    work: list[Work], device: Device, wire: _Wire, sent: list[Completion], received: list[Completion], memory: bytes
) -> str:
    region = deepcopy(device.regions[0])
    due_sent, due_received = _predict(work, region)
    _compare("requester", sent, due_sent)
    _compare("responder", received, due_received)
    if memory != region.data:
        raise LabError("the responder's memory is not what the work should leave")
    return f"{len(work)} work requests, with {wire.lost} of {wire.carried} packets lost"


def make_model(device: Device) -> Endpoint:
    model = Endpoint(device.end, device.tester, mtu=device.mtu, max_rd_atomic=device.max_rd_atomic)
    for region in device.regions:
        model.reg_mr(deepcopy(region))
    return model


def run_rxe_as_responder(rxe: Rxe, seed: int) -> str:
    """The scoreboard checks each response too. A receive is posted only after an RNR NAK."""
    device, wire = rxe.connect("responder", _HOST_PSN), _Wire(seed)
    endpoint = Endpoint(device.tester, device.end, mtu=device.mtu, max_rd_atomic=device.max_rd_atomic, timeout_ns=10**8)
    scoreboard = Scoreboard(make_model(device))
    # No FLUSH: Linux does not answer its duplicate, so it cannot survive the loss of its response.
    work = list(_list_work(device, rxe.kernel, has_atomic_write="ATOMIC_WRITE" in device.operations))
    for each in work:
        endpoint.post_send(each.build(endpoint.connection))
    sent, requests = list[Completion](), list[Packet]()
    while len(sent) < len(work):
        arrived = wire.carry(requests + endpoint.transmit(time.monotonic_ns()))
        for request in arrived:
            scoreboard.request(request)
        for response in (responses := rxe.exchange(arrived)):
            scoreboard.response(response)
            if response["aeth.kind"] == AckKind.RNR_NAK:
                rxe.command("recv", RECEIVE_BYTES)
                scoreboard.model.post_recv(RECEIVE_BYTES)
        scoreboard.finish()
        requests = [
            each for response in wire.carry(responses) for each in endpoint.receive(response, time.monotonic_ns())
        ]
        sent += endpoint.poll()
    region = device.regions[0]
    return _finish(work, device, wire, sent, rxe.poll(), device.read_memory(region.va, len(region.data)))


def run_rxe_as_requester(rxe: Rxe, seed: int) -> str:
    """The endpoint has regions like the guest's. A receive is posted only after an RNR NAK."""
    device, wire = rxe.connect("requester", _HOST_PSN), _Wire(seed)
    endpoint = Endpoint(device.tester, device.end, mtu=device.mtu)
    region, *_ = [endpoint.reg_mr(each) for each in deepcopy(device.regions)]
    work = list(_list_work(device, rxe.kernel, has_atomic_write=False))
    for each in work:
        rxe.command("send", _POSTED[each.name], *each[1:])
    sent, responses = list[Completion](), list[Packet]()
    while len(sent) < len(work):
        requests = wire.carry(rxe.exchange(wire.carry(responses)))
        responses = [each for request in requests for each in endpoint.receive(request)]
        if endpoint.error:
            raise LabError(endpoint.error)
        if any(each["aeth.kind"] == AckKind.RNR_NAK for each in responses):
            endpoint.post_recv(RECEIVE_BYTES)
        sent += rxe.poll()
    return _finish(work, device, wire, sent, endpoint.poll(), bytes(region.data))
