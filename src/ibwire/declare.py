"""All that it takes to declare a header. ibwire's own are declared in the same way."""

from ibwire.codec.fields import field, like, list_view, view
from ibwire.codec.forms import IPV4, IPV6, MAC, text_of
from ibwire.codec.graph import bind
from ibwire.codec.packet import Header, header, part
from ibwire.codec.privacy import Content, Host, Key, Memory
from ibwire.codec.roles import Checksum, Length, NextHeader

__all__ = [
    "IPV4",
    "IPV6",
    "MAC",
    "Checksum",
    "Content",
    "Header",
    "Host",
    "Key",
    "Length",
    "Memory",
    "NextHeader",
    "bind",
    "field",
    "header",
    "like",
    "list_view",
    "part",
    "text_of",
    "view",
]
