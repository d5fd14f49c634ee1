"""Finding the headers that a name stands for in a packet, for the layer operator and for a protocol's bytes."""

from functools import lru_cache

from ibwire.codec import registry
from ibwire.codec.spec import PlacedHeader, Spec
from ibwire.codec.stack import Stack
from ibwire.filters.tree import Field


@registry.clear_on_change
@lru_cache(maxsize=4096)
def find_layers(field: Field, stack: Stack) -> list[PlacedHeader]:
    """Return the headers that have a field, or that start a protocol, in the layers that the field has chosen."""
    entries, found = registry.lookup(field.name), list[PlacedHeader]()
    names = {entry.name.partition(".")[0] for entry in entries}
    previous = None
    for placed in stack.placed:
        # One protocol may be several headers in a row, as `infiniband` is the LRH, the GRH and the BTH.
        continues = isinstance(previous, Spec) and previous in entries and previous is not placed.spec
        if placed.spec.name in names and not continues:
            found.append(placed)
        previous = placed.spec
    runs = [[end if end > 0 else len(found) + 1 + end for end in run] for run in field.layers or [(1, -1)]]
    return [placed for layer, placed in enumerate(found, 1) if any(first <= layer <= last for first, last in runs)]
