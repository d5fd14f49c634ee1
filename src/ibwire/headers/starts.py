"""Rules out, from one field and without decoding, the links whose packets cannot start with some bytes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ibwire.codec.decoder import roce_on
from ibwire.codec.graph import entry_edges
from ibwire.codec.places import Bits, Placed
from ibwire.codec.spec import Spec
from ibwire.codec.walk import Extras
from ibwire.headers import FlowControl, IPoIB, IPoIBCapture
from ibwire.headers.flow_control import LinkOp

# A field of no bits, which always reads as 0.
_ANY_BYTES = {Bits(0, 0, 0, 0): {0}}


class LinkFilter:
    """Keeps a link if its first header has the right version or, with no version, announces a known header."""

    def __init__(self, links: Sequence[str], udp_ports: Iterable[int]) -> None:
        extras = roce_on(*udp_ports)
        self._tests = [
            (link, bits, values)
            for link in links
            for edge in entry_edges(link)
            for bits, values in _expected_values(edge.chain[0], 0, extras).items()
        ]
        self.size = max((bits.stop for _, bits, _ in self._tests), default=0)

    def links_for(self, start: bytes) -> list[str]:
        """Return the links that remain, given the first `size` bytes."""
        return [link for link, bits, values in self._tests if bits.read(start) in values]


def _expected_values(spec: Spec, start: int, extras: Extras) -> dict[Bits, set[int]]:
    """Return fields of which at least one has a listed value, in any packet that has this header at `start`."""
    placed = Placed(spec, start)
    if version := spec.fields.get("version"):
        return {placed.bits(version): {version.default}}
    if spec.cls is FlowControl:
        return {placed.bits(spec.fields["op"]): set(LinkOp)}
    if spec.cls is IPoIBCapture:
        return _expected_values(IPoIB._spec, placed.stop, extras)
    edges = [*spec.edges, *(edge for parent, edge in extras if parent is spec)]
    if not edges or not all(edge.when for edge in edges):
        return _ANY_BYTES
    values = defaultdict(set)
    for name, value in (next(iter(edge.when.items())) for edge in edges):
        values[placed.bits(spec.fields[name])].add(value)
    return values
