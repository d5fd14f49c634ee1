"""The targets. Each is a module with `promise(data)`, which raises if it is broken, and `seeds(draw)`."""

from typing import NamedTuple


class Target(NamedTuple):
    guides: tuple[str, ...]
    """The parts of ibwire whose coverage guides the search."""
    max_size: int
    sanitized: tuple[str, ...] = ()
    """The compiled modules that are always built with the sanitizers."""


TARGETS = {
    "packets": Target(("codec", "headers", "cli", "analysis"), 1500),
    "edits": Target(("codec", "craft"), 1500),
    "captures": Target(("capture",), 4096),
    "columns": Target(("table", "codec", "cli", "analysis"), 4096),
    "filters": Target(("filters", "table"), 400),
    "hexdumps": Target(("capture",), 1000),
    "listings": Target(("fabric", "cli"), 4000),
    "sweeps": Target(("fabric", "cli"), 400),
    "traffic": Target(("transport", "analysis"), 300),
    "storage": Target(("headers", "codec", "capture", "table", "craft"), 3000),
    "loops": Target(("bulk",), 6000, ("bulk._crcs", "bulk.loops")),
    "diff_loops": Target(("analysis",), 1000),
}
