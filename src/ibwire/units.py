"""Parsing and formatting rates, durations, sizes and counts."""

import re
from collections.abc import Mapping
from fractions import Fraction

_PREFIXES = {"T": 10**12, "G": 10**9, "M": 10**6, "K": 10**3, "": 1}


def parse_whole(text: str) -> int:
    """Parse an integer such as "17" or "0x11"."""
    if not re.fullmatch(r"\s*(-?[0-9]{1,20}|0x[0-9a-f]{1,16})\s*", text, re.IGNORECASE):
        raise ValueError(f"{text!r} is not a whole number")
    return int(text, 16 if "x" in text.lower() else 10)


def parse_rate(text: str) -> int:
    """Parse a link rate such as "400G", "2.5 Gb/s", "100GbE" or "25e9" into bits per second."""
    pattern = r"(\d{1,15}(?:\.\d{1,9})?(?:e\d\d?)?)\s*([tgmk]?)(?:bps|bit/s|bit|b/s|be|e|b)?"
    match = re.fullmatch(pattern, text.strip(), re.ASCII | re.IGNORECASE)
    if match and re.search(r"B(/s|ps)?$", text.strip()):
        raise ValueError(f"{text!r} reads as bytes; give a link rate in bits, such as 400G")
    rate = int(Fraction(match[1]) * _PREFIXES[match[2].upper()]) if match else 0
    if rate < 10**6:
        raise ValueError(f"{text!r} is not a link rate; write it like 400G or 2.5Gb/s")
    return rate


def parse_duration(text: str) -> int:
    """Parse a duration such as "2ms", "1.5 µs", "5min" or "0" into nanoseconds."""
    units = {"ns": 1, "us": 10**3, "μs": 10**3, "ms": 10**6, "s": 10**9}
    units |= {"m": 60 * 10**9, "min": 60 * 10**9, "h": 3600 * 10**9}
    return round(_parse_quantity(text, units, "a time; write it like 500us or 2ms"))


def parse_seconds(value: float | str) -> int:
    """Parse a duration into nanoseconds, as `parse_duration` does, but take a bare number as seconds."""
    text = f"{value:.9f}" if isinstance(value, float) else str(value)
    return parse_duration(f"{text}s" if text.strip()[-1:].isdigit() else text)


def parse_interval(value: float | str) -> int:
    """Parse the length of the intervals of a table into nanoseconds."""
    if not 10**3 <= (ns := parse_seconds(value)) <= 10**18:
        raise ValueError(f"{value!r} is not an interval; write one of a microsecond or more, like 100us")
    return ns


def parse_size(text: str) -> int:
    """Parse a size such as "4096", "64KB" or "1 MiB" into bytes. As is usual for buffers, a KB is 1,024."""
    scales = {"k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
    units = {"": 1, "b": 1} | {prefix + unit: scale for prefix, scale in scales.items() for unit in ("", "b", "ib")}
    return round(_parse_quantity(text, units, "a size; write it like 4096 or 64KB"))


def parse_distance(text: str) -> float:
    """Parse a distance such as "100", "100m" or "2 km" into metres."""
    return float(_parse_quantity(text, {"": 1, "m": 1, "km": 1000}, "a length; write it like 100m or 2km"))


def parse_share(text: str) -> float:
    """Parse "40%" or "0.4" into a fraction."""
    return float(_parse_quantity(text, {"": 1, "%": Fraction(1, 100)}, "a share; write it like 40% or 0.4"))


def _parse_quantity(text: str, units: Mapping[str, int | Fraction], expected: str) -> Fraction:
    match = re.fullmatch(
        r"((?:[0-9]{1,15}(?:\.[0-9]{1,12})?|\.[0-9]{1,12})(?:e-?[0-9])?)\s*(\D*)", text.strip().casefold()
    )
    if not match or (match[2] not in units and (match[2] or Fraction(match[1]))):
        raise ValueError(f"{text!r} is not {expected}")
    return Fraction(match[1]) * units.get(match[2], 0)


def format_rate(bits_per_second: int) -> str:
    prefix, scale = next(item for item in _PREFIXES.items() if bits_per_second >= item[1] or not item[0])
    return f"{bits_per_second / scale:.4g} {prefix.replace('K', 'k')}b/s"


def format_duration(ns: float) -> str:
    """Format nanoseconds in the largest unit that fits, to four significant figures."""
    for unit, scale in (("s", 1e9), ("ms", 1e6), ("µs", 1e3)):
        if ns >= scale:
            return f"{ns / scale:.4g} {unit}"
    return f"{ns:.4g} ns"


def format_bytes(size: int) -> str:
    """Format a size in bytes with a decimal prefix (1 kB is 1,000), to four significant figures."""
    prefix, scale = next(item for item in _PREFIXES.items() if size >= item[1] or not item[0])
    return f"{size / scale:.4g} {prefix.replace('K', 'k')}B"


def counted(count: int, noun: str, plural: str = "") -> str:
    """Format a count with its noun, as in "1 frame" or "1,200 frames"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
