"""Declares the settings of scenarios. Each is declared once, and the command's options are generated from it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from ibwire.errors import SimulationError
from ibwire.units import parse_distance, parse_duration, parse_rate, parse_share, parse_size, parse_whole

_MAX_PACKETS = 50_000_000
# Roughly the fewest header bytes that a packet has.
_MIN_HEADER_BYTES = 32

T = TypeVar("T")
N = TypeVar("N", int, float)


class ValueType(NamedTuple, Generic[T]):
    """How a setting's value is parsed, shown in the help, and completed by the shell."""

    metavar: str
    # Raises ValueError, with a message for the user.
    parse: Callable[[str], T]
    choices: tuple[str, ...] = ()


def setting(value_type: ValueType[Any], default: str | None, doc: str, *, repeats: bool = False) -> Any:
    """Declare a dataclass field as a setting, with `default` written as a user would type it.

    A setting that `repeats` is a tuple, with one value for each time that its option is given.
    """
    value = None if default is None else value_type.parse(default)
    if repeats:
        value = () if default is None else (value,)
    return field(default=value, metadata={"type": value_type, "default": default, "doc": doc, "repeats": repeats})


def override_default(base: "type[Settings]", name: str, default: str) -> Any:
    """Redeclare an inherited setting with a different default."""
    declared = base.__dataclass_fields__[name].metadata
    return setting(declared["type"], default, declared["doc"], repeats=declared["repeats"])


def format_flag(name: str) -> str:
    """Return a setting's command-line flag, which omits the unit: `--duration` for `duration_ns`."""
    return "--" + re.sub("_(ns|bytes|metres)$", "", name).replace("_", "-")


def require(condition: bool, message: str) -> None:
    if not condition:
        raise SimulationError(message)


def _define_range(metavar: str, parse: Callable[[str], N]) -> Callable[[str, str], ValueType[N]]:
    def make_type(minimum: str, maximum: str) -> ValueType[N]:
        def parse_in_range(text: str) -> N:
            if not parse(minimum) <= (value := parse(text)) <= parse(maximum):
                raise ValueError(f"{text!r} is not between {minimum} and {maximum}")
            return value

        return ValueType(metavar, parse_in_range)

    return make_type


# Each takes the lowest and the highest value, as a user would type them.
int_range = _define_range("N", parse_whole)
duration_range = _define_range("TIME", parse_duration)
size_range = _define_range("SIZE", parse_size)
fraction_range = _define_range("SHARE", parse_share)
RATE = _define_range("RATE", parse_rate)("100M", "3.2T")
DISTANCE = _define_range("LENGTH", parse_distance)("0m", "1000km")
DURATION = duration_range("1us", "1s")
PROBABILITY = fraction_range("0", "100%")


def one_of(*choices: T) -> ValueType[T]:
    by_name = {str(choice): choice for choice in choices}

    def parse(text: str) -> T:
        if (name := text.strip().lower()) not in by_name:
            raise ValueError(f"{text!r} is not one of {', '.join(by_name)}")
        return by_name[name]

    return ValueType(f"[{'|'.join(by_name)}]", parse, tuple(by_name))


def list_of(value_type: ValueType[T], maximum: int) -> ValueType[tuple[T, ...]]:
    """Return the type of a comma-separated list of at most `maximum` values."""

    def parse(text: str) -> tuple[T, ...]:
        if len(items := re.split(r"\s*,\s*", text.strip())) > maximum:
            raise ValueError(f"there are {len(items)} values, and the limit is {maximum}")
        return tuple(map(value_type.parse, items))

    return ValueType(f"{value_type.metavar},...", parse, value_type.choices)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings that every scenario has. A subclass's docstring is the help of its command."""

    duration_ns: int = setting(DURATION, "1ms", "How long to simulate.")
    seed: int = setting(int_range("0", "0xffffffffffffffff"), "1", "The same seed and options give the same run.")
    # Whether the capture has both Ethernet and InfiniBand.
    needs_pcapng: ClassVar[bool] = False

    def check_packet_count(self, offered_rate: float, payload_size: int, link_packets: float = 0) -> None:
        """Refuse a run that would take hours. `offered_rate` is the bits per second of all hosts together."""
        packets = offered_rate * self.duration_ns / (8 * 10**9 * (payload_size + _MIN_HEADER_BYTES)) + link_packets
        require(
            packets <= _MAX_PACKETS,
            f"that is about {packets:,.0f} packets, past the limit of {_MAX_PACKETS:,}: shorten --duration",
        )
