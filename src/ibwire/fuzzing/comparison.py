"""A target's fields against ours."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ibwire.codec import registry
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.fields import Entry
from ibwire.codec.forms import Address, Numbers, Octets, Unsigned
from ibwire.errors import TargetError, UnknownNameError
from ibwire.fuzzing.targets import Fault
from ibwire.headers.rules import problems


def differences(packet: DecodedPacket, theirs: Any) -> Iterator[Fault]:
    """One for each field. None stands for an absent field, and a field that is left out is not compared."""
    if not isinstance(theirs, dict):
        raise TargetError(f"to be compared, a target must give a dict of fields by name, or None; not {theirs!r:.60}")
    # A difference on a sound packet is another matter than the same one on a damaged packet.
    is_sound = not packet.stop and all(problem.severity == "info" for problem in problems(packet))
    for name, value in theirs.items():
        entry, ours = _entry(name), packet[name]
        value = _as_ours(entry, value)
        if value != ours:
            shown = ["absent" if each is None else _shown(entry, each) for each in (value, ours)]
            place = name if is_sound else f"{name}, in a malformed packet"
            yield Fault("difference", place, f"the target has {shown[0]}, and ibwire {shown[1]}")


def _entry(name: str) -> Entry:
    try:
        entry = registry.lookup(name)[0]
    except UnknownNameError as error:
        raise TargetError(f"in the target's fields, {error}") from None
    if not isinstance(entry, Entry) or entry.group == "frame":
        raise TargetError(f"in the target's fields, {name} is no field of a packet")
    return entry


def _as_ours(entry: Entry, value: Any) -> Any:
    """JSON has no bytes, and an address has many spellings."""
    with suppress(TypeError, ValueError):
        match entry.form, value:
            case Unsigned(), str():
                return entry.names[value] if value in entry.names else int(value, 0)
            case Octets(), str() | bytes():
                data = value if isinstance(value, bytes) else bytes.fromhex(value.replace(":", ""))
                return data or (None if entry.attribute == "data" else data)
            case Address() | Numbers(), _ if value is not None:
                return entry.form.value(entry.form.raw(value))
    return value


def _shown(entry: Entry, value: Any) -> str:
    with suppress(TypeError, ValueError, AttributeError):
        value = entry.text(value)
    return f"{value!s:.48}" + "…" * (len(str(value)) > 48)
