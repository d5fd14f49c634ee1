"""Declares headers, and turns bytes into packets and back. It knows no protocol, and does no I/O."""
