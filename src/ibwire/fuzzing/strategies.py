"""hypothesis strategies for headers and packets, derived from the registry."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from hypothesis import strategies as st

from ibwire.headers import BTH, GRH, LRH, RETH, UDP, VLAN, Ethernet, IPv4, IPv6
from ibwire.headers.operations import MTUS, OPERATIONS, Payload, chain
from ibwire.registry.fields import Field
from ibwire.registry.forms import Unsigned
from ibwire.registry.header import Header
from ibwire.registry.packet import Packet
from ibwire.registry.roles import Sizer

H = TypeVar("H", bound=Header)

# What carries a BTH, by the name of the encapsulation.
CARRIERS: dict[str, Sequence[type[Header]]] = {
    "native": (LRH,),
    "native-grh": (LRH, GRH),
    "roce-v1": (Ethernet, GRH),
    "roce-v2": (Ethernet, IPv4, UDP),
    "roce-v2-vlan": (Ethernet, VLAN, IPv4, UDP),
    "roce-v2-ipv6": (Ethernet, IPv6, UDP),
}

_LONGEST_TAIL = 40


def values(member: Field, size: int | None = None) -> st.SearchStrategy[Any]:
    """Anything that fits a field. One of variable size needs its `size` in bytes."""
    form = member.form
    if size == 0 and member.may_be_none:
        return st.none()
    if isinstance(form, Unsigned):
        return st.integers(0, 2**form.bits - 1)
    size = size or 0 if form.bits is None else form.bits // 8
    return st.binary(min_size=size, max_size=size).map(form.value)


@st.composite
def any_headers(draw: st.DrawFn, cls: type[H]) -> H:
    """Every field given, with any value that fits. Only the header's own size is sure to be right."""
    spec, fields = cls._spec, {}
    for member in spec.fixed:
        strategy = values(member)
        if isinstance(member.role, Sizer):
            extents = [each.extent for each in spec.tail if each.extent and each.extent.sizer == member.attribute]
            counts = range(2 ** (member.form.bits or 0))
            strategy = st.sampled_from([n for n in counts if all(0 <= e.size(n) <= _LONGEST_TAIL for e in extents)])
        fields[member.attribute] = draw(strategy)
    for member, size in zip(spec.tail, spec.tail_sizes(lambda sizer: fields[sizer.attribute]), strict=True):
        fields[member.attribute] = draw(values(member, size))
    return cls(**fields)


def valid_headers(cls: type[H], fixed: Mapping[str, Any] | None = None) -> st.SearchStrategy[H]:
    """Versions, reserved bits and options at their defaults, computed fields left out, and all else free."""
    free = {
        member.attribute: values(member)
        for member in cls._spec.fixed
        if not member.role and not member.attribute.startswith(("version", "reserved"))
    }
    return st.builds(cls, **free | {name: st.just(value) for name, value in (fixed or {}).items()})


def payloads(allowed: Payload) -> st.SearchStrategy[bytes]:
    # A short pattern, repeated, keeps long payloads cheap to draw and to shrink.
    sizes = [size for size in (*range(65), *MTUS, MTUS[-1] - 1) if size in allowed.sizes]
    patterns = st.binary(min_size=1, max_size=8)
    return st.builds(lambda size, pattern: (pattern * size)[:size], st.sampled_from(sizes), patterns)


@st.composite
def rdma_packets(draw: st.DrawFn, encapsulation: str | None = None, opcode: int | None = None) -> Packet:
    """Packets with the headers and the payload that their opcode calls for."""
    carriers = CARRIERS[encapsulation or draw(st.sampled_from(list(CARRIERS)))]
    opcode = draw(st.sampled_from(list(OPERATIONS))) if opcode is None else opcode
    classes: list[type[Header]] = [*carriers, BTH, *chain(opcode)]
    allowed = OPERATIONS[opcode].payload
    payload = draw(payloads(allowed))
    fixed: dict[type[Header], dict[str, Any]] = {BTH: {"opcode": opcode}}
    if RETH in classes and allowed in (Payload.MTU, Payload.NONE):
        fixed[RETH] = {"dma_length": draw(st.integers(len(payload) + 1, 2**31))}
    for cls, following in zip(carriers, classes[1:], strict=False):
        fixed[cls] = dict(cls._spec.edges_to(following._spec)[0].when)
    return Packet([draw(valid_headers(cls, fixed.get(cls))) for cls in classes], payload)
