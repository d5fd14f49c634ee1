"""How a field may identify someone. The anonymiser maps such a field, and zeroes all that is not declared safe."""

from dataclasses import dataclass


class Identity:
    """What kind of thing a field gives away."""


@dataclass(frozen=True)
class Host(Identity):
    """A MAC address, an IP address, a GUID or a GID. Implied by the address constructs."""


@dataclass(frozen=True)
class HardwareAddress(Host):
    """A MAC address, or an IPoIB link address, whose flags and QPN are kept."""


@dataclass(frozen=True)
class ServiceId(Identity):
    """A service ID, which may be a GUID. Several such fields in one header are the parts of one ID."""


@dataclass(frozen=True)
class TransactionId(Identity):
    """A MAD's transaction ID, in which the sender may put anything."""


@dataclass(frozen=True)
class Subnet(Identity):
    """The upper half of a GID."""


@dataclass(frozen=True)
class Label(Identity):
    """A name that people gave to a machine. Implied by `text_of`."""


@dataclass(frozen=True)
class Memory(Identity):
    """An address in memory. The distances between such addresses are kept."""


@dataclass(frozen=True)
class Key(Identity):
    """A secret number. Its top bit is kept if that is a flag; `common` values of the rest are no secret."""

    has_flag: bool = False
    common: tuple[int, ...] = (0,)


@dataclass(frozen=True)
class Nobody(Identity):
    """Bytes that are kept, as the integers of a safe header are."""


@dataclass(frozen=True)
class Content(Identity):
    """The application's data, which is zeroed as a payload is."""
