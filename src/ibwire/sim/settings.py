"""What a scenario can be told. Each setting is declared once, and the command's options are made from these."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from ibwire.errors import SimulationError
from ibwire.units import parse_distance, parse_duration, parse_rate, parse_share, parse_size, parse_whole

MOST_PACKETS = 50_000_000
# About the least that a packet has.
_HEADERS = 32

T = TypeVar("T")
N = TypeVar("N", int, float)


class Kind(NamedTuple, Generic[T]):
    metavar: str
    # Raises ValueError, with a message for the user.
    parse: Callable[[str], T]
    choices: tuple[str, ...] = ()


def setting(kind: Kind[Any], default: str | None, doc: str, *, repeats: bool = False) -> Any:
    """`default` is as a user would type it. One that `repeats` is a tuple, with a value for each time it is given."""
    value = None if default is None else kind.parse(default)
    if repeats:
        value = () if default is None else (value,)
    return field(default=value, metadata={"kind": kind, "default": default, "doc": doc, "repeats": repeats})


def changed(base: "type[Settings]", name: str, default: str) -> Any:
    """An inherited setting, with another default."""
    declared = base.__dataclass_fields__[name].metadata
    return setting(declared["kind"], default, declared["doc"], repeats=declared["repeats"])


def flag_of(name: str) -> str:
    return "--" + re.sub("_(ns|bytes|metres)$", "", name).replace("_", "-")


def require(holds: bool, message: str) -> None:
    if not holds:
        raise SimulationError(message)


def _between(metavar: str, parse: Callable[[str], N]) -> Callable[[str, str], Kind[N]]:
    def kind(least: str, most: str) -> Kind[N]:
        def parse_between(text: str) -> N:
            if not parse(least) <= (value := parse(text)) <= parse(most):
                raise ValueError(f"{text!r} is not between {least} and {most}")
            return value

        return Kind(metavar, parse_between)

    return kind


number = _between("N", parse_whole)
duration = _between("TIME", parse_duration)
size = _between("SIZE", parse_size)
share = _between("SHARE", parse_share)
RATE = _between("RATE", parse_rate)("100M", "3.2T")
DISTANCE = _between("LENGTH", parse_distance)("0m", "1000km")
DURATION = duration("1us", "1s")
CHANCE = share("0", "100%")


def one_of(*choices: T) -> Kind[T]:
    by_name = {str(choice): choice for choice in choices}

    def parse(text: str) -> T:
        if (name := text.strip().lower()) not in by_name:
            raise ValueError(f"{text!r} is not one of {', '.join(by_name)}")
        return by_name[name]

    return Kind(f"[{'|'.join(by_name)}]", parse, tuple(by_name))


def several(kind: Kind[T], most: int) -> Kind[tuple[T, ...]]:
    def parse(text: str) -> tuple[T, ...]:
        if len(items := re.split(r"\s*,\s*", text.strip())) > most:
            raise ValueError(f"there are {len(items)} values, and there may be {most}")
        return tuple(map(kind.parse, items))

    return Kind(f"{kind.metavar},...", parse, kind.choices)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A scenario's subclass has the help of its command as its docstring."""

    duration_ns: int = setting(DURATION, "1ms", "How long to simulate.")
    seed: int = setting(number("0", "0xffffffffffffffff"), "1", "The same seed and options give the same run.")
    # Whether the capture has both Ethernet and InfiniBand.
    needs_pcapng: ClassVar[bool] = False

    def limit(self, offered: float, payload: int, link_packets: float = 0) -> None:
        """Refuse a run that would take hours. `offered` is all hosts' bits a second, and `payload` that of a packet."""
        packets = offered * self.duration_ns / (8 * 10**9 * (payload + _HEADERS)) + link_packets
        require(
            packets <= MOST_PACKETS,
            f"that is about {packets:,.0f} packets, past the limit of {MOST_PACKETS:,}: shorten --duration",
        )
