"""Translation of IP traffic between IPoIB and Ethernet, as an InfiniBand-to-Ethernet gateway does it."""

from ibwire.craft.gateway.datagrams import DroppedError
from ibwire.craft.gateway.forwarding import to_ethernet, to_ipoib
from ibwire.craft.gateway.translator import Translator

__all__ = ["DroppedError", "Translator", "to_ethernet", "to_ipoib"]
