"""Translation between IPoIB and Ethernet, as a gateway forwards IP."""

from ibwire.craft.gateway.dropped import DroppedError
from ibwire.craft.gateway.forwarding import to_ethernet, to_ipoib
from ibwire.craft.gateway.translator import Translator

__all__ = ["DroppedError", "Translator", "to_ethernet", "to_ipoib"]
