"""A rule of the suite, and the result of running it on a device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal
from unittest import SkipTest

from ibwire.codec.packet import Packet
from ibwire.conformance.bench import Bench, Device
from ibwire.errors import ConformanceError


@dataclass(frozen=True)
class Result:
    """The verdict on one rule. `reason` says why it failed or was skipped, and `packets` are those of both ends."""

    rule: str
    status: Literal["passed", "failed", "skipped"]
    reason: str
    packets: list[Packet] = field(repr=False)

    def __str__(self) -> str:
        return f"{self.status:8}{self.rule}" + (f": {self.reason}" if self.reason else "")


class Rule:
    """One thing that a responder must do, and the packets that test it.

    Both methods take `connect(psn)`, which resets the device to expect that PSN first and returns a `Device`.
    A rule that draws several fatal NAKs calls it again after each.
    """

    name: str
    description: str

    def __init__(self, name: str, description: str, play: Callable[[Bench], None], psn: int) -> None:
        self.name, self.description, self._play, self._psn = name, description, play, psn

    def __repr__(self) -> str:
        return self.name

    def run(self, connect: Callable[[int], Device]) -> Result:
        """Test the device, and return the verdict."""
        bench = Bench(lambda: connect(self._psn))
        try:
            self._play(bench)
            bench.check_state()
        except ConformanceError as error:
            where = "" if bench.bit is None else f"at bit {bench.bit}: "
            return Result(self.name, "failed", f"{where}{error}", bench.packets)
        except SkipTest as skip:
            return Result(self.name, "skipped", str(skip), bench.packets)
        return Result(self.name, "passed", "", bench.packets)

    def check(self, connect: Callable[[int], Device]) -> None:
        """Test the device as a test does: raise ConformanceError, or unittest.SkipTest, which pytest also honours."""
        __tracebackhide__ = True
        result = self.run(connect)
        if result.status == "skipped":
            raise SkipTest(result.reason)
        if result.status == "failed":
            lines = [" ".join(each.summary() for each in (p.bth, p.aeth) if each) for p in result.packets[-8:]]
            raise ConformanceError("\n".join([self.description, result.reason, "The last packets:", *lines]))
