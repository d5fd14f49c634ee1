"""What the suite knows of a device, and the test bench that plays packets to it and to a scoreboard."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass
from random import Random
from typing import Any
from unittest import SkipTest

from ibwire.codec.packet import Buffer, Packet
from ibwire.craft.connection import Connection, End, Link, Request
from ibwire.craft.endpoint import Endpoint, is_response
from ibwire.craft.responder import REQUIRED_ACCESS
from ibwire.craft.scoreboard import Scoreboard
from ibwire.craft.verbs import Completion, MemoryRegion
from ibwire.errors import ConformanceError, EncodeError
from ibwire.headers import BTH, VLAN, AckKind, NakCode
from ibwire.transport.psn_and_opcodes import OPCODE_INFO

_USUAL_OPERATIONS = ("SEND", "WRITE", "READ", "COMPARE_SWAP", "FETCH_ADD", "IMMEDIATE")
_OPERATIONS = (*_USUAL_OPERATIONS, "ATOMIC_WRITE", "FLUSH")
# The rules use this many MTUs at the start of a region, and a few bytes at its end.
_MTUS_USED, _TAIL = 4, 16


@dataclass(frozen=True)
class Device:
    """A responder that has just been reset: the queue pair `end`, connected to `tester` and expecting its `psn`.

    `exchange` gives it packets back to back, and returns all that it sends until it is idle. `regions` describe its
    memory as it is now. The first has at least four MTUs, and allows all of `operations`.
    """

    exchange: Callable[[list[Packet]], Iterable[Packet | Buffer]]
    end: End
    tester: End
    regions: Sequence[MemoryRegion]
    _: KW_ONLY
    mtu: int = 1024
    link: Link | None = None
    vlan: int | VLAN | None = None
    p_key: int = BTH().p_key
    operations: Collection[str] = _USUAL_OPERATIONS
    max_rd_atomic: int = 1
    min_rnr_timer: int | None = None
    msn_bits: int = 10
    post_recv: Callable[[int], object] | None = None
    poll: Callable[[], Iterable[Completion]] | None = None
    read_memory: Callable[[int, int], Buffer] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.operations, str) or not set(self.operations) <= set(_OPERATIONS):
            raise EncodeError(f"operations must be a list out of {', '.join(_OPERATIONS)}, not {self.operations!r}")
        if self.msn_bits not in range(1, 25):
            raise EncodeError(f"msn_bits must be 1 to 24, not {self.msn_bits!r}")
        if not self.regions or len(self.regions[0].data) < _MTUS_USED * self.mtu or self.regions[0].va % 8:
            raise EncodeError(f"the first memory region needs {_MTUS_USED * self.mtu} bytes, at a multiple of 8")
        for operation, access in REQUIRED_ACCESS.items():
            if operation in self.operations and access not in self.regions[0].access:
                raise EncodeError(f"the first memory region must allow {access.name}, for {operation}")


class Bench:
    """One rule's connection to a device. A request that the device does not support skips the rule."""

    def __init__(self, connect: Callable[[], Device]) -> None:
        self._connect = connect
        # The bit that the rule is testing, for its failure to name.
        self.bit: int | None = None
        self._reset()

    def _reset(self) -> None:
        if not isinstance(device := self._connect(), Device):
            raise EncodeError(f"connect must return a Device, not {type(device).__name__}")
        self.device, self.mtu = device, device.mtu
        options: dict[str, Any] = {"mtu": device.mtu, "link": device.link, "vlan": device.vlan, "p_key": device.p_key}
        self.connection = Connection(device.tester, device.end, **options)
        self.model = Endpoint(device.end, device.tester, max_rd_atomic=device.max_rd_atomic, **options)
        self.regions = [self.model.reg_mr(deepcopy(region)) for region in device.regions]
        self.region = self.regions[0]
        self.packets: list[Packet] = []
        self._scoreboard, self._random = Scoreboard(self.model), Random(0)

    def each_bit(self, width: int) -> Iterator[int]:
        """Yield the mask of each bit of a field. The device is reset after each fatal NAK."""
        for bit in range(width):
            if self.model.error:
                self.check_state()
                self._reset()
            self.bit = bit
            yield 1 << bit
        self.bit = None

    # Requests, at an offset into the first region

    def make_data(self, length: int) -> bytes:
        return self._random.randbytes(length)

    def locate(self, offset: int = 0) -> dict[str, Any]:
        return {"va": (self.region.va + offset) % (1 << 64), "r_key": self.region.r_key}

    def write(self, length: int = 8, offset: int = 0, **options: Any) -> Request:
        return self.connection.write(self.make_data(length), **self.locate(offset) | options)

    def read(self, length: int = 8, offset: int = 0, **options: Any) -> Request:
        return self.connection.read(length, **self.locate(offset) | options)

    def fetch_add(self, add: int = 1, offset: int = 0, **options: Any) -> Request:
        return self.connection.fetch_add(add, **self.locate(offset) | options)

    def send(self, length: int = 8, **options: Any) -> Request:
        return self.connection.send(self.make_data(length), **options)

    def fill(self) -> None:
        """Write bytes that all differ from their neighbours, so that a READ of the wrong ones shows."""
        self.play(*self.write(_MTUS_USED * self.mtu))

    def store(self, value: int) -> None:
        self.play(*self.connection.write(value.to_bytes(8, self.region.byte_order), **self.locate()))

    def post_recv(self, length: int | None = None) -> None:
        if not self.device.post_recv:
            raise SkipTest("the device has no post_recv")
        length = _MTUS_USED * self.mtu if length is None else length
        self.device.post_recv(length)
        self.model.post_recv(length)

    # Playing

    def play(self, *packets: Packet) -> list[Packet]:
        """Send packets one at a time, and return the responses, which the scoreboard has checked."""
        return [response for packet in packets for response in self.burst(packet)]

    def burst(self, *packets: Packet) -> list[Packet]:
        """Send packets back to back, and return the responses, which the scoreboard has checked."""
        for packet in packets:
            info = OPCODE_INFO.get(packet.bth.opcode)
            if info and not info.response:
                self.require(info.operation, *["IMMEDIATE"] * bool(packet.immdt))
            self._scoreboard.request(packet)
        responses = self._exchange(packets)
        for response in responses:
            self._scoreboard.response(response)
        self._scoreboard.finish()
        return [each for each in responses if each.bth and is_response(each)]

    def _exchange(self, packets: Sequence[Packet]) -> Sequence[Packet]:
        self.packets += packets
        sent = self.device.exchange(list(packets))
        if not isinstance(sent, Iterable) or isinstance(sent, Packet | Buffer):
            raise EncodeError(f"exchange must return a list of packets, not {type(sent).__name__}")
        responses = [self.model._decode(each) for each in sent]
        self.packets += responses
        return responses

    def refuse(self, code: NakCode, *packets: Packet) -> None:
        """Send packets, of which the last must get a NAK with this code."""
        responses = self.play(*packets)
        self.expect(bool(responses) and responses[-1]["aeth.nak_code"] == code, f"no NAK with the code {code.name}")

    def refuse_or_drop(self, packet: Packet) -> None:
        """Send a packet that must get a fatal NAK or no response. The model, which would choose one, never sees it."""
        for response in self._exchange([packet]):
            if response.bth and is_response(response):
                is_fatal = response["aeth.kind"] == AckKind.NAK and response.aeth.code != NakCode.PSN_SEQUENCE_ERROR
                self.expect(is_fatal, f"{response.bth.summary()}: the request must be dropped, or get a fatal NAK")
                self.model._qp.error = "the device sent a fatal NAK"

    def require(self, *operations: str) -> None:
        for operation in operations:
            if operation not in self.device.operations:
                raise SkipTest(f"the device has no {operation}")

    def expect(self, condition: bool, failure: str) -> None:
        if not condition:
            raise ConformanceError(failure)

    # The device's state

    def check_state(self) -> None:
        """Compare the device's completions and memory with the model's, by every means that the device has."""
        self.check_completions()
        span, size = _MTUS_USED * self.mtu, len(self.region.data)
        if read_memory := self.device.read_memory:
            for region in self.regions:
                for offset, length in ((0, span), (max(0, len(region.data) - _TAIL), _TAIL)):
                    due = region.data[offset : offset + length]
                    self._compare_memory(region.va + offset, bytes(read_memory(region.va + offset, len(due))), due)
        if "READ" in self.device.operations and not self.model.error:
            self.connection.psn = self.model._responder.window.expected
            try:
                self.play(*self.read(span), *self.read(_TAIL, size - _TAIL))
            except ConformanceError as error:
                raise ConformanceError(f"in the final READ of the region: {error}") from None

    def check_completions(self) -> None:
        if self.device.poll:
            found, due = list(self.device.poll()), self.model.poll()
            self.expect(len(found) == len(due), f"the device has {len(found)} completions, not {len(due)}")
            for one, other in zip(found, due, strict=True):
                # Devices choose their own `wr_id`, and the status of an error.
                if one.status or other.status:
                    self.expect(
                        bool(one.status and other.status), f"a completion is {one.status!r}, not {other.status!r}"
                    )
                    continue
                for name, value in vars(other).items():
                    if name not in ("data", "wr_id") and (got := getattr(one, name)) != value:
                        raise ConformanceError(f"a completion's {name} is {got!r}, not {value!r}")
                self.expect(
                    one.data == other.data, f"a receive of {other.byte_len} bytes holds other bytes than were sent"
                )

    def _compare_memory(self, va: int, found: bytes, due: bytearray) -> None:
        if len(found) != len(due):
            raise EncodeError(f"read_memory returned {len(found)} bytes, not {len(due)}")
        if found != due:
            offset = next(at for at in range(len(due)) if found[at] != due[at])
            raise ConformanceError(f"memory at {va + offset:#x} holds {found[offset]:#04x}, not {due[offset]:#04x}")
