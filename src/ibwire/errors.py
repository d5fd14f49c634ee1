"""ibwire's exceptions and warnings. Damage inside a packet raises none: `Packet.stop` reports it."""

import os
import sys


class Error(Exception):
    """The base of every ibwire error."""


class EncodeError(Error, ValueError):
    """The caller asked for a packet that the wire cannot carry, such as a PSN of 2**24."""


class UnknownNameError(Error, LookupError):
    """No field, header or link has this name."""


class FilterError(Error, ValueError):
    """A display filter cannot be understood. The message shows where."""


class PluginError(Error):
    """A file or a package that declares headers failed to load."""


class TargetError(Error):
    """The fuzz target cannot be run, or its answers cannot be parsed."""


class ConformanceError(Error, AssertionError):
    """A device under test broke a rule of the transport. The message says what was due instead."""


class SimulationError(Error):
    """A simulation's options conflict or exceed its limit, or its process was killed."""


class ClusterError(Error):
    """The workers, or Dask's scheduler, cannot be started, reached or used."""


class HexError(Error, ValueError):
    """Text is not hex in any form that ibwire reads."""


class CaptureError(Error):
    """A capture cannot be read or written. The message names the file, the frame and the cause."""


class TruncatedCaptureError(CaptureError):
    """A capture ends inside a record. Every frame before that record has been delivered."""


class CaptureWarning(UserWarning):
    """Part of the input was skipped, as when a capture ends inside a record. The rest was read."""


class MissingExtraError(Error, ModuleNotFoundError):
    """A feature needs a package that only an extra installs. The message has the pip command."""


def missing_extra(extra: str, purpose: str) -> Error:
    """Return the error to raise when `purpose`, such as "--scheduler", cannot import what the extra installs."""
    import shlex

    # The pip of this very Python finds ibwire installed, wherever it came from, and fetches only what is missing.
    command = shlex.join([sys.executable or "python3", "-m", "pip", "install", f"ibwire[{extra}]"])
    return MissingExtraError(f"{purpose} needs the {extra} extra: {command}")


def require_unix(purpose: str, instead: str) -> None:
    """Refuse a system without `fork` and signals. `instead` says what to do there."""
    if not hasattr(os, "fork"):
        raise Error(f"{purpose} needs Linux or macOS; on this system, {instead}")
