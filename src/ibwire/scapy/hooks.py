"""All that changes scapy itself, and its undoing.

A binding in scapy's tables cannot peek, and loses to any that came first. So the carriers ask the parse
graph before their tables, which also takes in whatever is declared later.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, partialmethod
from typing import Any

from scapy import sendrecv
from scapy.config import conf
from scapy.layers.inet import UDP
from scapy.packet import Packet
from scapy.supersocket import IterSocket
from scapy.utils import GenericPcapWriter, RawPcapNgWriter

from ibwire.capture import links
from ibwire.codec.graph import LINKS
from ibwire.headers import BTH, LRH
from ibwire.scapy.carriers import CARRIERS, TWINS, spec_of
from ibwire.scapy.convert import converted
from ibwire.scapy.erf import ERF, in_erf, link_of_layer
from ibwire.scapy.layer import layer_for
from ibwire.scapy.reading import walk_from

_LINK_TYPE = {link: number for number, link in reversed(links.LINK_TYPES.items())}

_undo: ExitStack | None = None


def install() -> None:
    """Make scapy dissect, match, read and write with ibwire's layers. A second call does nothing."""
    global _undo
    if _undo is not None:
        return
    with ExitStack() as undo:
        for twin in TWINS.values():
            _wrap(undo, twin, "guess_payload_class", _guess_payload_class)
        _wrap(undo, UDP, "answers", _udp_answers)
        _wrap(undo, GenericPcapWriter, "write_packet", _write_packet)
        # Wherever scapy takes packets to write or to send, it takes ibwire's too.
        _wrap(undo, GenericPcapWriter, "write_header", _convert_first)
        _wrap(undo, IterSocket, "__init__", _convert_first)
        _wrap(undo, sendrecv.SndRcvHandler, "__init__", _convert_first)
        for name in vars(sendrecv).keys() & {"SetGen", "_FloodGenerator", "_interface_selection"}:
            _set(undo, vars(sendrecv), name, partial(_call_converted, getattr(sendrecv, name)))

        read_as, written_as = conf.l2types.num2layer, conf.l2types.layer2num
        _set(undo, read_as, _LINK_TYPE[links.ERF], ERF)
        _set(undo, written_as, ERF, _LINK_TYPE[links.ERF])
        _set(undo, read_as, _LINK_TYPE["infiniband"], layer_for(LRH._spec))
        for link in _LINK_TYPE.keys() | links.WRITTEN_AS_ERF:
            for edge in LINKS.get(link, ()):
                _set(undo, written_as, layer_for(edge.chain[0]), links.link_type_for(link))
        _undo = undo.pop_all()


def uninstall() -> None:
    """Leave scapy as `install` found it."""
    global _undo
    if _undo is not None:
        _undo.close()
        _undo = None


def _wrap(undo: ExitStack, cls: type, name: str, hook: Callable[..., Any]) -> None:
    """The hook takes the method that it replaces after `self`."""
    if name in vars(cls):
        undo.callback(setattr, cls, name, vars(cls)[name])
    else:
        undo.callback(delattr, cls, name)
    setattr(cls, name, partialmethod(hook, getattr(cls, name)))


def _set(undo: ExitStack, table: dict[Any, Any], key: object, value: object) -> None:
    if key in table:
        undo.callback(table.__setitem__, key, table[key])
    else:
        undo.callback(table.pop, key, None)
    table[key] = value


def _guess_payload_class(layer: Packet, guess: Callable[..., type[Packet]], payload: bytes) -> type[Packet]:
    packet = walk_from(layer, payload)
    placed = packet._stack.placed if packet else ()
    if len(placed) > 1:
        following = placed[1].spec
        if following in CARRIERS and (own := guess(layer, payload)) is not conf.raw_layer:
            return own
        return TWINS.get(following) or layer_for(following)
    if placed and packet and packet._blocked and packet._blocked.spec not in CARRIERS:
        return conf.raw_layer  # a cut header is no reason to try DNS
    return guess(layer, payload)


def _udp_answers(udp: Packet, answers: Callable[..., int], other: Packet) -> int:
    # A RoCE response goes to port 4791 too, and not back to the source port.
    if spec_of(udp.payload) is BTH._spec and isinstance(other, UDP):
        return udp.payload.answers(other.payload)
    return answers(udp, other)


def _call_converted(function: Callable[..., Any], packets: Any, *args: Any, **kwargs: Any) -> Any:
    return function(converted(packets), *args, **kwargs)


def _convert_first(self: Any, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    method(self, *map(converted, args), **{name: converted(value) for name, value in kwargs.items()})


def _write_packet(writer: Any, write: Callable[..., None], packet: Any, *args: Any, **kwargs: Any) -> None:
    packet = converted(packet)
    # Wireshark opens native packets only in ERF. A pcap file has one link type, which the caller may have chosen.
    takes_erf = isinstance(writer, RawPcapNgWriter) or getattr(writer, "linktype", None) == _LINK_TYPE[links.ERF]
    if takes_erf and (link := link_of_layer(packet)) in links.WRITTEN_AS_ERF:
        packet = in_erf(packet, link)
    write(writer, packet, *args, **kwargs)
