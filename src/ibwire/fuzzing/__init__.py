"""Packets for testing, drawn from the registry. Needs the `fuzz` extra."""
