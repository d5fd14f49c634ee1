"""However recorded management traffic is dropped, repeated or changed, it gives a sound fabric."""

import io
import json
import struct
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from random import Random
from xml.etree import ElementTree

import ibwire
from ibwire.cli.render import topology, topology_diagram
from ibwire.fabric import Fabric
from ibwire.style import Style

# Which frame, and a byte of it to set. A place past its end leaves it as it is.
_STEP = struct.Struct(">HHB")


def promise(data: bytes) -> None:
    packets = []
    for number, place, value in _STEP.iter_unpack(data[: len(data) - len(data) % _STEP.size]):
        frame = bytearray(_frames()[number % len(_frames())])
        if place < len(frame):
            frame[place] = value
        packets.append(ibwire.decode(frame, "infiniband"))
    file = io.BytesIO()
    ibwire.write(file, packets, format="pcap")
    assert_sound(ibwire.topology(io.BytesIO(file.getvalue())))


def assert_sound(fabric: Fabric) -> None:
    for node in fabric.subvertices:
        for port in node.ports.values():
            assert not port.peer or (port.peer.peer is port and port.link in fabric.links and port.state != "down")
    assert sum(len(edge.links) for edge in fabric.edges) == len(fabric.links)
    lids = [lid for node in fabric.subvertices for lid in node.lids][:4]
    lines = [
        line for one in lids for other in lids for line in topology.format_route(fabric.route(one, other), Style())
    ]
    lines += topology.format_fabric(fabric, Style(), names_files=True, everything=True)
    lines += [
        *topology.format_ibnetdiscover(fabric),
        *topology.format_ibroute(fabric),
        *topology_diagram.format_dot(fabric),
    ]
    assert all(line.replace("\t", " ").isprintable() for line in lines)
    json.dumps(json.loads(topology.format_fabric_json(fabric)), allow_nan=False)
    ElementTree.fromstring("".join(topology_diagram.format_svg(fabric, everything=False)))
    assert fabric.physical_matrix().shape == fabric.logical_matrix().shape


@cache
def _frames() -> list[bytes]:
    paths = sorted((Path(__file__).parents[2] / "pcaps").glob("ibsim-*.pcap*"))
    return [frame.data for path in paths for frame in ibwire.read(path) if frame.packet["mad.method"] not in (1, 2)]


def seeds(draw: Random) -> Iterator[bytes]:
    for start in draw.sample(range(len(_frames())), 20):
        yield b"".join(_STEP.pack(start + step, draw.randrange(1000), draw.randrange(8)) for step in range(30))
