"""How a field may identify someone. The anonymiser maps such a field, and zeroes all that is not declared safe."""

from dataclasses import dataclass


# A subclass with no field inherits all that it needs, and each `dataclass` slows the import.
@dataclass(frozen=True)
class Identity:
    """What kind of thing a field gives away."""


class Host(Identity):
    """A MAC address, an IP address, a GUID or a GID. Implied by the address constructs."""


class HardwareAddress(Host):
    """A MAC address, or an IPoIB link address, whose flags and QPN are kept."""


class ServiceId(Identity):
    """A service ID, which may be a GUID. Several such fields in one header are the parts of one ID."""


class TransactionId(Identity):
    """A MAD's transaction ID, in which the sender may put anything."""


class Subnet(Identity):
    """The upper half of a GID."""


class Label(Identity):
    """A name that people gave to a machine. Implied by `text_of`."""


class Memory(Identity):
    """An address in memory. The distances between such addresses are kept."""


@dataclass(frozen=True)
class Key(Identity):
    """A secret number. Its top bit is kept if that is a flag; `common` values of the rest are no secret."""

    has_flag: bool = False
    common: tuple[int, ...] = (0,)


class Nobody(Identity):
    """Bytes that are kept, as the integers of a safe header are."""


class Content(Identity):
    """The application's data, which is zeroed as a payload is."""
