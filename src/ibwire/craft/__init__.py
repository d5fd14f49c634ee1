"""Building an RDMA message's packets as an adapter would, reassembling messages, and a reference RC endpoint."""

from ibwire.craft import management
from ibwire.craft.connection import Connection, End, Request
from ibwire.craft.endpoint import Endpoint
from ibwire.craft.scoreboard import Scoreboard
from ibwire.craft.verbs import Access, Completion, MemoryRegion, Status
from ibwire.errors import ConformanceError
from ibwire.transport.message import Message
from ibwire.transport.reassembly import reassemble

__all__ = [
    "Access",
    "Completion",
    "ConformanceError",
    "Connection",
    "End",
    "Endpoint",
    "MemoryRegion",
    "Message",
    "Request",
    "Scoreboard",
    "Status",
    "management",
    "reassemble",
]
