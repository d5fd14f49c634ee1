"""Building an RDMA message's packets as an adapter would send them, and reassembling messages from packets."""

from ibwire.craft import management
from ibwire.craft.connection import Connection, End, Request
from ibwire.transport.message import Message
from ibwire.transport.reassembly import reassemble

__all__ = ["Connection", "End", "Message", "Request", "management", "reassemble"]
