"""Messages to packets, as an adapter would send them, and packets back to messages."""

from ibwire.craft import management
from ibwire.craft.connection import Connection
from ibwire.craft.request import Request
from ibwire.craft.route import End
from ibwire.transport.message import Message
from ibwire.transport.reassembly import reassemble

__all__ = ["Connection", "End", "Message", "Request", "management", "reassemble"]
