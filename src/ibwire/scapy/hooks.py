"""The patches that `install` applies to scapy, and that `uninstall` removes.

A binding in scapy's tables cannot look into the payload, and loses to any earlier binding. So scapy's built-in layers
are patched to ask ibwire's decoder first, which also covers headers that are declared later.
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
from ibwire.scapy.builtin_layers import BUILTIN_LAYERS, BUILTIN_SPECS, get_layer_spec
from ibwire.scapy.convert import convert_packets
from ibwire.scapy.layers import ERF, decode_from_layer, get_layer_class, get_layer_link, wrap_in_erf

# The pcap link type number (DLT) of each link.
_DLT_BY_LINK = {link: number for number, link in reversed(links.LINK_TYPES.items())}

_undo: ExitStack | None = None


def install() -> None:
    """Make scapy dissect, match, read and write with ibwire's layers. A second call does nothing."""
    global _undo
    if _undo is not None:
        return
    with ExitStack() as undo:
        for builtin in BUILTIN_LAYERS.values():
            _patch_method(undo, builtin, "guess_payload_class", _guess_payload_class)
        _patch_method(undo, UDP, "answers", _udp_answers)
        _patch_method(undo, GenericPcapWriter, "write_packet", _write_packet)
        # Wherever scapy takes packets to write or to send, it takes ibwire's too.
        _patch_method(undo, GenericPcapWriter, "write_header", _call_method_converted)
        _patch_method(undo, IterSocket, "__init__", _call_method_converted)
        _patch_method(undo, sendrecv.SndRcvHandler, "__init__", _call_method_converted)
        for name in vars(sendrecv).keys() & {"SetGen", "_FloodGenerator", "_interface_selection"}:
            _patch_item(undo, vars(sendrecv), name, partial(_call_converted, getattr(sendrecv, name)))

        read_as, written_as = conf.l2types.num2layer, conf.l2types.layer2num
        _patch_item(undo, read_as, _DLT_BY_LINK[links.ERF], ERF)
        _patch_item(undo, written_as, ERF, _DLT_BY_LINK[links.ERF])
        _patch_item(undo, read_as, _DLT_BY_LINK["infiniband"], get_layer_class(LRH._spec))
        for link in _DLT_BY_LINK.keys() | links.WRITTEN_AS_ERF:
            for edge in LINKS.get(link, ()):
                _patch_item(undo, written_as, get_layer_class(edge.chain[0]), links.get_link_type(link))
        _undo = undo.pop_all()


def uninstall() -> None:
    """Restore scapy to its state before `install`."""
    global _undo
    if _undo is not None:
        _undo.close()
        _undo = None


def _patch_method(undo: ExitStack, cls: type, name: str, hook: Callable[..., Any]) -> None:
    """Replace a method with `hook`, which gets the original method as its argument after `self`."""
    if name in vars(cls):
        undo.callback(setattr, cls, name, vars(cls)[name])
    else:
        undo.callback(delattr, cls, name)
    setattr(cls, name, partialmethod(hook, getattr(cls, name)))


def _patch_item(undo: ExitStack, table: dict[Any, Any], key: object, value: object) -> None:
    if key in table:
        undo.callback(table.__setitem__, key, table[key])
    else:
        undo.callback(table.pop, key, None)
    table[key] = value


def _guess_payload_class(layer: Packet, guess: Callable[..., type[Packet]], payload: bytes) -> type[Packet]:
    packet = decode_from_layer(layer, payload)
    placed = packet._stack.placed if packet else ()
    if len(placed) > 1:
        following = placed[1].spec
        if following in BUILTIN_SPECS and (own := guess(layer, payload)) is not conf.raw_layer:
            return own
        return BUILTIN_LAYERS.get(following) or get_layer_class(following)
    if placed and packet and packet._truncated_header and packet._truncated_header.spec not in BUILTIN_SPECS:
        return conf.raw_layer  # keep scapy from guessing DNS for a truncated header
    return guess(layer, payload)


def _udp_answers(udp: Packet, answers: Callable[..., int], other: Packet) -> int:
    # A RoCE response goes to port 4791 too, and not back to the source port.
    if get_layer_spec(udp.payload) is BTH._spec and isinstance(other, UDP):
        return udp.payload.answers(other.payload)
    return answers(udp, other)


def _call_converted(function: Callable[..., Any], packets: Any, *args: Any, **kwargs: Any) -> Any:
    return function(convert_packets(packets), *args, **kwargs)


def _call_method_converted(self: Any, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    method(self, *map(convert_packets, args), **{name: convert_packets(value) for name, value in kwargs.items()})


def _write_packet(writer: Any, write: Callable[..., None], packet: Any, *args: Any, **kwargs: Any) -> None:
    packet = convert_packets(packet)
    # Wireshark opens native packets only in ERF. A pcap file has one link type, which the caller may have chosen.
    takes_erf = isinstance(writer, RawPcapNgWriter) or getattr(writer, "linktype", None) == _DLT_BY_LINK[links.ERF]
    if takes_erf and (link := get_layer_link(packet)) in links.WRITTEN_AS_ERF:
        packet = wrap_in_erf(packet, link)
    write(writer, packet, *args, **kwargs)
