"""Text in `ibnetdiscover`'s format is a sound fabric or a `CaptureError`, and what ibwire writes of it reads back."""

import io
from collections.abc import Iterator
from pathlib import Path
from random import Random

import ibwire
from ibwire.cli.render.topology import format_ibnetdiscover
from ibwire.fabric import Fabric
from targets.sweeps import assert_sound


def promise(data: bytes) -> None:
    try:
        # A form feed starts a later file.
        fabric = ibwire.topology(*(io.BytesIO(b"# Topology file\n" + part) for part in data.split(b"\f", 1)))
    except ibwire.CaptureError:
        return
    assert_sound(fabric)
    lines = list(format_ibnetdiscover(fabric))
    if max(map(len, lines)) < 1000:
        assert _links(ibwire.topology(io.BytesIO("\n".join(lines).encode()))) == _links(fabric)


def _links(fabric: Fabric) -> set[frozenset[tuple[int | None, int]]]:
    named = (link for link in fabric.links if all(port.node.guid for port in link.ports))
    return {frozenset((port.node.guid, port.number) for port in link.ports) for link in named}


def seeds(draw: Random) -> Iterator[bytes]:
    parts = (Path(__file__).parents[2] / "pcaps/ibsim-irregular/ibnetdiscover.txt").read_bytes().split(b"\n\n")
    for _ in range(10):
        yield b"\f".join(b"\n\n".join(draw.sample(parts, 3)) for _ in range(2))
